"""A family whose config class is too new affects only its own checkpoints, and a user can add one of their own."""

import re
import sys

import pytest

import handlers
from handlers.mpt import MptService
from handlers.packaging.contents import list_contents
from handlers.packaging.targets import TARGETS
from tests.support.checkpoints import write_model
from tests.support.driving import divergence_from, generate, in_transformers, load, random_prompt
from tests.support.tools import ROOT
from utilities.errors import LoadError

TOO_NEW = """
from handlers.services.generation import TextGenerationService
from utilities.checkpoint.config import config_class


class FutureService(TextGenerationService):
    model_types = ("stablelm",)

    def decoder_spec(self, checkpoint):
        config_class("of_the_future")
"""


@pytest.fixture
def family_folder(tmp_path, monkeypatch):
    folder = tmp_path / "families"
    folder.mkdir()
    monkeypatch.setattr(handlers, "__path__", [*handlers.__path__, str(folder)])
    yield folder
    sys.modules.pop("handlers.future", None)


@pytest.fixture
def stablelm(tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 2}
    return write_model(tmp_path / "stablelm", {"model_type": "stablelm", "num_hidden_layers": 1, **sizes})


def test_other_families_load_and_its_own_checkpoints_fall_back_with_the_cause(
    family_folder, stablelm, tiny_mpt, caplog
):
    (family_folder / "future.py").write_text(TOO_NEW)
    assert isinstance(load(tiny_mpt), MptService)
    assert "of_the_future" not in caplog.text
    assert "generated_text" in generate(load(stablelm), "Monday", max_new_tokens=1)
    assert "has no config class for 'of_the_future'" in caplog.text


def test_there_is_no_fallback_for_a_family_that_distrusts_transformers(family_folder, stablelm):
    (family_folder / "future.py").write_text(f"{TOO_NEW}\n    def transformers_is_faithful(self, checkpoint): ...")
    with pytest.raises(LoadError, match=r"of_the_future.*transformers cannot be trusted"):
        load(stablelm)


def test_a_private_module_is_not_imported(family_folder, tiny_mpt):
    (family_folder / "_script.py").write_text("open(__file__ + '.ran', 'w').close()")
    load(tiny_mpt)
    assert not (family_folder / "_script.py.ran").exists()


@pytest.fixture
def family_file(tmp_path):
    """The manual's example, saved outside the package."""
    section = (ROOT / "docs/python.md").read_text().split("## Adding a model family")[1]
    file = tmp_path / "starcoder2.py"
    file.write_text(re.search(r"```python\n(.*?)```", section, re.DOTALL)[1])
    return file


@pytest.fixture
def starcoder2(tmp_path):
    sizes = {"hidden_size": 64, "intermediate_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = {"model_type": "starcoder2", "num_hidden_layers": 2, "sliding_window": 9, **sizes}
    return write_model(tmp_path / "starcoder2", config)


def test_a_users_family_runs_on_our_decoder_and_matches_transformers(family_file, starcoder2):
    service = load(starcoder2, family=str(family_file), dtype="fp32")
    assert service.spec is not None
    assert divergence_from(in_transformers(starcoder2), service, [random_prompt(30)]) < 1e-8


def test_a_users_family_travels_in_a_package(family_file, starcoder2, tmp_path):
    for target in TARGETS.values():
        contents = list_contents({"model_id": str(starcoder2), "family": str(family_file)}, target, [], tmp_path)
        (properties,) = (text for name, text in contents.items() if name.endswith("serving.properties"))
        assert contents[re.search(r"option\.family=(.*)", properties.decode())[1]] == family_file


def test_a_family_file_that_does_not_fit_says_why(family_file, stablelm):
    with pytest.raises(LoadError, match=r"option\.family.*no service whose model_types include 'stablelm'"):
        load(stablelm, family=str(family_file))
    family_file.write_text("from transformers import ConfigOfTheFuture")
    with pytest.raises(LoadError, match=r"option\.family.*cannot be loaded.*ConfigOfTheFuture"):
        load(stablelm, family=str(family_file))
