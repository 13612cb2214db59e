"""The RAG example, built and asked as its README says, with its real models."""

import runpy
import sys

import pytest

from tests.support import hosts
from tests.support.tools import ROOT, djl_llm

EXAMPLE = ROOT / "examples/rag"


@pytest.mark.parametrize("host", ["engine", "serving"])
def test_it_answers_from_one_package_under_djl(cpp, tmp_path, monkeypatch, capsys, host):
    if host == "serving":
        hosts.require_djl_serving()
    djl_llm("package", EXAMPLE, tmp_path / "package")
    with hosts.start_on_directory(
        host, tmp_path / "package", {"HF_HUB_OFFLINE": "1", "HF_HOME": "{scratch}"}
    ) as server:
        monkeypatch.setattr(sys, "argv", ["rag.py", "When is breakfast served?", "--url", server.url])
        runpy.run_path(str(EXAMPLE / "rag.py"), run_name="__main__")
        assert "no effect" not in server.log
    answer, sources = capsys.readouterr().out.split("\n\nSources:\n")
    assert sources.startswith("- Breakfast is served")
    assert "7:30" in answer
