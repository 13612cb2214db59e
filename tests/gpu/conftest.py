"""These run on the GPU if there is one, and in Triton's interpreter if not. They need no network and no Java."""

from dataclasses import replace
from functools import partial

import pytest

from tests.support import driving
from utilities.kernels.gpu.gpu_info import INTERPRETER, find_gpu
from utilities.loading import backend_selection

pytest.importorskip("triton", reason="Triton runs on Linux only")


@pytest.fixture(scope="session")
def gpu():
    from triton.runtime.interpreter import interpreter_builder

    # It spends a quarter of its time looking for overflows, which it reports only when debugging.
    interpreter_builder.options = replace(interpreter_builder.options, sanitize_overflow=False)
    return find_gpu(0) or INTERPRETER


@pytest.fixture(scope="session")
def load_on_gpu(gpu):
    """A small batch limit, so that there are few graphs to capture."""
    return partial(driving.load, device_id=-1 if gpu is INTERPRETER else 0, max_rolling_batch_size=4)


@pytest.fixture(scope="session")
def load_quickly(gpu, load_on_gpu):
    """For a test with an oracle of its own. In the interpreter it leaves out the self-check, which takes longer."""

    def load(folder, **options):
        with pytest.MonkeyPatch.context() as patch:
            if gpu is INTERPRETER:
                patch.setattr(backend_selection, "check_backend", lambda *_: None)
            return load_on_gpu(folder, attention_backend="triton", **options)

    return load
