from hypothesis import given
from hypothesis import strategies as st

from utilities.engine.pages import PagePool, pages_for
from utilities.engine.scheduler import Scheduler
from utilities.engine.sequence import Sequence

JOBS = st.lists(
    st.fixed_dictionaries(
        {
            "prompt": st.integers(1, 100),
            "new_tokens": st.integers(1, 60),
            "arrives": st.integers(0, 40),
            "cancelled_after": st.none() | st.integers(0, 40),
        }
    ),
    min_size=1,
    max_size=12,
)


@given(jobs=JOBS, pages=st.integers(5, 12), max_sequences=st.integers(1, 6), budget=st.integers(1, 80))
def test_everything_finishes_within_the_limits(jobs, pages, max_sequences, budget):
    scheduler = Scheduler(PagePool(pages), max_sequences, budget)
    live, stored = {}, {}  # stored: (page, slot) -> (sequence, position)
    for now in range(20_000):
        for job in [job for job in jobs if job["arrives"] == now]:
            sequence = Sequence([0] * job["prompt"])
            live[sequence] = job
            scheduler.add(sequence)

        step = scheduler.schedule()
        assert bool(step) == bool(live)
        assert len(step) <= max_sequences
        assert all(work.end > work.start for work in step)
        assert sum(work.end - work.start for work in step) <= budget + len(step)
        held = [page for sequence in live for page in sequence.pages]
        assert len(held) == len(set(held)) == pages - scheduler.pool.free
        for work in step:
            slots = [(work.sequence.pages[position // 32], position % 32) for position in range(work.end)]
            stored |= {slots[position]: (work.sequence, position) for position in range(work.start, work.end)}
            assert [stored[slot] for slot in slots] == [(work.sequence, position) for position in range(work.end)]
            if work.sampled:
                work.sequence.tokens.append(0)

        for sequence, job in list(live.items()):
            finished = len(sequence.tokens) == job["prompt"] + job["new_tokens"]
            if finished or job["cancelled_after"] == now - job["arrives"]:
                scheduler.remove(sequence)
                del live[sequence]
        if not live and now > 40:
            break
    assert not live
    assert scheduler.pool.free == pages


def test_a_long_prompt_is_chunked_beside_a_running_stream():
    scheduler = Scheduler(PagePool(pages_for(1000)), max_sequences=4, prefill_budget=100)
    stream, long = Sequence([0]), Sequence([0] * 250)
    scheduler.add(stream)
    scheduler.add(long)
    sizes = []
    for _ in range(3):
        sizes.append([work.end - work.start for work in scheduler.schedule()])
        stream.tokens.append(0)
    assert sizes == [[1, 100], [1, 100], [1, 50]]


def test_the_newest_is_preempted_and_keeps_its_turn():
    scheduler = Scheduler(PagePool(2), max_sequences=4, prefill_budget=100)
    oldest, newest, queued = Sequence([0] * 32), Sequence([0] * 20), Sequence([0])
    for sequence in (oldest, newest, queued):
        scheduler.add(sequence)
    for work in scheduler.schedule():
        work.sequence.tokens.append(0)
    assert [work.sequence for work in scheduler.schedule()] == [oldest]
    assert list(scheduler.waiting) == [newest, queued]
