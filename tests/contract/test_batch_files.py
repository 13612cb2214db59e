import json

import pytest

from tests.support import driving
from tests.support.batches import CHAT, batch_line


@pytest.mark.on_every_host
def test_batch_lines_get_result_lines_together_or_alone(server, reference):
    def results(*lines):
        response = server.post("\n".join(lines), "application/jsonlines")
        assert (response.status_code, response.headers["content-type"]) == (200, "application/jsonlines")
        return [json.loads(line) for line in response.content.splitlines()]

    good, bad = batch_line("good", CHAT), batch_line("bad", CHAT | {"max_tokens": -1})
    found = results(bad, good) + results(bad) + results(good)
    statuses = [(result["custom_id"], result["response"]["status_code"]) for result in found]
    assert statuses == [("bad", 400), ("good", 200)] * 2
    assert "max_tokens" in found[2]["response"]["body"]["error"]["message"]
    assert found[3]["response"]["body"]["choices"] == driving.ask(reference, CHAT)["choices"]
