"""The contract between the decoder and a back end."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol, TypeAlias

import torch

from utilities.kernels.batch import Adapter, Batch, StepLimits
from utilities.kernels.cache import AnyCacheSpec, CacheSpec, HeadShape, StateSpec
from utilities.kernels.sampling import SampleKernel
from utilities.quantization.formats import Projection

MAX_SLOT_RANK = 768  # the sum of the LoRA ranks of the modules that one matrix fuses
SLOTS_PER_EXPERT = 2
UP_SLOT, DOWN_SLOT = 1, 2  # the LoRA slots of the first expert's matrices, counted from the router's
MAX_TAPS = 8  # of a convolution
MAX_KEY_DIM = 256  # of a scan
UNIT_LENGTH_EPS = 1e-6  # is added to the squared length of a query or a key in the delta rule
UNLIMITED_WINDOW = 1 << 30  # what the kernels get for attention with no sliding window

Activation: TypeAlias = Literal[
    "none",
    "relu",
    "silu",
    "gelu",
    "gelu_tanh",
    "quick_gelu",
    "mish",
    "elu",
    "leaky_relu",
    "relu6",
    "hardswish",
    "sigmoid",
    "tanh",
    "relu2",
    "swiglu_oai",  # gpt-oss's: quick_gelu of a gate of at most SWIGLU_LIMIT, times 1 + a value clamped to within that
]
SWIGLU_LIMIT = 7.0

# Each back end has its own forms of these. The decoder only passes them along.
Rows: TypeAlias = Any  # activations, [tokens, width]
Matrix: TypeAlias = Any
ExpertMatrices: TypeAlias = Any

# One forward pass. Its logits, [sampled rows, vocabulary], are on the device and valid until the next call.
Step: TypeAlias = Callable[[Batch], torch.Tensor]


class LayerCache(NamedTuple):
    """One layer's part of the KV cache. The decoder only passes it along.

    A recurrent layer has the whole of every page, as fp32 [pages, ...], and its part of a state begins at `offset`.
    """

    tensor: torch.Tensor  # its place in every page, in the back end's own layout. Layers of other groups have it too
    group: int  # which of a sequence's page tables is this layer's
    groups: int
    offset: int = 0


def with_states(
    caches: Sequence[AnyCacheSpec], kv_layers: Iterable[LayerCache], pages: torch.Tensor
) -> list[LayerCache]:
    """Return every layer's part of the cache, given those of the layers with keys and values, and all the pages."""
    remaining, layers, offset = iter(kv_layers), [], 0
    for cache in caches:
        if isinstance(cache, StateSpec):
            layers.append(LayerCache(pages.view(torch.float32), group=0, groups=1, offset=offset))
            offset += cache.size
        else:
            layers.append(next(remaining))
    return layers


@dataclass(frozen=True)
class LoraWeights:
    """What a LoRA adapter adds to one matrix: `up @ down`, and to the matrix's gate `gate @ down`."""

    down: Projection  # LoRA's A
    up: Projection  # LoRA's B, already scaled
    gate: Projection | None = None


@dataclass(frozen=True)
class Norm:
    """LayerNorm, or RMSNorm without `subtract_mean`.

    A row that is wider than the weight is normalised in runs of the weight's length, such as head by head. With
    `groups`, the weight itself spans that many runs.
    """

    weight: torch.Tensor  # fp32
    bias: torch.Tensor | None
    eps: float
    subtract_mean: bool
    groups: int = 1

    @property
    def run_size(self) -> int:
        return len(self.weight) // self.groups


@dataclass(frozen=True, eq=False)
class Rope:
    """Rotary position embeddings. Layers that share this object share one table of angles.

    Column i of a head is paired with column i + len(frequencies). Any columns after those pairs are left alone.
    """

    frequencies: torch.Tensor  # fp32
    scale: float = 1.0  # multiplies the cosines and sines, as YaRN does
    stretch: float = 1.0  # how many times its config's positions the model may reach
    # LongRoPE: a sequence of more than `long_after` tokens uses these frequencies instead, at all of its positions.
    long_frequencies: torch.Tensor | None = None
    long_after: int | None = None
    axes: torch.Tensor | None = None  # M-RoPE: int32, the axis of the batch's `rope_offsets` that each frequency takes


