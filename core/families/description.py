"""The vocabulary in which a family describes a model.

Layers name their checkpoint tensors relative to the layer, so equal layers are equal values and
everything computed from one can be cached.
"""

from typing import Literal

from msgspec import Struct

from tplocal.core.families.rope import Rope
from tplocal.core.settings import Dtype

Width = Literal["vocabulary", "query_heads", "kv_heads", "channels"]
Activation = Literal["silu", "gelu_tanh", "relu"]


class Cut(Struct, frozen=True):
    """A rank that holds units [a, b) of `width` holds indices [a * size, b * size) of `axis`."""

    axis: int
    width: Width
    size: int = 1


class Projection(Struct, frozen=True):
    """One linear module of the checkpoint, as [outputs, inputs]."""

    name: str
    outputs: int
    inputs: int
    cut: Cut


class Dense(Struct, frozen=True, tag=True):
    """Weights kept in the dtype of the computation."""


# How a linear layer's numbers are kept. Each member has a row in weights.py and in layers/linear.py.
Storage = Dense


class Linear(Struct, frozen=True):
    """Projections of one input, stacked so that they cost a single product."""

    projections: tuple[Projection, ...]
    bias: bool = False
    storage: Storage = Dense()


class Norm(Struct, frozen=True):
    name: str
    size: int
    eps: float


class Attention(Struct, frozen=True, kw_only=True, tag=True):
    heads: int
    kv_heads: int
    head_dim: int
    qkv: Linear
    out: Linear
    rope: Rope
    window: int | None = None  # counts the token itself
    query_norm: Norm | None = None
    key_norm: Norm | None = None


class Mlp(Struct, frozen=True, kw_only=True, tag=True):
    channels: int
    up: Linear  # the gate's rows, then the value's
    down: Linear
    activation: Activation


TokenMixer = Attention
ChannelMixer = Mlp


class Layer(Struct, frozen=True, cache_hash=True):
    token_norm: Norm
    token_mixer: TokenMixer
    channel_norm: Norm
    channel_mixer: ChannelMixer


class ModelDescription(Struct, frozen=True, kw_only=True):
    family: str
    hidden: int
    vocabulary: int
    embedding: Linear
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
        narrowest = (min(layer.token_mixer.heads, layer.channel_mixer.channels) for layer in self.layers)
        return min(self.vocabulary, *narrowest)
