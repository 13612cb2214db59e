"""A pytest plugin for a process that has AddressSanitizer preloaded."""

import os
import sys
from pathlib import Path

import torch

from utilities.kernels.cpu import build, library, memory

# A library's name has a hash of its flags, so only an instrumented build is found, and the cache keeps it for the next
# run. The runtime's path names the compiler's version. -Og compiles five times as fast as even -O1.
runtime = Path(os.environ.pop("LD_PRELOAD").split()[0])  # the compiler need not run under it
build.FLAGS += ["-fsanitize=address", "-g1", "-Og", f"-L{runtime.parent}"]
# The sanitizer guards what malloc hands out. Inside an arena, one tensor's neighbour would pass for its own memory.
memory.Arena.zeros = lambda _, shape, dtype: torch.zeros(shape, dtype=dtype)

if __name__ == "__main__":  # a read past a table, which nothing upstream lets through, to show that it would be caught
    from utilities.kernels.batch import Batch, BatchEntry, StepLimits
    from utilities.kernels.cpu.backend import CpuBackend
    from utilities.quantization.formats import Projection

    backend = CpuBackend(library.load_library(), torch.float16, threads=1)
    table = backend.load_matrix(Projection(torch.ones(32, 8)))
    step = backend.compile(lambda ops: ops.keep_sampled(ops.embed(table, None)), StepLimits(1, 1, 1))
    step(Batch.of([BatchEntry([int(sys.argv[1])], 0, [0], sampled=1)]))
