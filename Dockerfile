# DJL Serving with these handlers, for x86-64 and Arm CPUs. docs/sagemaker.md shows how to build and run it.

ARG DJL_VERSION=0.36.0

# Only DJL's jars and its start script are taken from this image, and they run on either processor.
FROM --platform=linux/amd64 deepjavalibrary/djl-serving:${DJL_VERSION}-cpu AS djl

FROM debian:bookworm-slim AS build
# torch's default build comes with 4 GB of CUDA libraries.
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
RUN apt-get update && apt-get install --yes --no-install-recommends ca-certificates g++ python3-venv
RUN python3 -m venv /opt/venv
RUN /opt/venv/bin/pip install --no-cache-dir --index-url "$TORCH_INDEX" torch
COPY . /src
RUN /opt/venv/bin/pip install --no-cache-dir /src

FROM debian:bookworm-slim
ARG DJL_VERSION
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates libgomp1 openjdk-17-jre-headless python3 \
    && rm -rf /var/lib/apt/lists/*
RUN useradd --uid 1000 djl
COPY --from=djl /usr/local/djl-serving-${DJL_VERSION} /opt/djl
RUN ln --symbolic /opt/djl/bin/serving /usr/bin/djl-serving
COPY --from=build /opt/venv /opt/venv

# Everything that is written goes under /tmp, so the rest of the container can be read-only. /tmp may then be in
# memory, so rounded weights are not kept there.
ENV PATH=/opt/venv/bin:$PATH \
    DJL_CACHE_DIR=/tmp/djl \
    DJL_LLM_CACHE=/tmp/djl-llm \
    DJL_LLM_WEIGHT_CACHE_GB=0 \
    HF_HOME=/tmp/huggingface \
    MODEL=/opt/ml/model
USER 1000
EXPOSE 8080
LABEL com.amazonaws.sagemaker.capabilities.accept-bind-to-port=true

# SageMaker starts a container with the one argument `serve`, which becomes $0. Any further ones are its flags.
ENTRYPOINT ["sh", "-c", "exec djl-llm \"$0\" \"$MODEL\" --host 0.0.0.0 --port \"${SAGEMAKER_BIND_TO_PORT:-8080}\" \"$@\""]
CMD ["serve"]
