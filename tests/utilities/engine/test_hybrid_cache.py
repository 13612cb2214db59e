"""A recurrent state cannot be rewound, and still nothing that the engine does to a hybrid changes a bit of a reply."""

import random
from collections import Counter
from dataclasses import replace
from functools import cache

import pytest
import torch

from tests.support.driving import (
    ask,
    every_logit,
    fail_at_step,
    generate,
    generated_by_transformers,
    load,
    random_prompt,
    rows_computed,
    token_ids,
    trace,
)
from tests.support.hybrids import HYBRIDS, write_hybrid
from tests.support.kv_cache import load_with_poisoned_pages
from tests.support.mtp import write_with_good_head
from tests.support.runners import LogitRecorder
from tests.support.tools import variation
from utilities.engine.cache.hybrid import MIN_STATES, HybridCacheManager
from utilities.engine.cache.pages import PagePool, pages_for
from utilities.engine.capacity import Footprint, Memory, plan_capacity
from utilities.engine.engine import Engine
from utilities.engine.scheduler import Scheduler
from utilities.engine.sequence import Sequence
from utilities.kernels.batch import PAGE_TOKENS
from utilities.settings import Settings
from utilities.types import Beams, Failed, Request, Stopping

CONTEXT = 224
NEW_TOKENS = 45
TEXT = random_prompt(CONTEXT - NEW_TOKENS)
PROMPTS = [
    *(TEXT[:length] for length in (1, 31, 32, 33, 64, 100, len(TEXT))),
    *(TEXT[:shared] + random_prompt(length, seed=shared) for shared, length in [(0, 50), (70, 26), (100, 60)]),
]
SEEDS = range(12)


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    return write_hybrid(tmp_path_factory.mktemp("qwen"), HYBRIDS["qwen3_5"])


class Guesser:
    """Proposes a sequence's true next tokens, most of the time with a wrong one among them."""

    proposes_every_step = True

    def __init__(self, truth, chance):
        self._truth, self._chance = truth, chance

    def propose(self, tokens, max_tokens, batch_size):
        guesses = self._truth[len(tokens) : -1][: self._chance.randint(0, max_tokens)]
        wrong = self._chance.randint(0, len(guesses))
        return tuple(int(not token) if index == wrong else token for index, token in enumerate(guesses))

    def release(self):
        pass


def serve_at_random(service, capacity, reply_alone, chance):
    """Run random requests on an engine with random limits. Return every sequence's logits, and what happened."""
    state_pages = capacity.state_pages
    pages = pages_for(CONTEXT) + MIN_STATES * state_pages + chance.choice([0, 3, state_pages, 4 * state_pages, 200])
    limits = {
        "pages": min(pages, capacity.pages),
        "kept_pages": chance.choice([0, 2 * state_pages, pages, pages]),
        "sequences": chance.randint(2, capacity.sequences),
        "prefill_tokens": chance.choice([13, 32, 64, 150]),
        "draft_tokens": chance.choice([0, 3, 8]),
        "overlaps": chance.random() < 0.5,
    }
    recorder = LogitRecorder(service.engine.runner)
    original = service.engine
    head = original.draft_model
    engine = service.engine = Engine(recorder, service.vocabulary, replace(capacity, **limits), 600, head)
    arrivals, requests, happened = Counter(chance.choices(range(60), k=8)), [], Counter()
    for now in range(5000):
        for _ in range(arrivals[now]):
            prompt, new_tokens = chance.choice(PROMPTS), chance.randint(1, NEW_TOKENS)
            beams = Beams(width=3) if chance.random() < 0.15 else None
            requests.append(Request(prompt, Stopping(min(new_tokens, 8) if beams else new_tokens), beams=beams))
            engine.add(requests[-1])
            sequence = next(each for each in engine.scheduler.waiting if each.task.requests == requests[-1:])
            if not (beams or head):
                sequence.proposer = Guesser(reply_alone(prompt)[: len(prompt) + new_tokens], chance)
        if requests and chance.random() < 0.02:
            engine.remove(chance.choice(requests))
        for event in engine.step():
            assert not isinstance(event, Failed), event.error
            happened["cache hits"] += event.cached_tokens > 0
        if engine.idle and now > max(arrivals):
            break
    service.engine = original
    scheduler = engine.scheduler
    assert engine.idle
    assert scheduler.pool.free == scheduler.pool.size
    drafts = scheduler.draft_tokens
    happened.update(
        preemptions=scheduler.preemptions, accepted=drafts.accepted, rejected=drafts.proposed - drafts.accepted
    )
    happened["beams"] = sum(sequence.forks for sequence in recorder.logits)
    return recorder.logits, happened


