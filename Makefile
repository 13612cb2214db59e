MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
PORT ?= 8080
PYTHON ?= python3
INSTALL ?= $(@D)/bin/python -m pip install
BIN := .venv/bin
TOOLKIT := sagemaker-huggingface-inference-toolkit sagemaker-inference multi-model-server
IN_PARALLEL ?= --numprocesses 2 --dist loadgroup --no-loadscope-reorder
SITE := -c 'import sysconfig; print(sysconfig.get_path("purelib"))'
# Lets the environment being built import what it lacks from .venv, except `kernels`, which needs the new Hub client.
BORROW_MAIN_VENV = echo "import site, sys; site.addsitedir('$$($(BIN)/python $(SITE))'); sys.modules['kernels'] = None" \
	> "$$($(@D)/bin/python $(SITE))/main.pth"

.PHONY: serve bench gpu test test-all test-environments lint

serve: .venv/installed
	@exec $(BIN)/djl-llm serve "$(MODEL)" --port $(PORT)

bench: .venv/installed
	@exec $(BIN)/djl-llm bench "$(MODEL)"

gpu: .venv/dev-installed
	$(BIN)/pytest tests/gpu
	$(BIN)/python -m benchmarks.gpu.bringup --out build/bringup

# The tests start a hundred processes, and each would compile torch's source again.
unexport PYTHONDONTWRITEBYTECODE
# Threads that spin would starve the other worker.
test test-all: export OMP_WAIT_POLICY = passive

test: test-environments
	$(BIN)/pytest $(IN_PARALLEL)

# The pytest plugin of .venv's Hub client would be found in .venv-lmi too, whose own client lacks it.
test-all: test-environments .venv/oldest-triton-installed
	$(BIN)/pytest $(IN_PARALLEL) --all-hosts --all-backends --all-variations
	PYTEST_ADDOPTS="$$PYTEST_ADDOPTS -p no:huggingface_hub" .venv-lmi/bin/python -m pytest $(IN_PARALLEL) \
		--ignore tests/utilities/kernels --ignore tests/gpu/test_kernels.py \
		--ignore tests/utilities/checkpoint/test_versions.py

test-environments: .venv-lmi/installed .venv-foundry/installed .venv-clients/installed .venv/quantizers-installed \
	.venv/mistral-installed

lint: .venv/dev-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/lint-imports tests/runtime_imports.toml

.venv/installed: pyproject.toml setup.py
	$(PYTHON) -m venv .venv
	$(INSTALL) --editable .
	touch $@

# The same with the development tools. It does not build on the rule above, which would compile the kernels twice.
.venv/dev-installed: pyproject.toml setup.py
	$(PYTHON) -m venv .venv
	$(INSTALL) --editable ".[dev]"
	touch .venv/installed $@

# The oldest LMI image's versions, and what needs them: TGI's client, and SageMaker's toolkit without its audio
# libraries.
.venv-lmi/installed: .venv/dev-installed
	$(PYTHON) -m venv .venv-lmi
	$(INSTALL) "transformers==4.57.*" "llguidance==1.3.*" text-generation datasets scipy six
	$(INSTALL) --no-deps $(TOOLKIT)
	$(BORROW_MAIN_VENV)
	touch $@

# MosaicML's own MPT, which is the oracle for ours, without the training stack that llm-foundry depends on.
.venv-foundry/installed: .venv/dev-installed
	$(PYTHON) -m venv .venv-foundry
	$(INSTALL) transformers==4.51.3 "huggingface-hub<0.34" catalogue einops omegaconf tabulate
	$(INSTALL) --no-deps llm-foundry==0.22.0
	$(BORROW_MAIN_VENV)
	touch $@

# AutoGPTQ and AutoAWQ, the oracles for their formats. The tests use only their Python, and transformers must not see them.
.venv/quantizers-installed: .venv/dev-installed
	$(INSTALL) --no-deps --only-binary :all: --python-version 3.11 --target .venv/quantizers \
		auto_gptq==0.7.1 autoawq==0.2.7.post3
	touch $@

# mistral-common, for tekken.json. It would hold back numpy, and change which tokenizers transformers chooses.
.venv/mistral-installed: .venv/dev-installed
	$(INSTALL) --no-deps --target .venv/mistral mistral-common==1.13.1 pycountry pydantic-extra-types tiktoken
	touch $@

# The Triton of torch 2.6, the oldest that we support. The tests only compile with it.
.venv/oldest-triton-installed: .venv/dev-installed
	$(INSTALL) --target .venv/oldest-triton "triton==3.2.0; sys_platform == 'linux' and platform_machine == 'x86_64'" setuptools
	touch $@

# The clients of docs/clients.md. LlamaIndex's comes without llama.cpp, which it never calls and pip would compile.
.venv-clients/installed:
	$(PYTHON) -m venv .venv-clients
	$(INSTALL) --no-compile boto3 "litellm==1.114.*" "langchain-aws==1.*" "llama-index-core==0.14.*"
	$(INSTALL) --no-compile --no-deps "llama-index-llms-sagemaker-endpoint==0.6.*" "llama-index-llms-llama-cpp==0.5.*"
	touch $@
