import re

from tests.support.tools import ROOT, djl_llm


def test_the_version_is_the_projects():
    version = re.search(r'^version = "(.*)"', (ROOT / "pyproject.toml").read_text(), re.MULTILINE)[1]
    result = djl_llm("--version")
    assert (result.stdout, result.exit_code) == (f"djl-llm {version}\n", 0)
