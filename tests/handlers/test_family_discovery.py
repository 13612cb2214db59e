"""A family file that cannot be imported affects only its own checkpoints."""

import pytest

import handlers
from handlers.mpt import MptService
from tests.support.checkpoints import write_model
from tests.support.driving import generate, load
from utilities.errors import LoadError

TOO_NEW = """
from transformers import ConfigOfTheFuture

from handlers.service import TextGenerationService


class FutureService(TextGenerationService):
    model_types = ("stablelm",)
"""


@pytest.fixture
def family_folder(tmp_path, monkeypatch):
    folder = tmp_path / "families"
    folder.mkdir()
    monkeypatch.setattr(handlers, "__path__", [*handlers.__path__, str(folder)])
    return folder


@pytest.fixture
def stablelm(tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 2}
    return write_model(tmp_path / "stablelm", {"model_type": "stablelm", "num_hidden_layers": 1, **sizes})


def test_other_families_load_and_its_own_checkpoints_fall_back_with_the_cause(
    family_folder, stablelm, tiny_mpt, caplog
):
    (family_folder / "future.py").write_text(TOO_NEW)
    assert isinstance(load(tiny_mpt), MptService)
    assert "ConfigOfTheFuture" not in caplog.text
    assert "generated_text" in generate(load(stablelm), "Monday", max_new_tokens=1)
    assert "handlers.future cannot be imported" in caplog.text
    assert "ConfigOfTheFuture" in caplog.text


def test_there_is_no_fallback_for_a_family_that_distrusts_transformers(family_folder, stablelm):
    (family_folder / "future.py").write_text(f"{TOO_NEW}\n    def transformers_is_faithful(self, checkpoint): ...")
    with pytest.raises(LoadError, match=r"'stablelm' cannot be served.*ConfigOfTheFuture"):
        load(stablelm)


def test_a_private_module_is_not_imported(family_folder, tiny_mpt):
    (family_folder / "_script.py").write_text("open(__file__ + '.ran', 'w').close()")
    load(tiny_mpt)
    assert not (family_folder / "_script.py.ran").exists()
