"""Mark a description's linear layers as packed."""

from collections.abc import Callable
from typing import Literal

from msgspec.structs import replace

from tplocal.core.errors import InputError
from tplocal.core.families.description import (
    PACKED_UNIT,
    Layer,
    Linear,
    Mixture,
    Mlp,
    ModelDescription,
    Packed,
    Projection,
)

# Takes a module's full name.
Choose = Callable[[str, Projection], Packed | None]

_WHILE_LOADING = {
    "fp8": Packed(code="fp8", source="dense", group=128, row_block=128, scale_dtype="float32"),
    "int4": Packed(code="int4", source="dense", group=128, zeros=True),
}


def unsupported_quantisation(what: str) -> InputError:
    return InputError(
        f"This checkpoint is quantised with {what}, which is not supported.",
        "Look for its AWQ, GPTQ, FP8 or W4A16 release, or run its 16-bit release with --quantize fp8 or int4.",
        code="unsupported-model",
    )


def _can_be_cut(projection: Projection) -> bool:
    cut = projection.cut
    # Channels are dealt out in suitable units, but heads only whole.
    heads_suit = not (cut and cut.axis == 1 and cut.width.endswith("heads") and cut.size % PACKED_UNIT)
    return heads_suit and projection.inputs % PACKED_UNIT == 0


def with_packing(model: ModelDescription, name: str, choose: Choose) -> ModelDescription:
    def linear(prefix: str, old: Linear) -> Linear:
        return replace(old, projections=tuple(projection(prefix, each) for each in old.projections))

    def projection(prefix: str, old: Projection) -> Projection:
        packed = choose(prefix + old.name.format(0), old)
        if packed and not _can_be_cut(old):
            raise unsupported_quantisation(f"heads or widths that are no multiple of {PACKED_UNIT}")
        # A single group needs no table, and is cut like any other.
        if packed and (packed.group or old.inputs) >= old.inputs and packed.row_block == 1 and packed.source != "dense":
            packed = replace(packed, group=None, scattered=False)
        return replace(old, packed=packed)

    def mlp(prefix: str, old: Mlp) -> Mlp:
        return replace(old, up=linear(prefix, old.up), down=linear(prefix, old.down))

    def mixture(prefix: str, old: Mixture) -> Mixture:
        expert = mlp(prefix, old.expert)
        others = (
            (choose(prefix + part.name.format(index), part), choose(prefix + part.name.format(0), part))
            for part in (*old.expert.up.projections, *old.expert.down.projections)
            for index in (1 % old.experts, old.experts - 1)
        )
        half_packed = (expert.up.projections[0].packed is None) != (expert.packed is None)
        if len(expert.up.runs("")) > 1 or half_packed or any(own != first for own, first in others):
            raise unsupported_quantisation("different formats among the experts of one layer")
        return replace(
            old, router=linear(prefix, old.router), expert=expert, shared=old.shared and mlp(prefix, old.shared)
        )

    def layer(index: int, old: Layer) -> Layer:
        prefix, tokens, channels, side = (
            model.layer_prefix.format(index),
            old.token_mixer,
            old.channel_mixer,
            old.side_input,
        )
        return replace(
            old,
            token_mixer=replace(tokens, **{role: linear(prefix, each) for role, each in tokens.linears.items()}),
            channel_mixer=mlp(prefix, channels) if isinstance(channels, Mlp) else mixture(prefix, channels),
            side_input=side
            and replace(side, gate=linear(prefix, side.gate), projection=linear(prefix, side.projection)),
        )

    head = model.head and linear("", model.head)
    if head and head.unit_rows and head.projections[0].packed:
        raise unsupported_quantisation("a packed head that has to be normalised")
    # Equal layers become one object, so that the planner's caches find them without comparing them.
    distinct: dict[Layer, Layer] = {}
    layers = (distinct.setdefault(new := layer(index, old), new) for index, old in enumerate(model.layers))
    table = model.side_table and replace(model.side_table, projection=linear("", model.side_table.projection))
    return replace(model, layers=tuple(layers), head=head, side_table=table, quantisation=name)


def quantised_while_loading(model: ModelDescription, code: Literal["fp8", "int4"]) -> ModelDescription:
    """The head and the routers keep their precision: they are small, and errors there change the most."""
    odd_experts = any(
        isinstance(mixer := layer.channel_mixer, Mixture) and (mixer.expert.channels | model.hidden) % PACKED_UNIT
        for layer in set(model.layers)
    )

    def choose(name: str, projection: Projection) -> Packed | None:
        width = projection.cut.width if projection.cut else "vocabulary"
        kept = width == "vocabulary" or (width == "expert_channels" and odd_experts) or not _can_be_cut(projection)
        return None if kept or projection.delicate else _WHILE_LOADING[code]

    return with_packing(model, code, choose)
