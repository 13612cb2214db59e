"""How a decoder takes the embeddings of images, which a step is given as rows."""

from __future__ import annotations

from dataclasses import dataclass

from utilities.kernels.interface import Operations, Rows


@dataclass(frozen=True)
class ImageInputs:
    """A token's row is its embedding, and then what DeepStack adds to the result of each of the first layers."""

    deepstack_layers: int = 0
    placeholder: int = 0  # the token that per-layer embeddings look up in an image's place
    longest_span: int = 0  # the most tokens that an image has, if they see each other in both directions
    reserved_bytes: int = 0  # the memory that the vision tower will take beside the decoder

    def add_deepstack(self, ops: Operations, x: Rows, layers_done: int, hidden_size: int) -> Rows:
        """Return the residual stream after this many layers, with whatever the images add to it there."""
        if layers_done > self.deepstack_layers:
            return x
        return ops.multiply(ops.given(range(layers_done * hidden_size, (layers_done + 1) * hidden_size)), residual=x)