@pytest.mark.parametrize(
    ("family", "quantize"),
    [("qwen3_5", None), ("nemotron_h", "int4"), variation("lfm2", None), ("its own head", "int8")],
)
def test_the_same_bits_alone_and_under_arrivals_preemption_cached_prefixes_drafts_and_beams(
    cpp, tmp_path, family, quantize
):
    options = {"max_model_len": CONTEXT, "max_rolling_batch_size": 6, "quantize": quantize, "num_threads": 1}
    model = write_hybrid(tmp_path, HYBRIDS[family]) if family in HYBRIDS else write_with_good_head(tmp_path)
    alone = load(model, **options, enable_prefix_caching=False, speculative_tokens=0)
    service = load_with_poisoned_pages(load, model, **options)
    if head := service.engine.draft_model:
        head.cost = 0  # so that it guesses in a batch too
    reply_alone = cache(lambda prompt: trace(alone, [prompt], NEW_TOKENS)[0][0])
    logits_alone = cache(lambda tokens: every_logit(alone, tokens).view(torch.int32))
    happened = Counter()
    for seed in SEEDS:
        logits, counts = serve_at_random(service, service.engine.capacity, reply_alone, random.Random(seed))
        happened += counts
        for sequence, rows in logits.items():
            tokens = tuple(sequence.tokens)
            expected = tokens if sequence.forks else tuple(reply_alone(tokens[: sequence.prompt_length]))
            assert tokens == expected[: len(tokens)], seed
            # A later row may be that of a draft token which was rejected.
            for position in filter(range(len(tokens) - (not sequence.forks)).__contains__, rows):
                assert torch.equal(rows[position].view(torch.int32), logits_alone(expected)[position]), seed
    assert min(happened[key] for key in ("preemptions", "cache hits", "accepted", "rejected", "beams")) >= 3


def cached_tokens(service, prompt, new_tokens=1):
    reply = ask(service, {"prompt": prompt, "max_tokens": new_tokens, "temperature": 0, "ignore_eos": True})
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"]


@pytest.mark.parametrize("length", [128, 131, 143, 150])
def test_the_next_turn_reuses_the_last_prompt_although_the_template_rewrites_its_end(qwen, length):
    service = load(qwen)
    assert cached_tokens(service, TEXT[:length], new_tokens=80) == 0
    next_turn = TEXT[: length - 6] + random_prompt(60, seed=1)
    assert length - 16 - PAGE_TOKENS < cached_tokens(service, next_turn) <= length - 6


def test_the_next_turn_reuses_a_reply_that_the_template_keeps(qwen):
    service = load(qwen)
    ((tokens, _),) = trace(service, [TEXT[:60]], 120)
    pool, state_pages = service.engine.scheduler.pool, service.engine.capacity.state_pages
    assert pool.kept == 179 // PAGE_TOKENS + 2 * state_pages  # no snapshots are left in the middle of the reply
    rows = rows_computed(service)
    trace(service, [(*tokens, *TEXT[:20])], 1)
    assert rows == [200 - 160]


def test_a_prefix_that_has_come_twice_gets_a_snapshot(qwen):
    service = load(qwen)
    prompts = [TEXT[:100] + random_prompt(90, seed) for seed in range(1, 4)]
    assert [cached_tokens(service, prompt) for prompt in prompts] == [0, 0, 96]


def test_a_long_prompt_leaves_snapshots_at_intervals(qwen):
    service = load(qwen)
    interval = 2 * service.engine.capacity.state_pages * PAGE_TOKENS
    prompts = [random_prompt(interval + 40) + random_prompt(90, seed) for seed in (1, 2)]
    assert [cached_tokens(service, prompt) for prompt in prompts] == [0, interval]


def test_beams_match_transformers_and_compute_no_full_page_again(qwen):
    service, prompt = load(qwen, dtype="fp32", enable_prefix_caching=False), "xyzzy" * 18
    search = {"num_beams": 3, "max_new_tokens": 40, "min_new_tokens": 40}
    (expected,) = generated_by_transformers(qwen, service.vocabulary.encode(prompt), **search)
    rows = rows_computed(service)
    assert token_ids(generate(service, prompt, **search)) == expected
    assert max(rows[1:]) <= 2 * PAGE_TOKENS + 1


