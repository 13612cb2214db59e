"""What a release answered is answered the same today. Only keys may have been added."""

import pytest

from tests.compatibility import asking, surface
from tests.compatibility.recordings import assert_kept, each_exchange, each_release, read


@pytest.fixture(scope="module")
def server():
    with asking.start_server() as server:
        yield server


@each_exchange("requests.jsonl")
def test_the_server(server, question, answer):
    assert_kept(answer, asking.ask_server(server, **question))


@each_release
def test_the_metrics(server, release):
    assert_kept(read(release / "metrics.json"), surface.metrics_of(server))


@each_exchange("configured.jsonl")
def test_a_server_with_other_options(question, answer):
    assert_kept(answer, asking.ask_configured(**question))


@each_exchange("scripts.jsonl")
def test_a_jumpstart_script(question, answer):
    assert_kept(answer, asking.ask_script(**question))


@each_exchange("llm.jsonl")
def test_the_llm_class(question, answer):
    assert_kept(answer, asking.ask_llm(**question))


@each_exchange("toolkit.jsonl")
def test_the_toolkits_hooks(question, answer):
    assert_kept(answer, asking.ask_toolkit(**question))


@each_exchange("generate.jsonl")
def test_the_generate_command(question, answer):
    assert_kept(answer, asking.ask_generate(**question))
