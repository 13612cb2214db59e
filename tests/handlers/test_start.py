"""A tuned family starts without waiting for what it does not use."""

import gc
import json
import re
import subprocess
import sys
from importlib import import_module
from unittest.mock import Mock

import pytest

from handlers.hosts import djl, garbage
from tests.support.checkpoints import write_llama
from tests.support.tools import ROOT, lmi_python
from tests.support.vision import save_checkpoint
from utilities.checkpoint.validators import ACTIVATIONS, VALIDATORS, import_validators

SLOW_MODULES = r"accelerate|gguf|pandas|peft|scipy|sklearn|torchvision|triton|torch\._dynamo|torch\._inductor"
MODELLING_CODE = r"transformers\.(modeling_utils|activations|generation\.utils|models\.(?!auto)\w+\.modeling_\w+)"


@pytest.mark.parametrize("is_oldest", [False, True], ids=["latest", "oldest"])
def test_a_chat_is_answered_without_the_slow_imports(cpp, tmp_path, tiny_mpt, is_oldest):
    python = lmi_python() if is_oldest else sys.executable
    folders = write_llama(tmp_path / "text"), save_checkpoint(tmp_path / "multimodal", "llava")
    command = [python, "-m", "tests.support.start_worker", *folders, tiny_mpt]
    imported = json.loads(subprocess.check_output(command, cwd=ROOT))
    assert "transformers.models.llama.configuration_llama" in imported
    unused = re.compile(f"{SLOW_MODULES}|{MODELLING_CODE}")
    assert list(filter(unused.fullmatch, imported)) == []
    # transformers 4 imports sympy itself, whatever is asked of it.
    assert "sympy" not in imported or "transformers.tokenization_utils_tokenizers" not in imported


def test_the_validators_still_know_the_activations(monkeypatch):
    original = pytest.importorskip(VALIDATORS)
    monkeypatch.setattr("transformers.utils.type_validators", original)  # importing it again would replace this
    monkeypatch.delitem(sys.modules, VALIDATORS)
    activations = import_module(ACTIVATIONS)
    with monkeypatch.context() as patch:
        patch.delitem(sys.modules, ACTIVATIONS)
        import_validators()
        assert ACTIVATIONS not in sys.modules
    table = sys.modules[VALIDATORS].ACT2FN
    assert table is not activations.ACT2FN
    assert (list(table), len(table)) == (list(activations.ACT2FN), len(activations.ACT2FN))
    assert ("silu" in table, "unknown" in table) == (True, False)
    assert type(table["silu"]) is type(activations.ACT2FN["silu"])


@pytest.fixture
def freeze(monkeypatch):
    """Leave this process's own collector and timeline as they are."""
    monkeypatch.setattr(garbage, "START", Mock())
    monkeypatch.setattr(gc, "freeze", Mock())
    yield gc.freeze
    gc.enable()


@pytest.mark.parametrize("is_enabled", [True, False])
def test_importing_leaves_the_collector_on_or_off_as_it_was(freeze, is_enabled):
    (gc.enable if is_enabled else gc.disable)()
    with garbage.importing():
        assert not gc.isenabled()
    assert (gc.isenabled(), freeze.call_count) == (is_enabled, 1)


def test_a_djl_worker_freezes_nothing_when_it_looks_up_the_adapters_api_later(freeze, monkeypatch):
    monkeypatch.setattr(djl, "lora_api", import_module("handlers.hosts.djl.lora_api"))  # which the lookup replaces
    monkeypatch.delitem(sys.modules, "handlers.hosts.djl.lora_api")
    monkeypatch.setattr(sys, "argv", ["djl_python_engine.py"])
    assert callable(djl.register_adapter)
    freeze.assert_not_called()
