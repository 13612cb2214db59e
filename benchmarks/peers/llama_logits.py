"""Save llama.cpp's logits at every position of some passages.

This runs in the peers' environment, with the arguments WEIGHTS.gguf PASSAGES.npy OUT.npy.
"""

from __future__ import annotations

import sys

import numpy as np
from llama_cpp import Llama


def main(weights: str, passages_file: str, logits_file: str) -> None:
    passages = np.load(passages_file)
    model = Llama(weights, n_ctx=passages.shape[1], logits_all=True, flash_attn=True, verbose=False)
    logits = []
    for passage in passages:
        model.reset()
        model.eval(passage.tolist())
        logits.append(model.scores[: len(passage)].copy())
    np.save(logits_file, np.concatenate(logits))


if __name__ == "__main__":
    main(*sys.argv[1:])