class TemperatureTuning(NamedTuple):
    """Llama 4's sharpening of attention in long contexts.

    The query at position p is multiplied by `1 + strength * log(1 + floor((p + offset) / period))`.
    """

    period: float
    strength: float
    offset: int = 1


@dataclass(frozen=True)
class Attention(HeadShape):
    """How one layer attends."""

    scale: float  # multiplies each product of a query and a key
    window: int | None = None  # how many keys a query sees up to its own, which counts
    slopes: torch.Tensor | None = None  # ALiBi: fp32 [heads]
    soft_cap: float | None = None  # each score becomes `cap * tanh(score / cap)`, before ALiBi's bias is added
    temperature_tuning: TemperatureTuning | None = None
    sinks: torch.Tensor | None = None  # fp32 [heads]: one more score in each softmax, whose key has no value
    lookahead: int = 0  # how many later keys a query sees at most, within the batch's `last_seen`
    # fp32 [heads, width]: the score of the key n positions after the query gains column `width // 2 + n`. Every key
    # that a query sees must have a column.
    relative_bias: torch.Tensor | None = None

    def __eq__(self, other: object) -> bool:
        """Take one tensor of slopes as equal to itself, which a dataclass's own method does only before Python 3.13."""
        return isinstance(other, Attention) and vars(self) == vars(other)

    @property
    def cache(self) -> CacheSpec:
        return CacheSpec(self.heads, self.kv_heads, self.head_dim, self.window)


@dataclass(frozen=True)
class Convolution:
    """A causal convolution of each channel by itself. Its state has `taps * channels` elements."""

    weight: torch.Tensor  # fp32 [channels, 1, taps], with the newest input's tap last
    bias: torch.Tensor | None
    activation: Activation


@dataclass(frozen=True)
class Scan:
    """Linear attention, in which each head's state is a matrix of [key_dim, value_dim] that decays. At each token:

        step = softplus(steps + step_bias)
        state *= exp(-exp(log_rates) * step)
        state += outer(key, update)
        output = query @ state + skip * value

    In Mamba-2, `update` is `step * value`. In the gated delta rule it is `sigmoid(strengths) * (value - key @ state)`,
    and first the key is scaled to a length of 1, and the query to one of `key_dim ** -0.5`.
    """

    heads: int
    key_heads: int  # neighbouring heads share a query and a key
    key_dim: int
    value_dim: int
    log_rates: torch.Tensor  # these three are fp32 [heads]
    step_bias: torch.Tensor
    skip: torch.Tensor | None


@dataclass(frozen=True)
class Routing:
    """How a mixture of experts chooses the experts for a row, and weighs them by their scores."""

    experts: int
    top_k: int
    renormalize: bool = True  # whether the chosen experts' weights are scaled to add up to 1
    sigmoid: bool = False  # a score is the sigmoid of the router's logit, and otherwise its softmax
    scale: float = 1.0  # multiplies the weights last
    eps: float = 1e-20  # is added to the sum that renormalizing divides by
    # The experts are cut into `groups`, and chosen only from the `top_groups` whose two best add up to the most.
    groups: int = 1
    top_groups: int = 1
    # These are fp32 [experts], and come from the checkpoint.
    choice_bias: torch.Tensor | None = None  # is added to the scores to choose by, but not to weigh by
    expert_scales: torch.Tensor | None = None  # multiplies the weights, as `scale` does


class ExpertWeights(NamedTuple):
    """One expert, which is an MLP."""

    gate: Projection | None
    up: Projection
    down: Projection


