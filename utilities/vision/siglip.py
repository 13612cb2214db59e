"""Run the layers of a SigLIP tower as one recorded step, in the place of transformers' module for them.

SmolVLM and Gemma 3 spend most of an image's time there. In a step, the activations and the residuals are part of the
products and no buffer is allocated, which takes a quarter off that time.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from utilities.kernels.batch import PAGE_TOKENS, Batch, BatchEntry, GivenRows, StepLimits
from utilities.kernels.interface import UNLIMITED_WINDOW, Attention, Backend, LayerCache, Matrix, Norm, Operations, Rows
from utilities.model.spec import ACTIVATIONS
from utilities.quantization.formats import Projection
from utilities.vision.tower import hides_nothing


class Layer(NamedTuple):
    """One layer's weights, in the back end's memory."""

    attention_norm: Norm
    qkv: Matrix
    output: Matrix
    mlp_norm: Norm
    up: Matrix
    down: Matrix


def record_siglip_layers(model: nn.Module, backend: Backend) -> None:
    """Replace the `encoder` of the model's tower, unless its activation is one that our kernels lack."""
    tower: Any = next(module for module in model.modules() if hasattr(module, "encoder"))
    if tower.config.hidden_act in ACTIVATIONS:
        tower.encoder = RecordedEncoder(tower.encoder, tower.config, backend)


class RecordedEncoder(nn.Module):
    """Takes one tile at a time. Its result is valid until the next call."""

    def __init__(self, encoder: Any, config: Any, backend: Backend) -> None:
        super().__init__()
        heads, head_dim = config.num_attention_heads, config.hidden_size // config.num_attention_heads
        self._attention = Attention(heads, heads, head_dim, head_dim**-0.5, lookahead=UNLIMITED_WINDOW)
        self._activation = ACTIVATIONS[config.hidden_act]
        self._backend = backend
        self._layers = [_load_layer(layer, backend) for layer in encoder.layers]
        self._step_for = lru_cache(maxsize=1)(self._compile)  # a checkpoint's tiles are all of one size

    def forward(self, inputs_embeds: Tensor, attention_mask: Tensor | None = None, **_: Any) -> Any:
        from transformers.modeling_outputs import BaseModelOutput  # here, since text alone has no use for it

        if not hides_nothing(attention_mask):
            raise ValueError("A tile should have no padding")
        (patches,) = inputs_embeds
        return BaseModelOutput(last_hidden_state=self._step_for(len(patches))(patches.contiguous())[None])

    def _compile(self, tokens: int) -> Callable[[Tensor], Tensor]:
        pages = range(-(-tokens // PAGE_TOKENS))
        (cache,) = self._backend.new_cache([self._attention.cache], len(pages))  # the layers take turns with it
        limits = StepLimits(tokens, 1, len(pages), given_width=self._attention.query_width, samples_every_row=True)
        step = self._backend.compile(lambda ops: self._forward(ops, cache), limits)
        entry = BatchEntry([0] * tokens, 0, pages, sampled=tokens, spans=[range(tokens)])
        return lambda patches: step(Batch.of([entry._replace(given=[GivenRows(0, patches)])]))

    def _forward(self, ops: Operations, cache: LayerCache) -> Rows:
        width = self._attention.query_width
        x = ops.given(range(width))
        for layer in self._layers:
            queries, keys, values = ops.split(ops.linear(ops.norm(x, layer.attention_norm), layer.qkv), 3 * [width])
            x = ops.linear(ops.attend(queries, keys, values, None, cache, self._attention), layer.output, residual=x)
            hidden = ops.linear(ops.norm(x, layer.mlp_norm), layer.up, activation=self._activation)
            x = ops.linear(hidden, layer.down, residual=x)
        return ops.keep_sampled(x)


def _load_layer(layer: Any, backend: Backend) -> Layer:
    def norm(module: nn.LayerNorm) -> Norm:
        weight, bias = (each.data.to(backend.device, torch.float32, copy=True) for each in (module.weight, module.bias))
        return Norm(weight, bias, module.eps, subtract_mean=True)

    def matrix(*modules: nn.Linear) -> Matrix:
        return backend.load_matrix(
            Projection.stack([Projection(each.weight.data, each.bias.float()) for each in modules])
        )

    attention, mlp = layer.self_attn, layer.mlp
    qkv, output = matrix(attention.q_proj, attention.k_proj, attention.v_proj), matrix(attention.out_proj)
    return Layer(norm(layer.layer_norm1), qkv, output, norm(layer.layer_norm2), matrix(mlp.fc1), matrix(mlp.fc2))
