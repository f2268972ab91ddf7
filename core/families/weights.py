"""The tensors that a description implies: what each rank allocates, and where it reads them from."""

import math
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

from msgspec import Struct

from tplocal.core.families.description import Cut, Layer, Linear, Mixture, Mlp, ModelDescription, Norm
from tplocal.core.families.shard import Shard, Span, Spans, whole_model


class Slice(Struct, frozen=True):
    """Indices `span` along `axis` of the checkpoint tensor `name`, whose whole shape is `shape`."""

    name: str
    shape: tuple[int, ...]
    axis: int
    span: Span

    @property
    def local_shape(self) -> tuple[int, ...]:
        return (*self.shape[: self.axis], self.span.size, *self.shape[self.axis + 1 :])


class Weight(Struct, frozen=True):
    """One tensor in a rank's memory: its slices stacked along the first axis, once for each expert."""

    role: str
    parts: tuple[Slice, ...]
    experts: int = 1
    unit_rows: bool = False

    @property
    def slices(self) -> Sequence[Slice]:
        every = ((expert, part) for expert in range(self.experts) for part in self.parts)
        return [Slice(part.name.format(expert), part.shape, part.axis, part.span) for expert, part in every]

    @property
    def shape(self) -> tuple[int, ...]:
        shapes = [part.local_shape for part in self.parts]
        return (self.experts * sum(shape[0] for shape in shapes), *shapes[0][1:])

    @property
    def elements(self) -> int:
        return math.prod(self.shape)


class LayerSize(NamedTuple):
    """In elements. Each mixer is counted with its norm."""

    token_mixer: int
    channel_mixer: int
    channel_mixer_read: int  # by one token, which leaves out the experts that it does not choose


def shard_weights(model: ModelDescription, shard: Shard) -> Iterator[tuple[str, Weight]]:
    """Every weight of a shard, with the prefix that completes its role and its slices' names."""
    for weight in _outer_weights(model, shard.outer):
        yield "", weight
    for index, (layer, spans) in enumerate(zip(model.layers, shard.layers, strict=True)):
        for weight in (*_token_weights(layer, spans), *_channel_weights(layer, spans)):
            yield model.layer_prefix.format(index), weight


def layer_size(layer: Layer, spans: Spans) -> LayerSize:
    sizes = spans.query_heads.size, spans.kv_heads.size, spans.channels.size, spans.expert_channels.size
    return _layer_size(layer, sizes)


def shard_elements(model: ModelDescription, shard: Shard) -> int:
    layers = sum(size.token_mixer + size.channel_mixer for size in map(layer_size, model.layers, shard.layers))
    return layers + sum(weight.elements for weight in _outer_weights(model, shard.outer))


def parameter_count(model: ModelDescription) -> int:
    return shard_elements(model, whole_model(model))


def expected_shapes(model: ModelDescription) -> dict[str, tuple[int, ...]]:
    """The checkpoint tensors that the model needs."""
    weights = shard_weights(model, whole_model(model))
    return {prefix + part.name: part.shape for prefix, weight in weights for part in weight.slices}


@lru_cache(maxsize=4096)
def _layer_size(layer: Layer, sizes: tuple[int, ...]) -> LayerSize:
    spans = Spans(*(Span(0, size) for size in sizes))
    channel = _channel_weights(layer, spans)
    chosen = layer.channel_mixer.chosen if isinstance(layer.channel_mixer, Mixture) else 1
    return LayerSize(
        sum(weight.elements for weight in _token_weights(layer, spans)),
        sum(weight.elements for weight in channel),
        sum(weight.elements // weight.experts * min(chosen, weight.experts) for weight in channel),
    )


def _outer_weights(model: ModelDescription, spans: Spans) -> list[Weight]:
    return [
        *_linear("embedding", model.embedding, spans),
        *_linear("positions", model.positions.table if model.positions else None, spans),
        *_norm("final_norm", model.final_norm),
        *_linear("head", model.head, spans),
    ]


def _token_weights(layer: Layer, spans: Spans) -> list[Weight]:
    attention = layer.token_mixer
    return [
        *_norm("token_norm", layer.token_norm),
        *_linear("qkv", attention.qkv, spans),
        *_norm("query_norm", attention.query_norm),
        *_norm("key_norm", attention.key_norm),
        *_linear("out", attention.out, spans),
    ]


def _channel_weights(layer: Layer, spans: Spans) -> list[Weight]:
    mixer, weights = layer.channel_mixer, _norm("channel_norm", layer.channel_norm)
    if isinstance(mixer, Mixture):
        weights += _linear("router", mixer.router, spans) + _linear("shared_gate", mixer.shared_gate, spans)
        weights += _linear("experts_up", mixer.expert.up, spans, mixer.experts)
        weights += _linear("experts_down", mixer.expert.down, spans, mixer.experts)
    if mlp := mixer if isinstance(mixer, Mlp) else mixer.shared:
        weights += _linear("up", mlp.up, spans) + _linear("down", mlp.down, spans)
    return weights


def _slice(name: str, shape: tuple[int, ...], cut: Cut | None = None, spans: Spans | None = None) -> Slice:
    if cut is None or spans is None:
        return Slice(name, shape, 0, Span(0, shape[0]))
    units = spans.of(cut.width)
    return Slice(name, shape, cut.axis, Span(cut.offset + units.start * cut.size, cut.offset + units.stop * cut.size))


def _norm(role: str, norm: Norm | None) -> list[Weight]:
    if norm is None:
        return []
    bias = [Weight(f"{role}.bias", (_slice(f"{norm.name}.bias", (norm.size,)),))] if norm.centred else []
    return [Weight(f"{role}.scale", (_slice(f"{norm.name}.weight", (norm.size,)),)), *bias]


def _linear(role: str, linear: Linear | None, spans: Spans, experts: int = 1) -> list[Weight]:
    if linear is None:
        return []
    parts = linear.projections
    matrices = (_slice(f"{part.name}.weight", (part.outputs, part.inputs), part.cut, spans) for part in parts)
    weights = [Weight(f"{role}.weight", tuple(matrices), experts, linear.unit_rows)]
    if linear.bias:
        # A cut along the inputs leaves the bias whole.
        cuts = (part.cut if part.cut and part.cut.axis == 0 else None for part in parts)
        biases = (
            _slice(f"{part.name}.bias", (part.outputs,), cut, spans) for part, cut in zip(parts, cuts, strict=True)
        )
        weights.append(Weight(f"{role}.bias", tuple(biases), experts))
    return weights
