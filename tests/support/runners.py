"""Runners that wrap a real one, to watch its steps or to make them fail."""

from collections import defaultdict

import torch


class ObservedRunner:
    """Wraps a runner, and calls `before_launch(step)` before each step. That may raise, to inject a fault."""

    def __init__(self, runner, before_launch):
        self._runner = runner
        self._before_launch = before_launch

    def launch(self, step, previous):
        self._before_launch(step)
        return self._runner.launch(step, previous)

    def sample(self, logits, rows):
        return self._runner.sample(logits, rows)

    def release(self, sequence):
        self._runner.release(sequence)


class LogitRecorder(ObservedRunner):
    """Wraps a runner, and keeps a copy of every row of logits."""

    def __init__(self, runner):
        super().__init__(runner, before_launch=lambda step: None)
        self.logits = defaultdict(dict)  # by sequence, then by position

    def launch(self, step, previous):
        logits = super().launch(step, previous)
        sampled = []
        for scheduled in step:
            end = scheduled.end + len(scheduled.draft_tokens)
            sampled += [(scheduled.sequence, position) for position in range(end - scheduled.logit_rows, end)]
        for (sequence, position), row in zip(sampled, logits, strict=True):
            # The row of a rejected draft token is replaced when its position is computed again.
            self.logits[sequence][position] = row.to("cpu", torch.float32, copy=True)
        return logits
