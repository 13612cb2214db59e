from itertools import product

import pytest
from hypothesis import given
from hypothesis import strategies as st

from utilities.engine.cache.manager import KVCacheManager
from utilities.engine.cache.pages import PagePool, fit_pages_ahead, pages_for
from utilities.engine.scheduler import Scheduler
from utilities.engine.sequence import Sequence
from utilities.engine.speculative import PromptLookup
from utilities.engine.waiting import MAX_OVERTAKES, STEPS_BETWEEN_ROTATIONS, TURN_STEPS
from utilities.kernels.batch import MAX_SCORED_ROWS
from utilities.lora.registry import LoadedAdapter
from utilities.types import RequestGroup

ADAPTERS = [None, None, LoadedAdapter(None, b"one"), LoadedAdapter(None, b"two")]
WINDOWS = st.none() | st.integers(1, 100) | st.sampled_from([1, 32, 33])


def jobs_of(max_prompt):
    max_length = max_prompt + 60
    job = {
        "prompt": st.integers(1, max_prompt),
        "differs_at": st.integers(0, max_length),
        "adapter": st.sampled_from(ADAPTERS),
        "new_tokens": st.integers(1, 60),
        "scores": st.sampled_from([False, False, True]),
        "forks_after": st.none() | st.integers(0, 60),
        "arrives": st.integers(0, 40),
        "cancelled_after": st.none() | st.integers(0, 40),
    }
    return st.lists(st.fixed_dictionaries(job), min_size=1, max_size=12)


def new_scheduler(pages, max_sequences, max_prefill_tokens):
    kv_cache = KVCacheManager(PagePool(pages), pages * 32, max_prefill_tokens)
    return Scheduler(kv_cache, max_sequences, max_prefill_tokens)


def new_sequence(tokens, **fields):
    return Sequence(tokens, task=None, **fields)  # the scheduler never looks at the task


def text_of(job):
    """Return a job's tokens. Jobs share a prefix, and repeat enough that some draft tokens are accepted."""
    positions = range(job["prompt"] + job["new_tokens"])
    return [9 if at == job["differs_at"] or at % 23 == 0 else at % 4 for at in positions]


