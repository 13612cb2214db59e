"""Run the decoder on a step's work, and pick the next tokens where its logits are."""

from __future__ import annotations

from functools import partial

from utilities.engine.capacity import Capacity
from utilities.engine.device_picking import DevicePicker
from utilities.engine.host_picking import HostPicker
from utilities.engine.sampling import Outcome, Question
from utilities.engine.sequence import Work
from utilities.kernels.interface import Backend, Batch, Piece
from utilities.model.decoder import Decoder


class DecoderRunner:
    def __init__(self, decoder: Decoder, backend: Backend, capacity: Capacity) -> None:
        cache = backend.new_cache(decoder.spec.layers, decoder.spec.attention, capacity.pages)
        self.forward = backend.compile(partial(decoder.forward, cache=cache), capacity.step_limits)
        self._picker = DevicePicker if backend.samples_on_device else HostPicker

    def __call__(self, step: list[Work], questions: list[Question]) -> list[Outcome]:
        """There is one question, and one outcome, for each piece of work that is sampled."""
        picker = self._picker(questions)
        pieces = [
            Piece(work.sequence.tokens[work.start : work.end], work.start, work.sequence.pages, work.is_sampled)
            for work in step
        ]
        return picker.pick(self.forward(Batch.of(pieces, picker.cargo)))
