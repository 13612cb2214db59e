"""These run on the GPU if there is one, and in Triton's interpreter if not. They need no network and no Java."""

import sys
from functools import partial

import pytest

from tests.support import driving
from utilities.kernels.gpu.card import INTERPRETER, find_card

pytest.importorskip("triton", reason="Triton runs on Linux only")


@pytest.fixture(scope="session")
def card():
    return find_card(0) or INTERPRETER


@pytest.fixture
def load_on_card(card):
    """A small batch limit, so that there are few graphs to capture."""
    return partial(driving.load, device_id=-1 if card is INTERPRETER else 0, max_rolling_batch_size=4)


@pytest.fixture
def no_flash_attn(tmp_path, monkeypatch):
    """An empty cache, and a process that forgets the flash-attn that a test gives it."""
    monkeypatch.setenv("DJL_LLM_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr("utilities.kernels.gpu.flash._is_installed", lambda: False)
    monkeypatch.delitem(sys.modules, "flash_attn", raising=False)
    yield tmp_path / "cache" / "flash-attn"
    sys.modules.pop("flash_attn", None)