def compute(step, stored, kv_cache, windows, long_rope_after):
    """Do what the kernels do: store every row, then check that all that each row attends to is in its pages."""

    def slots(scheduled, group, start):
        sequence, tokens = scheduled.sequence, (*scheduled.sequence.tokens[: scheduled.end], *scheduled.draft_tokens)
        pages = sequence.cache.pages[group :: len(windows)]
        kind = group, sequence.adapter, sequence.cache.long_context
        return [((pages[at // 32], at % 32), (kind, tokens[: at + 1])) for at in range(start, len(tokens))]

    for scheduled, group in product(step, range(len(windows))):
        stored.update(slots(scheduled, group, scheduled.start))
    for scheduled, (group, window) in product(step, enumerate(windows)):
        sequence = scheduled.sequence
        read = slots(scheduled, group, max(scheduled.start + 1 - window, 0) if window else 0)
        assert {page for (page, _), _ in read} <= set(kv_cache.held_pages(sequence))
        assert all(stored[slot] == contents for slot, contents in read)
        for length in (len(sequence.tokens), len(sequence.tokens) + len(scheduled.draft_tokens)):
            assert sequence.cache.long_context == (long_rope_after is not None and length > long_rope_after)


def record(scheduled, scheduler, live):
    """Do what a task does: score the prompt, fork like a beam, or append tokens until a draft token is rejected."""
    sequence, (job, text) = scheduled.sequence, live[scheduled.sequence]
    scored = min(sequence.prompt_logprobs_left, scheduled.logit_rows)
    sequence.prompt_logprobs_left -= scored
    if scored == scheduled.logit_rows:
        return
    if len(sequence.tokens) - job["prompt"] == job["forks_after"]:
        scheduler.pause(sequence)
        del live[sequence]
        for token in (7, 8):
            child = new_sequence([*sequence.tokens, token], adapter=sequence.adapter, parent=sequence)
            live[child] = job, [*child.tokens, *text[len(child.tokens) :]]
            scheduler.add(child)
        return
    for draft_token in (*scheduled.draft_tokens, None):
        sequence.tokens.append(text[len(sequence.tokens)])
        if draft_token != sequence.tokens[-1]:
            break
        scheduler.draft_tokens.accept(sequence, 1)


@given(
    jobs=jobs_of(max_prompt=100),
    pages=st.integers(5, 12),
    kept=st.integers(0, 12),
    max_sequences=st.integers(1, 6),
    budget=st.integers(1, 80),
    draft_tokens=st.integers(0, 6),
)
def test_everything_finishes_within_the_limits(jobs, pages, kept, max_sequences, budget, draft_tokens):
    run_to_the_end(jobs, pages, kept, max_sequences, budget, draft_tokens)


@pytest.mark.parametrize("groups", [st.just(1), st.integers(2, 4)], ids=["one group", "several"])
@given(
    jobs=jobs_of(max_prompt=300),
    data=st.data(),
    long_rope_after=st.none() | st.integers(1, 200),
    extra_pages=st.integers(0, 8),
    kept=st.integers(0, 12),
    max_sequences=st.integers(1, 6),
    budget=st.integers(8, 150),
    draft_tokens=st.sampled_from([0, 3, 32]),
)
def test_everything_finishes_with_windows_and_longrope(
    groups, jobs, data, long_rope_after, extra_pages, kept, max_sequences, budget, draft_tokens
):
    windows = tuple(data.draw(WINDOWS) for _ in range(data.draw(groups)))
    longest = max(len(text_of(job)) for job in jobs)
    min_pages = sum(pages_for(window) + 1 if window else pages_for(longest) for window in windows)
    pages, kept = min_pages + extra_pages * len(windows), kept * len(windows)
    run_to_the_end(jobs, pages, kept, max_sequences, budget, draft_tokens, windows, long_rope_after)


def test_a_prompt_does_not_skip_ahead_into_pages_that_others_count_on():
    """Random jobs seldom get there: the pool is full, and the window that a cache hit would leave behind is shared."""
    usual = {"differs_at": None, "adapter": None, "scores": False, "forks_after": None, "cancelled_after": None}
    jobs = [
        {"arrives": 1, "prompt": 33, "new_tokens": 5, "cancelled_after": 2},
        {"arrives": 1, "prompt": 200, "new_tokens": 5, "differs_at": 158, "forks_after": 3},
        {"arrives": 2, "prompt": 33, "new_tokens": 30, "cancelled_after": 2},
        {"arrives": 3, "prompt": 33, "new_tokens": 5},
        {"arrives": 3, "prompt": 100, "new_tokens": 30},
        {"arrives": 3, "prompt": 200, "new_tokens": 1, "forks_after": 0},
    ]
    jobs = [usual | job for job in jobs]
    run_to_the_end(jobs, pages=9, kept=2, max_sequences=6, budget=32, draft_tokens=0, windows=(32,))


def run_to_the_end(jobs, pages, kept, max_sequences, budget, draft_tokens, windows=(None,), long_rope_after=None):
    """Play the engine's part until every job has ended, and check each step against the scheduler's promises."""
    context = max(len(text_of(job)) for job in jobs)
    kv_cache = KVCacheManager(PagePool(pages, kept), context, budget, windows, long_rope_after)
    scheduler = Scheduler(kv_cache, max_sequences, budget, draft_tokens)
    chunk_pages = fit_pages_ahead(windows, context, budget, pages)
    assert 1 <= chunk_pages <= pages_for(budget) + 1
    max_held = [pages_for(window) + chunk_pages if window else pages_for(context) for window in windows]

    def count_needed(sequence):
        """Return how many more pages it takes to hold all of a sequence, or in a group with a window, a chunk."""
        missing = pages_for(len(sequence.tokens)) - len(sequence.cache.pages) // len(windows)
        freed = [max(sequence.cache.window_end - pages_for(window or context), 0) for window in windows]
        held = [len(sequence.cache.pages) // len(windows) - count for count in freed]
        assert sum(held) == len(kv_cache.held_pages(sequence))
        assert all(count <= limit for count, limit in zip(held, max_held, strict=True))
        return sum(min(max(missing, 0), limit - count) for count, limit in zip(held, max_held, strict=True))

    live, stored = {}, {}
    for now in range(20_000):
        for job in [job for job in jobs if job["arrives"] == now]:
            text = text_of(job)
            sequence = new_sequence(text[: job["prompt"]], adapter=job["adapter"], proposer=PromptLookup(len(text)))
            if job["scores"]:
                sequence.prompt_logprobs_left = job["prompt"] - 1
            live[sequence] = job, text
            scheduler.add(sequence)

        step = scheduler.schedule()
        assert bool(step) == bool(live)
        assert len(step) == len({scheduled.sequence for scheduled in step}) <= max_sequences
        assert all(scheduled.end > scheduled.start for scheduled in step)
        rows = sum(scheduled.end - scheduled.start + len(scheduled.draft_tokens) for scheduled in step)
        assert rows <= budget + len(step)
        assert sum(scheduled.logit_rows for scheduled in step) <= len(step) + MAX_SCORED_ROWS
        used_pages = {page for sequence in (*live, *kv_cache.paused) for page in kv_cache.held_pages(sequence)}
        assert len(used_pages) == pages - scheduler.pool.free
        needed = {sequence: count_needed(sequence) for sequence in live}
        assert sum(needed[sequence] for sequence in scheduler.running) <= scheduler.pool.free
        assert scheduler.pool.kept <= kept
        compute(step, stored, kv_cache, windows, long_rope_after)
        for scheduled in filter(lambda scheduled: scheduled.logit_rows, step):
            record(scheduled, scheduler, live)

        for sequence, (job, text) in list(live.items()):
            if sequence.tokens == text or job["cancelled_after"] == now - job["arrives"]:
                scheduler.remove(sequence)
                del live[sequence]
                if sequence.parent and not any(other.parent is sequence.parent for other in live):
                    scheduler.remove(sequence.parent)
        if not live and now > 40:
            break
    assert not live
    assert scheduler.pool.free == pages


def sizes_of_steps(scheduler, count):
    sizes = []
    for _ in range(count):
        step = scheduler.schedule()
        sizes.append({scheduled.sequence: scheduled.end - scheduled.start for scheduled in step})
        for scheduled in step:
            scheduled.sequence.tokens += [0] * scheduled.logit_rows
    return sizes


def test_a_long_prompt_is_chunked_beside_a_running_stream():
    scheduler = new_scheduler(pages_for(1000), max_sequences=4, max_prefill_tokens=100)
    stream, long = new_sequence([0]), new_sequence([0] * 250)
    scheduler.add(stream)
    scheduler.add(long)
    assert sizes_of_steps(scheduler, 3) == [{stream: 1, long: 100}, {stream: 1, long: 100}, {stream: 1, long: 50}]


def test_short_prompts_pass_long_ones_but_cannot_starve_them():
    scheduler = new_scheduler(100, max_sequences=8, max_prefill_tokens=100)
    oldest, long, short, shortest = (new_sequence([0] * length) for length in (1000, 900, 45, 10))
    for sequence in (oldest, long, short, shortest):
        scheduler.add(sequence)
    assert sizes_of_steps(scheduler, 2) == [
        {shortest: 10, short: 40, oldest: 50},
        {shortest: 1, short: 5, oldest: 95},
    ]


def test_a_beam_does_not_wait_behind_the_prompts():
    scheduler = new_scheduler(100, max_sequences=8, max_prefill_tokens=100)
    parent, *prompts = (new_sequence([0] * length) for length in (20, 80, 100, 100))
    for sequence in (parent, *prompts):
        scheduler.add(sequence)
    scheduler.schedule()
    scheduler.pause(parent)
    children = [new_sequence([0] * 21, parent=parent) for _ in range(2)]
    for child in children:
        scheduler.add(child)
    assert {scheduled.sequence for scheduled in scheduler.schedule() if scheduled.logit_rows} >= set(children)


def test_the_newest_is_preempted_and_keeps_its_turn():
    scheduler = new_scheduler(2, max_sequences=4, max_prefill_tokens=100)
    oldest, newest, queued = new_sequence([0] * 32), new_sequence([0] * 20), new_sequence([0])
    for sequence in (oldest, newest, queued):
        scheduler.add(sequence)
    assert [list(step) for step in sizes_of_steps(scheduler, 2)] == [[oldest, newest], [oldest]]
    assert list(scheduler.waiting) == [newest, queued]
    assert scheduler.take_released() == [newest]


def test_a_long_generation_gives_up_its_place_and_keeps_its_pages():
    scheduler = new_scheduler(100, max_sequences=2, max_prefill_tokens=100)
    oldest, other, newcomer = (new_sequence([token], group=RequestGroup()) for token in range(3))
    scheduler.add(oldest)
    sizes_of_steps(scheduler, TURN_STEPS // 2)
    scheduler.add(other)
    assert len(sizes_of_steps(scheduler, TURN_STEPS // 2)[-1]) == 2
    scheduler.add(newcomer)
    assert sizes_of_steps(scheduler, STEPS_BETWEEN_ROTATIONS + 1)[-1] == {other: 1, newcomer: 1}
    scheduler.remove(newcomer)
    assert sizes_of_steps(scheduler, 1) == [{other: 1, oldest: 1}]


def test_one_requests_many_sequences_do_not_go_before_anothers_first():
    scheduler = new_scheduler(100, max_sequences=2, max_prefill_tokens=100)
    many = [new_sequence([0], number=number) for number in range(5)]
    later = new_sequence([1])
    for sequence in (*many, later):
        scheduler.add(sequence)
    assert sizes_of_steps(scheduler, 1) == [{many[0]: 1, later: 1}]


def test_short_prompts_pass_one_that_lacks_pages_but_cannot_starve_it():
    scheduler = new_scheduler(10, max_sequences=4, max_prefill_tokens=1000)
    running, long = new_sequence([0] * 129), new_sequence([1] * 200)
    scheduler.add(running)
    scheduler.add(long)
    has_passed = []
    for _ in range(MAX_OVERTAKES + 1):
        scheduler.add(short := new_sequence([2]))
        has_passed.append(short in {scheduled.sequence for scheduled in scheduler.schedule()})
        scheduler.remove(short)
    assert has_passed == [True] * MAX_OVERTAKES + [False]


def test_a_request_that_has_most_of_the_batch_gives_way_before_its_turn_is_over():
    scheduler, group = new_scheduler(100, max_sequences=4, max_prefill_tokens=100), RequestGroup()
    for number in range(4):
        scheduler.add(new_sequence([0], group=group, number=number))
    sizes_of_steps(scheduler, 1)
    for _ in range(3):
        scheduler.add(new_sequence([1], group=RequestGroup()))
    batch = sizes_of_steps(scheduler, STEPS_BETWEEN_ROTATIONS)[-1]
    assert [sequence.group is group for sequence in batch] == [True, True, False, False]


def test_a_request_resumes_its_suspended_sequences_before_it_starts_more():
    scheduler, group = new_scheduler(100, max_sequences=2, max_prefill_tokens=100), RequestGroup()
    many = [new_sequence([0], group=group, number=number) for number in range(8)]
    for sequence in many:
        scheduler.add(sequence)
    for _ in range(8):
        sizes_of_steps(scheduler, 1)
        scheduler.add(visitor := new_sequence([1], group=RequestGroup()))
        assert visitor in sizes_of_steps(scheduler, STEPS_BETWEEN_ROTATIONS)[-1]
        scheduler.remove(visitor)
    assert [sequence for sequence in many if sequence.computed] == many[:2]


def test_a_step_never_ends_inside_a_span():
    scheduler = new_scheduler(pages=20, max_sequences=2, max_prefill_tokens=16)
    scheduler.add(new_sequence([1] * 100, spans=[range(10, 50), range(66, 70)]))
    assert [scheduler.schedule()[0].end for _ in range(5)] == [50, 66, 82, 98, 100]
