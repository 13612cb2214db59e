"""Compare a back end's operations with the torch back end's, on random inputs."""

import math
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from hypothesis import strategies as st

from tests.support.weight_formats import KINDS, exactly_roundable, random_weight
from utilities.engine.cache.pages import pages_for
from utilities.kernels.batch import Batch, BatchEntry, GivenRows, StepLimits
from utilities.kernels.cache import for_each_group
from utilities.kernels.interface import Attention, ExpertWeights, Norm, Rope, TemperatureTuning
from utilities.kernels.reference import TorchBackend
from utilities.kernels.tensor_ops import ACTIVATIONS
from utilities.model.positions import alibi_slopes
from utilities.quantization.formats import Projection

QUANTIZED = st.none() | st.sampled_from(KINDS)
LINEAR_OPTIONS = st.fixed_dictionaries(
    {
        "activation": st.sampled_from(list(ACTIVATIONS)),
        **dict.fromkeys(["bias", "gate", "residual", "clip", "soft_cap"], st.booleans()),
        "quantized": QUANTIZED,
    }
)
WITH_EVERYTHING = {"activation": "silu", **dict.fromkeys(["bias", "gate", "residual", "clip", "soft_cap"], True)}


def compare(run, backend, tolerance):
    """The reference has the same rounded weights, and computes in fp32."""
    reference = TorchBackend(backend.device, backend.dtype, compute_dtype=torch.float32)
    torch.testing.assert_close(run(backend).float().cpu(), run(reference).cpu(), atol=tolerance, rtol=tolerance)


def apply(backend, rows, operation):
    """`operation(ops, x)`, where x holds `rows`: each enters as the embedding of a one-token sequence."""
    table = backend.load_matrix(Projection(rows))

    def forward(ops):
        return ops.keep_sampled(operation(ops, ops.embed(table, None)))

    step = backend.compile(forward, StepLimits(len(rows), len(rows), len(rows)))
    return step(Batch.of([BatchEntry([token], 0, [token], sampled=True) for token in range(len(rows))]))


def check_linear(backend, rows, inputs, outputs, options, tolerance):
    torch.manual_seed(0)
    x = torch.randn(rows, inputs)
    main, gate, skip = (
        Projection(torch.randn(outputs, inputs) * 2 / inputs**0.5, torch.randn(outputs) if options["bias"] else None)
        for _ in range(3)
    )

    if kind := options["quantized"]:
        main, gate = (
            replace(each, weight=random_weight(kind, outputs, inputs, backend.device)) for each in (main, gate)
        )
        x = exactly_roundable(x, main.weight, backend)

    def run(backend):
        matrix, skip_matrix = backend.load_matrix(main, gate if options["gate"] else None), backend.load_matrix(skip)

        def linear(ops, x):
            residual = ops.linear(x, skip_matrix) if options["residual"] else None
            clip = 2.0 if options["clip"] else math.inf
            limits = {"scale": 1.25, "clip": clip, "soft_cap": 1.5 if options["soft_cap"] else None}
            return ops.linear(x, matrix, **limits, activation=options["activation"], residual=residual)

        return apply(backend, x, linear)

    compare(run, backend, tolerance)


def check_embedding(backend, kind, tolerance):
    torch.manual_seed(0)
    table = random_weight(kind, 40, 300, backend.device)
    if table.input_order is None and table.input_scales is None:  # no format has them for a table
        rows = apply(backend, table, lambda ops, x: x)
        torch.testing.assert_close(rows.float(), table.dequantize(), atol=tolerance, rtol=tolerance)


def check_multiply(backend, width, gate_width, tolerance):
    """Of views that start in the middle of a vector."""
    torch.manual_seed(0)
    rows = torch.randn(5, 2 * width + gate_width)

    def multiply(ops, x):
        x, residual, gate = ops.split(x, [width, width, gate_width])
        return ops.multiply(x, gate if gate_width else None, "sigmoid", scale=0.5, residual=residual)

    compare(lambda each: apply(each, rows, multiply), backend, tolerance)