class Operations(Protocol):
    """The operations of one step, over that step's batch. None changes its inputs, unless it says so."""

    def embed(self, tokens: Matrix, positions: Matrix | None, scale: float = 1.0, types: Matrix | None = None) -> Rows:
        """Look up each token's embedding and scale it, then add those of its position and type, if there are any."""

    def given(self, columns: range, otherwise: Rows | None = None) -> Rows:
        """Return these columns of each token's `GivenRows`. A token with none has its row of `otherwise`, or zeros."""

    def norm(self, x: Rows, norm: Norm, residual: Rows | None = None) -> Rows:
        """Normalise each row, and then add the residual."""

    def linear(
        self,
        x: Rows,
        matrix: Matrix,
        *,
        lora_slot: int | None = None,
        scale: float = 1.0,
        clip: float = math.inf,
        soft_cap: float | None = None,
        activation: Activation = "none",
        residual: Rows | None = None,
    ) -> Rows:
        """Multiply by the matrix and add its bias, then apply the keywords in their order.

        A row that has an adapter also gets the change that the adapter holds at `lora_slot`. A gated matrix applies
        the activation to its gate, and multiplies its outputs by that.
        """

    def experts(
        self,
        x: Rows,
        matrices: ExpertMatrices,
        routing: Routing,
        *,
        activation: Activation,
        router_input: Rows | None = None,
        lora_slot: int | None = None,
        scale: float = 1.0,
        residual: Rows | None = None,
    ) -> Rows:
        """Run a mixture of experts: route each row, and return `residual + scale *` its experts' weighted sum.

        Routing is inside the operation because it depends on the batch, which the decoder must not branch on. The
        router reads `x`, unless it has an input of its own. `lora_slot` is the router's, and the slots after it are
        those of each expert's two matrices.
        """

    def multiply(
        self,
        x: Rows,
        gate: Rows | None = None,
        activation: Activation = "none",
        *,
        scale: float = 1.0,
        residual: Rows | None = None,
    ) -> Rows:
        """Return `residual + scale * x * activation(gate)`. The gate is as wide as `x`, or has one column."""

    def split(self, x: Rows, widths: Sequence[int]) -> Sequence[Rows]:
        """Cut the columns into views of these widths."""

    def concatenate(self, parts: Sequence[Rows]) -> Rows:
        """Put the parts' columns side by side."""

    def rotation(self, rope: Rope) -> Rows:
        """Return the cosines, and then the sines, of each token's RoPE angles."""

    def attend(
        self,
        queries: Rows,
        keys: Rows | None,
        values: Rows | None,
        rotation: Rows | None,
        cache: LayerCache,
        attention: Attention,
    ) -> Rows:
        """Apply RoPE, store the new keys and values in their pages, and attend over what is stored.

        A layer that shares an earlier layer's cache passes no keys and no values. Its queries may then be only those
        that `keep_sampled` kept, while the rotation is still of every row.
        """

    def convolve(self, x: Rows, convolution: Convolution, cache: LayerCache) -> Rows:
        """Convolve each sequence's rows. It loads the state, and saves it after the rows that the batch says."""

    def scan(
        self,
        queries: Rows,
        keys: Rows,
        values: Rows,
        steps: Rows,
        strengths: Rows | None,
        scan: Scan,
        cache: LayerCache,
    ) -> Rows:
        """Scan each sequence's rows, and treat the state as `convolve` does. With `strengths` it is the delta rule."""

    def keep_sampled(self, x: Rows) -> Rows:
        """Drop the rows that need no logits. Every later operation must be on rows that were kept."""

    def call_torch(self, function: Callable[[torch.Tensor], torch.Tensor], x: Rows) -> Rows:
        """Apply torch code that keeps the shape, such as an all-reduce. It may overwrite `x`."""


class Backend(Protocol):
    """Holds weights and the KV cache in its own layout, and runs the decoder's operations on them."""

    description: str
    device: torch.device
    dtype: torch.dtype  # of the weights that are not quantized
    float_weight_bytes: float  # the memory that each of those takes, which may be less than the dtype's size
    cache_dtype: torch.dtype
    sample: SampleKernel
    takes_pending_tokens: bool  # whether its steps fill in a `Batch`'s pending tokens themselves, on the device

    def load_matrix(self, projection: Projection, gate: Projection | None = None) -> Matrix:
        """Copy a linear layer, with its gate if it has one, into the back end's own memory."""

    def load_experts(self, router: Projection, experts: Iterable[ExpertWeights]) -> ExpertMatrices:
        """Copy a mixture of experts into the back end's own memory, one expert at a time."""

    def load_adapter(self, lora_slots: Sequence[LoraWeights | None]) -> Adapter:
        """Copy a LoRA adapter into memory that is freed with the result. It may be called while a step runs."""

    def page_bytes(self, head_shape: HeadShape) -> int:
        """Return the size of one layer's part of a page."""

    def new_cache(self, caches: Sequence[AnyCacheSpec], pages: int) -> Sequence[LayerCache]:
        """Allocate this many pages for each group of the caches' `CacheLayout`, and return each cache's part."""

    def compile(self, forward: Callable[[Operations], Rows], limits: StepLimits) -> Step:
        """Turn `forward` into a function of a batch. This may write to the KV cache, so call it before any step."""


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
