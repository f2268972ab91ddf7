"""Which part of a model one rank holds."""

from msgspec import Struct

from tplocal.core.families.description import ModelDescription, Width


class Span(Struct, frozen=True, array_like=True):
    start: int
    stop: int

    @property
    def size(self) -> int:
        return self.stop - self.start


class Spans(Struct, frozen=True, omit_defaults=True):
    """A rank's units of each `Width`, within one layer or outside the layers."""

    query_heads: Span = Span(0, 0)
    kv_heads: Span = Span(0, 0)
    channels: Span = Span(0, 0)
    expert_channels: Span = Span(0, 0)
    vocabulary: Span = Span(0, 0)

    def of(self, width: Width) -> Span:
        span: Span = getattr(self, width)
        return span


class Shard(Struct, frozen=True):
    outer: Spans
    layers: tuple[Spans, ...]


def whole_model(model: ModelDescription) -> Shard:
    layers = tuple(
        Spans(
            query_heads=Span(0, layer.token_mixer.heads),
            kv_heads=Span(0, layer.token_mixer.kv_heads),
            **{str(width): Span(0, size) for width, size in layer.channel_widths.items()},
        )
        for layer in model.layers
    )
    return Shard(Spans(vocabulary=Span(0, model.vocabulary)), layers)