def check_given_rows(backend):
    """Some tokens' rows, given as views into wider ones. The next step gives none, and must not see those."""
    torch.manual_seed(0)
    table, given = torch.randn(6, 20), torch.randn(4, 50)
    matrix = backend.load_matrix(Projection(table))

    def forward(ops):
        replaced = ops.given(range(20), otherwise=ops.embed(matrix, None))
        return ops.keep_sampled(ops.multiply(ops.given(range(20, 40)), scale=2, residual=replaced))

    step = backend.compile(forward, StepLimits(6, 2, 2, given_width=40))
    entries = [BatchEntry([0, 1], 0, [0], sampled=2), BatchEntry([2, 3, 4, 5], 0, [1], sampled=4)]
    runs = [[GivenRows(1, given[:1, :40])], [GivenRows(0, given[1:3, :40]), GivenRows(3, given[3:, :40])]]
    expected = table.clone()
    expected[[1, 2, 3, 5]] = given[:, :20] + 2 * given[:, 20:40]
    batch = Batch.of([entry._replace(given=each) for entry, each in zip(entries, runs, strict=True)])
    torch.testing.assert_close(step(batch).cpu(), expected)
    torch.testing.assert_close(step(Batch.of(entries)).cpu(), table)


def check_rope_axes(backend):
    frequencies, axes = torch.linspace(1, 0.1, 5), torch.tensor([0, 1, 2, 0, 1], dtype=torch.int32)
    rope = Rope(frequencies.to(backend.device), axes=axes.to(backend.device))
    step = backend.compile(lambda ops: ops.keep_sampled(ops.rotation(rope)), StepLimits(3, 2, 2))
    offsets = np.array([[0, 1, 2], [-1, -3, 4]], np.int32)
    batch = Batch.of([BatchEntry([0], 3, [0], sampled=1), BatchEntry([0, 0], 7, [1], sampled=2, rope_offsets=offsets)])
    angles = torch.tensor([[3, 3, 3, 3, 3], [7, 8, 9, 7, 8], [7, 5, 12, 7, 5]]) * frequencies
    torch.testing.assert_close(step(batch).cpu(), torch.cat([angles.cos(), angles.sin()], dim=1))


def check_experts(backend, rows, hidden, mlp_size, routing, quantized, tolerance, plain=True):
    """The router's logits are each row's first columns. They are far apart, so rounding cannot change a choice.

    Experts that are not `plain` have biases and no gates, and the routing has its two tensors.
    """
    torch.manual_seed(0)
    x = torch.randn(rows, hidden)
    x[:, : routing.experts] = torch.rand(rows, routing.experts).argsort() / 4
    router = Projection(torch.eye(routing.experts, hidden), None if plain else torch.randn(routing.experts))
    if not plain:
        choice_bias, expert_scales = torch.rand(2, routing.experts).to(backend.device)
        routing = replace(routing, choice_bias=choice_bias / 4, expert_scales=expert_scales)

    def matrix(outputs, inputs):
        bias = None if plain else torch.randn(outputs)
        if quantized:
            return Projection(random_weight(quantized, outputs, inputs, backend.device), bias)
        return Projection(torch.randn(outputs, inputs) / inputs**0.5, bias)

    shapes = [(mlp_size, hidden), (mlp_size, hidden), (hidden, mlp_size)]
    experts = [ExpertWeights(*(matrix(*shape) for shape in shapes)) for _ in range(routing.experts)]
    if not plain:
        experts = [expert._replace(gate=None) for expert in experts]

    def run(backend):
        matrices = backend.load_experts(router, experts)
        return apply(
            backend, x, lambda ops, x: ops.experts(x, matrices, routing, activation="silu", scale=0.5, residual=x)
        )

    compare(run, backend, tolerance)


def check_norm(backend, size, runs, subtract_mean, bias, tolerance):
    """Of a residual sum, which is then used again, and of a view into wider rows."""
    torch.manual_seed(0)
    width = size * runs
    x, mixer = torch.randn(5, width) * 3 + 1, Projection(torch.randn(width, width) / width**0.5)
    wide = Projection(torch.randn(width + 3, width) / width**0.5)
    weight, offset = torch.randn(2, size).to(backend.device)
    norm = Norm(weight, offset if bias else None, 0.5, subtract_mean)

    def of_a_sum(matrix, ops, x):
        total = ops.linear(x, matrix, residual=x)
        return ops.linear(ops.norm(total, norm), matrix, residual=total)

    def of_a_view(matrix, ops, x):
        return ops.norm(ops.split(ops.linear(x, matrix), [3, width])[1], norm)

    compare(lambda each: apply(each, x, partial(of_a_sum, each.load_matrix(mixer))), backend, tolerance)
    compare(lambda each: apply(each, x, partial(of_a_view, each.load_matrix(wide))), backend, tolerance)


