import json
import math
import sys
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue

import pytest

from tests.support.checkpoints import write_llama
from tests.support.driving import ask, chunks_for, fail_at_step, generate, load, token_ids
from utilities.engine.output_processor import OutputProcessor
from utilities.engine.sampling.state import SamplingState
from utilities.errors import RequestError
from utilities.formatters.hooks import Formatters
from utilities.types import Failed, RawRequest, Request, Stopping


def test_every_eos_id_is_honoured(tmp_path):
    folder = write_llama(tmp_path, eos_token_id=[270, 271])
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": 272}))
    service = load(folder)
    for end in (2, 270, 271, 272):
        reply = generate(service, "hi", logit_bias={end: 100}, max_new_tokens=5)
        assert (token_ids(reply), reply["details"]["finish_reason"], reply["generated_text"]) == (
            [end],
            "eos_token",
            "",
        )
        assert len(token_ids(generate(service, "hi", logit_bias={end: 100}, min_new_tokens=3))) == 4
        assert token_ids(generate(service, "hi", logit_bias={end: 100}, max_new_tokens=5, ignore_eos=True)) == [end] * 5


@pytest.mark.parametrize("stream", [False, True])
def test_a_fault_at_step_three_is_reported_and_the_engine_goes_on(smollm, stream):
    service = load(smollm)
    fail_at_step(service, 3)
    chunks = chunks_for(service, {"inputs": "Monday, Tuesday,", "stream": stream})
    assert [chunk.status for chunk in chunks] == ([200, 200, 200] if stream else [500])
    assert json.loads(chunks[-1].data) == {"code": 500, "error": "Internal error: RuntimeError: injected\nfault"}
    assert generate(service, "Monday, Tuesday,", max_new_tokens=1)["generated_text"] == " Wednesday"
    assert service.engine.scheduler.pool.free == service.engine.capacity.pages


@pytest.mark.parametrize("overlaps", [False, True])
def test_a_model_that_fails_every_step_is_given_up(tiny_mpt, overlaps):
    service = load(tiny_mpt, async_scheduling=overlaps)
    fail_at_step(service, 3, for_good=True)
    assert chunks_for(service, {"inputs": "a"})[0].status == 500
    assert "injected" in str(service.failure.result(timeout=60))
    assert chunks_for(service, {"inputs": "a"})[0].status == 503


def test_broken_logits_fail_their_request_alone(tiny_mpt):
    engine = load(tiny_mpt).engine
    forward = engine.runner.forward

    def poisoned(batch):
        logits = forward(batch)
        logits[0] = math.nan
        return logits

    engine.runner.forward = poisoned
    first, second = Request((5, 6), Stopping(1)), Request((5, 6), Stopping(1))
    engine.add(first)
    engine.add(second)
    assert {event.request: isinstance(event, Failed) for event in engine.step()} == {first: True, second: False}
    assert engine.idle


def test_a_fault_outside_any_requests_work_does_not_end_the_engine(tiny_mpt, monkeypatch):
    service = load(tiny_mpt)
    schedule = service.engine.scheduler.schedule
    body = {"inputs": "z" * 70, "parameters": {"details": True}}

    def schedule_then_fail():
        schedule()
        raise RuntimeError("injected")

    with monkeypatch.context() as patch:
        patch.setattr(service.engine.scheduler, "schedule", schedule_then_fail)
        assert chunks_for(service, body)[0].status == 500
    assert ask(service, body) == ask(load(tiny_mpt), body)


@pytest.mark.parametrize("stage", ["next_row", "process_token", "formatter"])
def test_a_fault_in_one_requests_sampling_text_or_hook_fails_it_alone(tiny_mpt, monkeypatch, stage):
    service, replies = load(tiny_mpt), SimpleQueue()
    expected = ask(service, {"inputs": "a"})
    if stage == "formatter":
        service.formatters = Formatters(for_output=lambda reply: sys.exit() if "details" in reply else reply)
    else:
        owner = {"next_row": SamplingState, "process_token": OutputProcessor}[stage]
        method = getattr(owner, stage)

        def fail_if_details_are_wanted(self, *args, **kwargs):
            if self._request.logprobs is not None:
                raise RuntimeError("injected")
            return method(self, *args, **kwargs)

        monkeypatch.setattr(owner, stage, fail_if_details_are_wanted)
    for details in (False, True, False):
        service.submit(
            RawRequest(json.dumps({"inputs": "a", "parameters": {"details": details}}).encode()), replies.put
        )
    chunks = sorted((replies.get(timeout=60) for _ in range(3)), key=lambda chunk: chunk.status)
    assert [json.loads(chunk.data) for chunk in chunks[:2]] == [expected] * 2
    assert chunks[2].status == (424 if stage == "formatter" else 500)


def test_the_deadline_frees_running_and_waiting_requests(smollm):
    service = load(smollm, request_timeout=0.3, max_rolling_batch_size=1)
    body = {"inputs": "Monday", "parameters": {"max_new_tokens": 8000, "ignore_eos_token": True}}
    with ThreadPoolExecutor(2) as pool:
        for (chunk,) in pool.map(lambda _: chunks_for(service, body), range(2)):
            assert chunk.status == 504
            assert "request_timeout, 0.3 s" in chunk.data
    assert service.engine.idle


@pytest.mark.parametrize("prompt", [(), (307,), (-1,), (1,) * 2048])
def test_nothing_that_would_read_out_of_bounds_reaches_the_kernels(mpt_service, prompt):
    with pytest.raises(RequestError):
        mpt_service.engine.add(Request(prompt, Stopping(1)))
