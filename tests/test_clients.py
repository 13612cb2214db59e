"""The examples of docs/clients.md run as they are printed, with the real clients."""

import os
import re
import subprocess

import pytest

from tests.support import driving, hosts
from tests.support.tools import ROOT, SUPPORT, require
from utilities.system.api_key import KEY_VARIABLE

PAGE = (ROOT / "docs/clients.md").read_text()
EXAMPLES = {
    section.partition("\n")[0]: example
    for section in re.split(r"^#+ ", PAGE, flags=re.MULTILINE)
    for example in re.findall(r"```python\n(.*?)```", section, re.DOTALL)
}
LOCAL_URL = "http://127.0.0.1:8080"
ANSWER = "The capital of France is Paris.\n"
KEY = "a-key"
OFFLINE = {
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LANGSMITH_TRACING": "false",
    "HF_HUB_OFFLINE": "1",
}


def run(code, url):
    """Return what the code prints. Its environment has only the page's variables, and those that keep it offline."""
    python = str(ROOT / ".venv-clients/bin/python")
    require(python)
    exports = " ".join(re.findall(r"^export (.*)", PAGE, re.MULTILINE)).replace(f"${KEY_VARIABLE}", KEY)
    variables = dict(pair.split("=") for pair in exports.split())
    assert LOCAL_URL in code
    result = subprocess.run(
        [python, "-I", SUPPORT / "run_snippet.py"],
        input=code.replace(LOCAL_URL, url),
        env=variables | OFFLINE,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def url(smollm_service):
    with hosts.embedded_in_thread(smollm_service) as served:
        yield served


@pytest.mark.parametrize("heading", EXAMPLES)
def test_each_example_gets_the_answer_plain_and_streamed(url, heading, monkeypatch):
    monkeypatch.setenv(KEY_VARIABLE, KEY)
    assert run(EXAMPLES[heading], url) == ANSWER * 2


def test_llamaindexs_default_handler_gets_the_whole_answer_with_the_pages_options(smollm):
    plain_call = EXAMPLES["LlamaIndex"].replace("content_handler=Handler(),", "").partition("for chunk in")[0]
    options = dict(re.findall(r"-o (\w+)=(\w+)", PAGE))
    with hosts.embedded_in_thread(driving.load(smollm, max_model_len=256, **options)) as url:
        assert run(plain_call, url) == ANSWER
