import json
import logging
import re
from threading import Event

from tests.support.driving import chunks_for, fail_at_step, load
from utilities.types import RawRequest


def test_however_a_request_ends_it_has_one_line_with_its_true_status(tiny_mpt, caplog):
    caplog.set_level(logging.INFO, "utilities.monitoring")
    service = load(tiny_mpt, max_rolling_batch_size=1, max_queued_requests=0, max_model_len=50_000)
    endless = {"inputs": "a", "parameters": {"max_new_tokens": 49_000, "ignore_eos_token": True}, "stream": True}
    fail_at_step(service, 3)
    assert chunks_for(service, endless)[-1].status == 200
    chunks_for(service, {"inputs": ""}, route="generate")

    started = Event()
    cancel = service.submit(RawRequest(json.dumps(endless).encode()), lambda _: started.set())
    started.wait(60)
    chunks_for(service, endless)
    cancel()
    cancel()
    chunks_for(load(tiny_mpt, request_timeout=1e-9), {"inputs": "a"})
    assert re.findall(r"request id=\w+ status=(\d+)", caplog.text) == ["500", "422", "429", "499", "504"]
