"""Embed texts with ONNX Runtime or OpenVINO at its default precision, in the peers' environment.

`export ENGINE CHECKPOINT OUT` converts a model. `serve ENGINE CHECKPOINT WEIGHTS THREADS` reads a JSON line for each
turn, with the texts, the batch size and the longest length. It answers with a line of the seconds and the vectors.
"""

from __future__ import annotations

import json
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from tokenizers import Tokenizer

INPUTS = ["input_ids", "attention_mask"]
Forward = Callable[[dict[str, Any]], Any]


def export(engine: str, checkpoint: str, out: str) -> None:
    """Trace transformers' model, on a batch that has padding."""
    import torch
    from transformers import AutoModel

    class Encoder(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = AutoModel.from_pretrained(checkpoint)

        def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor) -> Any:
            if self.model.config.model_type != "mpnet":  # the others' code for this cannot be traced
                attention_mask = (attention_mask[:, None, None] - 1.0) * 1e4
            return self.model(input_ids=input_ids, attention_mask=attention_mask).last_hidden_state

    example = tuple(torch.ones(2, 8, dtype=torch.long).tril(6) for _ in INPUTS)
    Path(out).mkdir()
    if engine == "OpenVINO":
        import openvino

        model = openvino.convert_model(Encoder().eval(), example_input=example, input=[(-1, -1)] * len(INPUTS))
        openvino.save_model(model, f"{out}/model.xml", compress_to_fp16=False)
    else:
        axes = {name: {0: "texts", 1: "tokens"} for name in INPUTS}
        file = f"{out}/model.onnx"
        torch.onnx.export(Encoder().eval(), example, file, input_names=INPUTS, dynamic_axes=axes, dynamo=False)


def load(engine: str, weights: str, threads: int) -> Forward:
    if engine == "OpenVINO":
        import openvino

        properties = {"INFERENCE_NUM_THREADS": threads, "ENABLE_HYPER_THREADING": True}
        compiled = openvino.compile_model(f"{weights}/model.xml", "CPU", properties)
        return lambda inputs: compiled(list(inputs.values()))[0]
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(f"{weights}/model.onnx", options, providers=["CPUExecutionProvider"])
    return lambda inputs: session.run(None, inputs)[0]


def embed(forward: Forward, tokenizer: Tokenizer, texts: list[str], batch_size: int) -> Any:
    """Return each text's mean state at length 1. Texts of about the same length share a batch."""
    encodings = tokenizer.encode_batch_fast(texts)
    order = sorted(range(len(texts)), key=lambda index: len(encodings[index]))
    sums = []
    for start in range(0, len(texts), batch_size):
        batch = [encodings[index] for index in order[start : start + batch_size]]
        for encoding in batch:
            encoding.pad(len(batch[-1]))
        ids, mask = np.array([each.ids for each in batch]), np.array([each.attention_mask for each in batch])
        states = forward(dict(zip(INPUTS, (ids, mask), strict=True)))
        sums.append((mask[:, None].astype(np.float32) @ states)[:, 0])
    vectors = np.concatenate(sums)[np.argsort(order)]
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def serve(engine: str, checkpoint: str, weights: str, threads: str) -> None:
    forward = load(engine, weights, int(threads))
    tokenizer = Tokenizer.from_file(f"{checkpoint}/tokenizer.json")
    tokenizer.no_padding()
    for line in sys.stdin:
        texts, batch_size, max_length = json.loads(line)
        tokenizer.enable_truncation(max_length)
        started = time.perf_counter()
        vectors = embed(forward, tokenizer, texts, batch_size)
        print(json.dumps([time.perf_counter() - started, vectors.tolist()]), flush=True)


if __name__ == "__main__":
    commands: dict[str, Callable[..., None]] = {"export": export, "serve": serve}
    commands[sys.argv[1]](*sys.argv[2:])
