"""Finding a user's formatters where there is no DJL."""

import importlib
import sys

import pytest

from utilities.errors import LoadError
from utilities.formatters.hooks import Formatters
from utilities.settings import Settings

SIGNING = """
from handlers import output_formatter

@output_formatter
def sign(reply):
    return reply | {"signed": True}
"""


@pytest.fixture(autouse=True)
def _restore_the_search_path(monkeypatch):
    monkeypatch.setattr("sys.path", list(sys.path))


def test_a_formatter_that_model_py_imports_is_found(tmp_path):
    (tmp_path / "signing_hooks.py").write_text(SIGNING)
    (tmp_path / "model.py").write_text("from signing_hooks import sign")
    assert Formatters.load(Settings(model_dir=str(tmp_path))).format_output({}) == {"signed": True}


def test_a_file_that_the_program_has_imported_is_not_run_again(tmp_path, monkeypatch):
    (tmp_path / "imported_hooks.py").write_text(SIGNING)
    monkeypatch.syspath_prepend(tmp_path)
    module = importlib.import_module("imported_hooks")
    assert Formatters.load(Settings(formatters=str(tmp_path / "imported_hooks.py"))).for_output is module.sign


def test_a_model_py_that_cannot_be_imported_stops_the_load(tmp_path):
    """Its formatters may come from another file, and replies would go out without them."""
    (tmp_path / "broken_hooks.py").write_text(f"import not_installed\n{SIGNING}")
    (tmp_path / "model.py").write_text("from broken_hooks import sign")
    with pytest.raises(LoadError, match="not_installed"):
        Formatters.load(Settings(model_dir=str(tmp_path)))


def test_a_neighbouring_file_that_our_package_hides_is_named(tmp_path):
    (tmp_path / "utilities.py").write_text(SIGNING)
    (tmp_path / "hooks.py").write_text("from utilities import sign")
    with pytest.raises(LoadError, match=f"Rename {tmp_path}/utilities.py"):
        Formatters.load(Settings(formatters=str(tmp_path / "hooks.py")))
