"""Records per second of InferenceServer.map beside a plain transformers loop, on short texts.

Run from the repository's root: python -m benchmarks.dataset_map MODEL
"""

from __future__ import annotations

import argparse
import random
import time
from statistics import median

import torch

from handlers import InferenceServer
from handlers.dataset_map.models import load_model, tokenizer_of
from utilities.machine import default_threads

WORDS = "the a ship harbour storm sailed quietly towards north captain saw old green light and then it was gone".split()


def pooled(output):
    return output.hidden_states[-1].mean(dim=1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--records", type=int, default=512)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    draw = random.Random(0)
    texts = [" ".join(draw.choices(WORDS, k=draw.randint(3, 16))) for _ in range(arguments.records)]
    model = load_model(arguments.model, with_head=False).float()
    tokenizer, device = tokenizer_of(model), "cuda" if torch.cuda.is_available() else "cpu"
    torch.set_num_threads(default_threads())

    @torch.no_grad()
    def loop(texts):
        encodings = (tokenizer(text, return_tensors="pt").to(device) for text in texts)
        return [pooled(model(**encoding, output_hidden_states=True)).cpu() for encoding in encodings]

    def rate(run) -> float:
        started = time.perf_counter()
        run(texts)
        return len(texts) / (time.perf_counter() - started)

    with InferenceServer(model) as server:
        model.to(device)
        contenders = [lambda texts: server.map(pooled, texts), loop]
        torch.testing.assert_close(*(run(texts[:32]) for run in contenders), atol=1e-3, rtol=1e-3)
        rates = [[rate(run) for run in contenders] for _ in range(arguments.rounds)]
    ours, theirs = map(median, zip(*rates, strict=True))
    print(f"map {ours:.0f} records/s, loop {theirs:.0f}: {median(ours / theirs for ours, theirs in rates):.2f}x")


if __name__ == "__main__":
    main()