def test_beams_that_have_no_room_for_a_snapshot_go_back_to_an_earlier_one(cpp, qwen):
    prompt, search = "xyzzy" * 12, {"num_beams": 3, "max_new_tokens": 12, "min_new_tokens": 12}
    roomy, cramped = (load(qwen, dtype="fp32", max_model_len=96, **more) for more in ({}, {"kv_cache_tokens": 96}))
    assert generate(cramped, prompt, **search) == generate(roomy, prompt, **search)


def test_a_prompt_does_not_take_a_snapshot_whose_pages_others_count_on():
    kv_cache = HybridCacheManager(PagePool(16, 16), 128, 128, state_pages=4, long_rope_after=None)
    scheduler = Scheduler(kv_cache, max_sequences=1, max_prefill_tokens=128)
    first, second, other = (Sequence(list(tokens), task=None) for tokens in (TEXT[:100], TEXT[:100], [0] * 100))
    scheduler.add(first)
    scheduler.schedule()
    scheduler.remove(first)
    kv_cache.advance(second, 10)
    kv_cache.reuse_cached_pages(second, running=[second, other])
    assert (second.computed, kv_cache.count_spare_pages([second, other])) == (10, 0)
    kv_cache.reuse_cached_pages(second, running=[second])
    assert second.computed == 96


def test_a_hybrid_drafts_for_a_hybrid(cpp, qwen):
    """The draft model is the model itself in int8, so a state that it got wrong would show as wrong guesses."""
    plain, drafting = load(qwen, speculative_tokens=0), load(qwen, speculative_draft_model=qwen)
    for (tokens, logits), (same_tokens, same_logits) in zip(
        trace(plain, PROMPTS[4:7], 70), trace(drafting, PROMPTS[4:7], 70), strict=True
    ):
        assert tokens == same_tokens
        assert torch.equal(logits, same_logits)
    drafts, pool = drafting.engine.scheduler.draft_tokens, drafting.engine.draft_model.kv_cache.pool
    assert drafts.accepted > max(50, 0.8 * drafts.proposed)
    assert pool.free == pool.size


def test_a_step_whose_draft_token_overflows_is_run_again_from_the_state_before_it(cpp, qwen):
    service = load(qwen, speculative_draft_model=qwen)
    ((expected, _),) = trace(service, [TEXT[:50]], 20)
    forward, spoiled = service.engine.runner.forward, []

    def spoil_drafts(batch):
        logits = forward(batch)
        if len(logits) > 1:
            spoiled.append(logits.fill_(torch.nan))
        return logits

    service.engine.runner.forward = spoil_drafts
    assert trace(service, [TEXT[:50]], 20)[0][0] == expected
    assert len(spoiled) == 1


def test_a_step_that_fails_leaves_no_snapshot(qwen):
    service = load(qwen)
    fail_at_step(service, 1)
    service.engine.add(Request(TEXT, Stopping(1)))
    (event,) = service.engine.step()
    assert isinstance(event, Failed)
    assert (service.engine.fatal_error, service.engine.scheduler.pool.kept) == (None, 0)


def test_states_count_in_the_memory_budget(qwen):
    service = load(qwen)
    footprint = Footprint.of(service.spec, service.backend)
    state_bytes = 2 * 4 * (6 * 20 * 18 + 4 * (2 * 2 * 20 + 6 * 18))
    assert 0 <= footprint.state_pages * footprint.page_bytes - state_bytes < footprint.page_bytes
    pages = 10 + MIN_STATES * footprint.state_pages
    capacity = plan_capacity(Settings(), footprint, Memory(free=2 * pages * footprint.page_bytes, total=0))
    assert (capacity.pages, capacity.context) == (pages, 10 * PAGE_TOKENS)
    capacity = plan_capacity(Settings(kv_cache_tokens=320), footprint, Memory(free=1 << 30, total=0))
    assert (capacity.pages, capacity.context) == (pages, 10 * PAGE_TOKENS)


def test_a_state_is_never_left_without_its_pages():
    kv_cache = HybridCacheManager(PagePool(3, 3), 128, 128, state_pages=4, long_rope_after=None)
    with pytest.raises(RuntimeError, match="needs 4 pages, and 3 are free"):
        kv_cache.advance(Sequence([0], task=None), 1)
