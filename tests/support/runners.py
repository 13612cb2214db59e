"""Runners that wrap a real one, to watch its steps or to make them fail."""

from collections import defaultdict

import torch

from utilities.engine.runners.decoder import DecoderRunner


class ObservedRunner:
    """Wraps a runner, and calls `before_launch(step)` before each step. That may raise, to inject a fault."""

    def __init__(self, runner, before_launch):
        self._runner = runner
        self._before_launch = before_launch

    def launch(self, step, rows):
        self._before_launch(step)
        return self._runner.launch(step, rows)

    def collect(self, handle):
        return self._runner.collect(handle)

    def release(self, sequence):
        self._runner.release(sequence)


class LogitRecorder(DecoderRunner):
    """Runs the same forward pass as another decoder runner, and keeps a copy of every row of logits."""

    def __init__(self, runner):
        super().__init__(self._forward_and_record, runner.samples_on_device)
        self.logits = defaultdict(dict)  # by sequence, then by position
        self._forward = runner.forward
        self._step = []

    def launch(self, step, rows):
        self._step = step
        return super().launch(step, rows)

    def _forward_and_record(self, batch):
        logits = self._forward(batch)
        sampled = []
        for scheduled in self._step:
            end = scheduled.end + len(scheduled.draft_tokens)
            sampled += [(scheduled.sequence, position) for position in range(end - scheduled.logit_rows, end)]
        for (sequence, position), row in zip(sampled, logits, strict=True):
            # The row of a rejected draft token is replaced when its position is computed again.
            self.logits[sequence][position] = row.to("cpu", torch.float32, copy=True)
        return logits
