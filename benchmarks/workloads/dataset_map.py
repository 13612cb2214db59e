"""Compare the records per second of InferenceServer.map with a plain transformers loop, on short texts.

Run from the repository's root: python -m benchmarks.workloads.dataset_map MODEL
"""

from __future__ import annotations

import argparse
import random
import time
from functools import partial
from statistics import median

import torch

from handlers import InferenceServer
from handlers.dataset_map.models import load_transformers_model, tokenizer_of
from utilities.system.machine import default_threads

WORDS = "the a ship harbour storm sailed quietly towards north captain saw old green light and then it was gone".split()


def mean_pool(output):
    return output.hidden_states[-1].mean(dim=1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--records", type=int, default=512)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    rng = random.Random(0)
    texts = [" ".join(rng.choices(WORDS, k=rng.randint(3, 16))) for _ in range(arguments.records)]
    model = load_transformers_model(arguments.model, with_head=False).float()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    tokenizer = tokenizer_of(model)
    torch.set_num_threads(default_threads())

    @torch.no_grad()
    def run_loop(texts):
        encodings = (tokenizer(text, return_tensors="pt").to(device) for text in texts)
        return [mean_pool(model(**encoding, output_hidden_states=True)).cpu() for encoding in encodings]

    def rate(run) -> float:
        started = time.perf_counter()
        run(texts)
        return len(texts) / (time.perf_counter() - started)

    with InferenceServer(model) as server:
        model.to(device)
        run_map = partial(server.map, mean_pool)
        # This also warms up both.
        torch.testing.assert_close(run_map(texts[:32]), run_loop(texts[:32]), atol=1e-3, rtol=1e-3)
        rates = [(rate(run_map), rate(run_loop)) for _ in range(arguments.rounds)]
    map_rates, loop_rates = zip(*rates, strict=True)
    ratio = median(map_rate / loop_rate for map_rate, loop_rate in rates)
    print(f"map {median(map_rates):.0f} records/s, loop {median(loop_rates):.0f}: {ratio:.2f}x")


if __name__ == "__main__":
    main()
