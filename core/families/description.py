"""The vocabulary in which a family describes a model.

Layers name their checkpoint tensors relative to the layer, so equal layers are equal values and
everything computed from one can be cached.
"""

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


class Projection(Struct, frozen=True):
    """One linear module of the checkpoint, as [outputs, inputs]. Without a cut, every rank has all of it."""

    name: str
    outputs: int
    inputs: int
    cut: Cut | None = None


class Dense(Struct, frozen=True, tag=True):
    """Weights kept in the dtype of the computation."""


# How a linear layer's numbers are kept. Each member has a row in weights.py and in layers/linear.py.
Storage = Dense


class Linear(Struct, frozen=True):
    """Projections of one input, stacked so that they cost a single product."""

    projections: tuple[Projection, ...]
    bias: bool = False
    storage: Storage = Dense()
    unit_rows: bool = False  # each row is scaled to length 1 as it is loaded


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
    def channel_widths(self) -> dict[Width, int]:
        mixer = self.channel_mixer
        if isinstance(mixer, Mlp):
            return {"channels": mixer.channels}
        shared: dict[Width, int] = {"channels": mixer.shared.channels} if mixer.shared else {}
        return {"expert_channels": mixer.expert.channels, **shared}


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

    @property
    def max_ranks(self) -> int:
        """Every rank needs at least one unit of every width."""
        narrowest = (min(layer.token_mixer.heads, *layer.channel_widths.values()) for layer in set(self.layers))
        return min(self.vocabulary, *narrowest)
