"""The tensors that a description implies: what each rank allocates, and where it reads them from."""

import math
from collections.abc import Iterator
from functools import lru_cache

from msgspec import Struct

from tplocal.core.families.description import Cut, Layer, Linear, ModelDescription, Norm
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
    """One tensor in a rank's memory: its slices stacked along the first axis."""

    role: str
    slices: tuple[Slice, ...]

    @property
    def shape(self) -> tuple[int, ...]:
        shapes = [part.local_shape for part in self.slices]
        return (sum(shape[0] for shape in shapes), *shapes[0][1:])

    @property
    def elements(self) -> int:
        return math.prod(self.shape)


def shard_weights(model: ModelDescription, shard: Shard) -> Iterator[tuple[str, Weight]]:
    """Every weight of a shard, with the prefix that completes its role and its slices' names."""
    for weight in outer_weights(model, shard.outer):
        yield "", weight
    for index, (layer, spans) in enumerate(zip(model.layers, shard.layers, strict=True)):
        for weight in layer_weights(layer, spans):
            yield model.layer_prefix.format(index), weight


def outer_weights(model: ModelDescription, spans: Spans) -> list[Weight]:
    head = _linear("head", model.head, spans) if model.head else []
    return [*_linear("embedding", model.embedding, spans), *_norm("final_norm", model.final_norm), *head]


def layer_weights(layer: Layer, spans: Spans) -> list[Weight]:
    return [*_token_weights(layer, spans), *_channel_weights(layer, spans)]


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
    mlp = layer.channel_mixer
    return [
        *_norm("channel_norm", layer.channel_norm),
        *_linear("up", mlp.up, spans),
        *_linear("down", mlp.down, spans),
    ]


def mixer_elements(layer: Layer, spans: Spans) -> tuple[int, int]:
    """The size of the token mixer and of the channel mixer, each with its norm."""
    return _mixer_elements(layer, spans.query_heads.size, spans.kv_heads.size, spans.channels.size)


@lru_cache(maxsize=4096)
def _mixer_elements(layer: Layer, query_heads: int, kv_heads: int, channels: int) -> tuple[int, int]:
    spans = Spans(query_heads=Span(0, query_heads), kv_heads=Span(0, kv_heads), channels=Span(0, channels))
    return _elements(_token_weights(layer, spans)), _elements(_channel_weights(layer, spans))


def _elements(weights: list[Weight]) -> int:
    return sum(weight.elements for weight in weights)


def shard_elements(model: ModelDescription, shard: Shard) -> int:
    layers = map(mixer_elements, model.layers, shard.layers)
    return _elements(outer_weights(model, shard.outer)) + sum(map(sum, layers))


def parameter_count(model: ModelDescription) -> int:
    return shard_elements(model, whole_model(model))


def expected_shapes(model: ModelDescription) -> dict[str, tuple[int, ...]]:
    """The checkpoint tensors that the model needs."""
    weights = shard_weights(model, whole_model(model))
    return {prefix + part.name: part.shape for prefix, weight in weights for part in weight.slices}


def _slice(name: str, shape: tuple[int, ...], cut: Cut | None, spans: Spans) -> Slice:
    if cut is None:
        return Slice(name, shape, 0, Span(0, shape[0]))
    units = spans.of(cut.width)
    return Slice(name, shape, cut.axis, Span(units.start * cut.size, units.stop * cut.size))


def _norm(role: str, norm: Norm | None) -> list[Weight]:
    if norm is None:
        return []
    return [Weight(f"{role}.scale", (_slice(f"{norm.name}.weight", (norm.size,), None, Spans()),))]


def _linear(role: str, linear: Linear, spans: Spans) -> list[Weight]:
    parts = linear.projections
    matrices = (_slice(f"{part.name}.weight", (part.outputs, part.inputs), part.cut, spans) for part in parts)
    weights = [Weight(f"{role}.weight", tuple(matrices))]
    if linear.bias:
        # A cut along the inputs leaves the bias whole.
        biases = (
            _slice(f"{part.name}.bias", (part.outputs,), part.cut if part.cut.axis == 0 else None, spans)
            for part in parts
        )
        weights.append(Weight(f"{role}.bias", tuple(biases)))
    return weights