def attention_of(kv_heads, group, head_dim, window, positions, device, sharpened=False):
    heads = kv_heads * group
    slopes = alibi_slopes(heads, 8).to(device) if positions == "alibi" else None
    pairs = {"rope": head_dim // 2, "partial rope": max(head_dim // 6, 1)}.get(positions)
    rope = pairs and Rope(torch.linspace(1, 0.01, pairs, device=device), scale=1.1)
    attention = Attention(heads, kv_heads, head_dim, head_dim**-0.5, window, slopes)
    if sharpened:
        attention = replace(attention, soft_cap=2.0, temperature_tuning=TemperatureTuning(period=8, strength=0.3))
    return attention, rope


def looking_ahead(attention, lookahead, device):
    """The same layer with a lookahead, and with a bias for each distance that a test reaches."""
    bias = torch.randn(attention.heads, 700, generator=torch.Generator().manual_seed(0)).to(device)
    return replace(attention, lookahead=lookahead, relative_bias=bias)


def with_spans(entry):
    """One span began in an earlier step, and the other ends with the entry. The tokens between them are in neither."""
    length = len(entry.token_ids)
    first = range(max(entry.start - 3, 0), entry.start + length // 4)
    return entry._replace(spans=[first, range(entry.start + length // 3, entry.start + length)])


def check_attention(backend, attention, rope, chunks, tolerance, neighbour=None):
    """Two ragged steps and a decode step, on scattered pages that earlier owners left full of NaN.

    `neighbour` is another layer in the same cache, which must make no difference. The reference runs without it.
    """
    torch.manual_seed(0)
    widths = [count * attention.head_dim for count in (attention.heads, attention.kv_heads, attention.kv_heads)]
    entries = torch.randn(50, sum(widths))
    bounds = [(0, first, first + second, first + second + 1) for first, second in chunks]
    page_count = sum(pages_for(each[-1]) for each in bounds)
    free = iter(torch.randperm(page_count).tolist())
    sequences = [
        (torch.randint(50, [each[-1]]).tolist(), [next(free) for _ in range(pages_for(each[-1]))]) for each in bounds
    ]
    limits = StepLimits(sum(each[-1] for each in bounds), 3 * len(chunks) + 1, page_count)
    tested = backend

    def run(backend):
        layers = [neighbour, attention] if neighbour and backend is tested else [attention]
        *neighbours, cache = backend.new_cache([layer.cache for layer in layers], page_count)
        table = backend.load_matrix(Projection(entries))
        if neighbours:
            other_widths = [neighbour.query_width, neighbour.kv_width, neighbour.kv_width]
            other_table = backend.load_matrix(Projection(torch.randn(50, sum(other_widths))))
        outputs = []

        def forward(ops):
            for other in neighbours:
                ops.attend(*ops.split(ops.embed(other_table, None), other_widths), None, other, neighbour)
            qkv = ops.split(ops.embed(table, None), widths)
            return ops.keep_sampled(ops.attend(*qkv, rope and ops.rotation(rope), cache, attention))

        step = backend.compile(forward, replace(limits, groups=cache.groups))
        cache.tensor.fill_(math.nan)
        for number in range(3):
            pieces = [
                BatchEntry(
                    tokens[each[number] : each[number + 1]], each[number], for_each_group(pages, cache.groups), 1
                )
                for (tokens, pages), each in zip(sequences, bounds, strict=True)
            ]
            batch = Batch.of([with_spans(piece) for piece in pieces] if attention.lookahead else pieces)
            # Each piece's first and middle rows are checked too.
            first, last = batch.first_rows[:-1], batch.sampled_rows
            rows = np.unique([first, (first + last) // 2, last])
            outputs.append(step(replace(batch, sampled_rows=rows)).clone())
        return torch.cat(outputs)

    compare(run, backend, tolerance)
