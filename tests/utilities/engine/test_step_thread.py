"""How engines take turns, on a clock that only their steps advance."""

import threading
from contextlib import closing

from utilities.engine.step_thread import StepThread


class Turns:
    """A step thread, with the names of the engines in the order in which they stepped."""

    def __init__(self):
        self.now, self.order = 0, ""
        self.thread = StepThread(clock=lambda: self.now)
        self.close = self.thread.stop

    def run(self, *engines):
        self.thread.call(lambda: [self.thread.add(engine) for engine in engines])
        for engine in engines:
            assert engine.done.wait(10)


class Engine:
    def __init__(self, turns, name, seconds, steps):
        self.turns, self.name, self.seconds, self.steps = turns, name, seconds, steps
        self.done, self.after_step = threading.Event(), lambda: None

    @property
    def idle(self):
        return not self.steps

    def step(self):
        self.turns.now += self.seconds
        self.turns.order += self.name
        self.steps -= 1
        self.after_step()
        if self.idle:
            self.done.set()


def test_engines_get_equal_time_and_not_equal_steps():
    with closing(Turns()) as turns:
        turns.run(Engine(turns, "e", seconds=4, steps=3), Engine(turns, "c", seconds=1, steps=12))
    assert turns.order == "ecccc" * 3


def test_an_engine_that_wakes_goes_next_but_has_saved_up_no_turns():
    with closing(Turns()) as turns:
        busy, late = Engine(turns, "b", seconds=1, steps=14), Engine(turns, "l", seconds=1, steps=0)
        busy.after_step = lambda: setattr(late, "steps", 4) if busy.steps == 4 else None
        turns.run(busy, late)
    assert turns.order == "b" * 10 + "lblblblb"


def test_the_thread_can_stop_itself_as_when_a_finalizer_runs_on_it():
    thread, stopped = StepThread(), threading.Event()
    thread.call(lambda: (thread.stop(), stopped.set()))
    assert stopped.wait(10)


def test_an_engine_that_joins_late_has_saved_up_no_turns():
    with closing(Turns()) as turns:
        first, late = Engine(turns, "f", seconds=1, steps=7), Engine(turns, "l", seconds=1, steps=3)
        first.after_step = lambda: turns.thread.call(lambda: turns.thread.add(late)) if first.steps == 3 else None
        turns.run(first)
        assert late.done.wait(10)
    assert turns.order == "ffff" + "flflfl"
