"""Measure models of real shapes on a GPU: through the embedded server, streamed and sampled, and beside transformers.

    python -m benchmarks.gpu [PART ...]

Run it from the repository's root. It needs no installation, no network and no Java. Each part runs in a process of its
own. With --tiny the shapes are toys, and run in Triton's interpreter if there is no GPU.
"""

from __future__ import annotations

import argparse
import logging
import os
import subprocess
import sys
import time

import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # before anything imports Triton

from benchmarks.gpu.serving import measure_server
from benchmarks.support.shapes import REAL_SHAPES, TINY_SHAPES

SERVED_PARTS = {  # each one's model, and its options
    "mpt": ("MPT-7B", {}),
    "llama": ("Llama-3-8B", {}),
    "int4": ("Llama-3-8B", {"quantize": "int4"}),
    "experts": ("OLMoE-1B-7B", {}),
}
PARTS = [*SERVED_PARTS, "transformers"]


def run_part(part: str, is_tiny: bool) -> None:
    model, options = SERVED_PARTS.get(part, SERVED_PARTS["mpt"])
    config = (TINY_SHAPES if is_tiny else REAL_SHAPES)[model]
    print(f"{part}: {'a toy version of ' if is_tiny else ''}{model}", flush=True)
    started = time.monotonic()
    if part in SERVED_PARTS:
        measure_server(config, options, is_tiny)
    else:
        from benchmarks.gpu.peer import measure_beside_transformers  # only this part needs transformers' models

        measure_beside_transformers(config, is_tiny)
    print(f"  This part took {time.monotonic() - started:.0f} s.", flush=True)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=PARTS, help=f"some of {', '.join(PARTS)}. The default is all")
    parser.add_argument("--tiny", action="store_true", help="toy shapes, to check the command itself")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(PARTS):
        parser.error(f"there is no part {', '.join(unknown)}")
    if not (torch.cuda.is_available() or arguments.tiny):
        parser.error("there is no GPU. --tiny runs without one")

    if len(arguments.parts) > 1:
        command = [sys.executable, "-m", "benchmarks.gpu", *(["--tiny"] if arguments.tiny else [])]
        statuses = [subprocess.call([*command, part]) for part in arguments.parts]
        return int(any(statuses))
    logging.basicConfig(format="  %(levelname)s %(message)s")
    run_part(arguments.parts[0], arguments.tiny)
    return 0


if __name__ == "__main__":
    sys.exit(main())
