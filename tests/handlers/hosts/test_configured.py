"""The options and hooks that change a format, on each host."""

import pytest

from handlers.hosts.model_directory import write_model_directory
from tests.support import clients, driving, hosts
from tests.support.tools import SUPPORT

DAYS = "Monday, Tuesday,"


@pytest.fixture(scope="module", params=["thread", "engine", "serving"])
def server(request, tiny_mpt, tmp_path_factory):
    hooks = SUPPORT / "formatted_model.py"
    options = {"formatters": hooks}
    if request.param == "engine":  # as an LMI user has them: in model.py, under DJL's own decorators
        folder = tmp_path_factory.mktemp("djl") / "model"
        write_model_directory(folder, {})
        imports = "\n".join(
            f"from djl_python.{name}"
            for name in ("input_parser import input_formatter", "output_formatter import output_formatter")
        )
        (folder / "model.py").write_text(
            hooks.read_text().replace("from handlers import input_formatter, output_formatter", imports)
        )
        options = {"model_directory": folder}
    with hosts.start(request.param, tiny_mpt, tgi_compat="true", **options) as started:
        yield started


def test_with_tgi_compat_the_hubs_client_streams(server, mpt_service):
    expected = driving.generate(mpt_service, DAYS, max_new_tokens=5)
    client = clients.inference_client(server)
    assert "".join(client.text_generation(DAYS, max_new_tokens=5, stream=True)) == expected["generated_text"]
    tokens = client.text_generation(DAYS, max_new_tokens=5, details=True).details.tokens
    assert [token.logprob for token in tokens] == [token["log_prob"] for token in expected["details"]["tokens"]]


def test_formatters_see_requests_replies_and_records(server, mpt_service):
    (reply,) = server.ask({"question": f" {DAYS} "})
    assert reply["generated_text"] == driving.generate(mpt_service, DAYS, max_new_tokens=13)["generated_text"]
    assert reply["signed"]
    *events, done = server.post({"prompt": DAYS, "max_tokens": 3, "logprobs": 0, "stream": True}).text.split("\n\n")[
        :-1
    ]
    assert (done, {event.endswith('"signed": true}') for event in events}) == ("data: [DONE]", {True})


def test_a_formatter_that_raises_fails_its_request_alone(server):
    response = server.post({"question": 5})
    assert (response.status_code, "read_question failed: AttributeError" in response.text) == (424, True)
    assert server.ask({"question": DAYS})
