"""The vocabulary in which a family describes a model.

Layers name their checkpoint tensors relative to the layer, so equal layers are equal values and
everything computed from one can be cached.
"""

from itertools import groupby
from typing import Literal

from msgspec import Struct

from tplocal.core.families.rope import Rope
from tplocal.core.settings import Dtype

Width = Literal["vocabulary", "query_heads", "kv_heads", "channels", "expert_channels"]
Activation = Literal["silu", "gelu_tanh", "relu"]


class Cut(Struct, frozen=True):
    """A rank that holds units [a, b) of `width` holds indices offset + [a * size, b * size) of `axis`."""

    axis: int
    width: Width
    size: int = 1
    offset: int = 0  # where this part starts in a tensor that packs several


# Packed weights are cut along their inputs at multiples of this, at the finest.
PACKED_UNIT = 16
Code = Literal["int4", "int8", "fp8"]
# How a checkpoint stores a packed matrix. `dense` is an ordinary one, which is quantised as it is loaded.
Source = Literal["awq", "gptq", "gptq_v2", "compressed", "bytes", "bytes_inv", "dense"]


class Packed(Struct, frozen=True, kw_only=True):
    """A weight is (code - zero) * scale, and so many inputs of so many rows share a scale and a zero."""

    code: Code
    source: Source
    group: int | None  # None for all inputs
    row_block: int = 1
    zeros: bool = False  # without them, an integer's zero is the middle of its range
    scattered: bool = False  # a table says which group each input is in
    scale_dtype: Dtype = "float16"

    @property
    def bits(self) -> int:
        return 4 if self.code == "int4" else 8


class Projection(Struct, frozen=True):
    """One linear module of the checkpoint, as [outputs, inputs]. Without a cut, every rank has all of it."""

    name: str
    outputs: int
    inputs: int
    cut: Cut | None = None
    packed: Packed | None = None  # otherwise it is kept in the dtype of the computation


class Linear(Struct, frozen=True):
    """Projections of one input, stacked so that they cost a single product."""

    projections: tuple[Projection, ...]
    bias: bool = False
    unit_rows: bool = False  # each row is scaled to length 1 as it is loaded

    def runs(self, role: str) -> dict[str, tuple[Projection, ...]]:
        """Only neighbours that are stored alike can be stacked. Each such run has a role of its own."""
        runs = (tuple(run) for _, run in groupby(self.projections, lambda projection: projection.packed))
        return {f"{role}.{place}" if place else role: run for place, run in enumerate(runs)}


class Norm(Struct, frozen=True):
    name: str
    size: int
    eps: float
    centred: bool = False  # LayerNorm, with a bias, instead of RMSNorm


class Attention(Struct, frozen=True, kw_only=True, tag=True):
    heads: int
    kv_heads: int
    head_dim: int
    qkv: Linear
    out: Linear
    rope: Rope | None = None
    alibi: bool = False
    window: int | None = None  # counts the token itself
    query_norm: Norm | None = None
    key_norm: Norm | None = None


class Mlp(Struct, frozen=True, kw_only=True, tag=True):
    channels: int
    up: Linear  # if gated, the gate's rows and then the value's
    down: Linear
    activation: Activation

    @property
    def gated(self) -> bool:
        return len(self.up.projections) == 2

    @property
    def packed(self) -> Packed | None:
        """Of the product whose inputs are the channels."""
        return self.down.projections[0].packed

    @property
    def max_ranks(self) -> int:
        return self.channels // PACKED_UNIT if self.packed else self.channels


class Mixture(Struct, frozen=True, kw_only=True, tag=True):
    """Every rank holds a slice of every expert, so the work stays level whichever are chosen."""

    experts: int
    chosen: int
    renormalise: bool  # the chosen experts' probabilities are scaled to sum to 1
    router: Linear
    expert: Mlp  # gated and without biases; its names are formatted with the expert's index
    shared: Mlp | None = None
    shared_gate: Linear | None = None  # its sigmoid scales the shared expert


TokenMixer = Attention
ChannelMixer = Mlp | Mixture


class Layer(Struct, frozen=True, cache_hash=True):
    token_norm: Norm
    token_mixer: TokenMixer
    channel_norm: Norm
    channel_mixer: ChannelMixer

    @property
    def mlps(self) -> dict[Width, Mlp]:
        mixer = self.channel_mixer
        if isinstance(mixer, Mlp):
            return {"channels": mixer}
        shared: dict[Width, Mlp] = {"channels": mixer.shared} if mixer.shared else {}
        return {"expert_channels": mixer.expert, **shared}


class LearnedPositions(Struct, frozen=True):
    table: Linear
    offset: int  # the row of position 0


class ModelDescription(Struct, frozen=True, kw_only=True, tag=True):
    family: str
    hidden: int
    vocabulary: int
    embedding: Linear
    positions: LearnedPositions | None = None
    layer_prefix: str  # formatted with the layer's index
    layers: tuple[Layer, ...]
    final_norm: Norm
    head: Linear | None  # None when tied to the embedding
    native_context: int  # up to here, results do not depend on the context that was planned
    max_context: int
    dtype: Dtype | None
    quantisation: str = ""  # its name, if any weight is packed
    fp8_cache: bool = False

    @property
    def max_ranks(self) -> int:
        """Every rank needs at least one unit of every width."""
        narrowest = (
            min(layer.token_mixer.heads, *(mlp.max_ranks for mlp in layer.mlps.values())) for layer in set(self.layers)
        )
        return min(self.vocabulary, *narrowest)
