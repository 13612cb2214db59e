"""The toolkit's hooks by themselves. The package's tests run them under the real toolkit."""

import logging
import re
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from handlers.hosts import sagemaker
from handlers.mpt import MptService
from tests.support.tools import ROOT
from utilities.errors import RequestError

STUCK_WORKER = """
import sys, time
from handlers.hosts import sagemaker
sagemaker.service_for = lambda _: print("loading", flush=True) or time.sleep(100)
sagemaker.model_fn(sys.argv[1])
"""


def test_workers_load_one_at_a_time_and_a_dead_one_leaves_no_lock(tiny_mpt, monkeypatch):
    initialize, alone, began = MptService.initialize, threading.Lock(), []

    def initialize_alone(service, properties):
        assert alone.acquire(blocking=False)
        began.append(time.monotonic())
        initialize(service, properties)
        alone.release()

    monkeypatch.setattr(MptService, "initialize", initialize_alone)
    with subprocess.Popen([sys.executable, "-c", STUCK_WORKER, tiny_mpt], cwd=ROOT, stdout=subprocess.PIPE) as stuck:
        assert stuck.stdout.readline() == b"loading\n"
        with ThreadPoolExecutor(3) as pool:
            models = pool.map(sagemaker.model_fn, [str(tiny_mpt)] * 3)
            time.sleep(0.5)
            killed = time.monotonic()
            stuck.kill()
            assert [model.initialized for model in models] == [True] * 3
    assert min(began) > killed


def test_a_reply_is_never_labelled_as_what_it_is_not():
    with pytest.raises(RequestError, match="Accept"):
        sagemaker.output_fn({"generated_text": ""}, "text/csv")


def test_every_request_has_a_line_in_the_log_even_if_it_is_refused(mpt_service, caplog):
    caplog.set_level(logging.INFO, "utilities.monitoring")
    assert "generated_text" in sagemaker.predict_fn({"inputs": "a"}, mpt_service)
    for body, complaint in [({"inputs": "a", "stream": True}, "cannot stream"), ({}, "no prompt")]:
        with pytest.raises(RequestError, match=complaint):
            sagemaker.predict_fn(body, mpt_service)
    assert re.findall(r"request id=\w+ status=(\d+)", caplog.text) == ["200", "400", "400"]


def test_one_beam_is_no_beam_search_so_chat_keeps_its_sampling_defaults(mpt_service):
    body = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 12, "seed": 1}
    plain, one_beam, greedy = (
        sagemaker.predict_fn(body | more, mpt_service)["choices"][0]["message"]
        for more in ({}, {"num_beams": 1}, {"temperature": 0})
    )
    assert plain == one_beam != greedy
