"""YaRN that a publisher documents for longer contexts, but leaves out of the config.

It is static: once on, it changes the rotation of short prompts too. So only a context beyond the config's turns it on.
"""

from typing import NamedTuple

from msgspec.structs import replace

from tplocal.core.errors import Problem, change
from tplocal.core.models.registry import AnyModelSpec
from tplocal.core.spec.decoder_layer import DecoderLayerSpec
from tplocal.core.spec.hf_config import HFConfig
from tplocal.core.spec.rope import Rope, YarnScaling, with_yarn_scaling

_FACTOR = 4.0


class _Release(NamedTuple):
    """A config does not name its release, so that is recognised by the first three."""

    stated_context: int
    theta: float
    min_hidden_size: int  # the cards of smaller sizes promise no more than their config
    trained_context: int
    longest_context: int


# From Qwen's model cards.
_QWEN3 = _Release(40_960, 1e6, 0, 32_768, 131_072)
_QWEN3_5 = _Release(262_144, 1e7, 0, 262_144, 1_010_000)
_RELEASES = {
    "qwen2": _Release(32_768, 1e6, 3584, 32_768, 131_072),
    "qwen3": _QWEN3._replace(min_hidden_size=2560),
    "qwen3_moe": _QWEN3,
    "qwen3_next": _QWEN3_5,
    "qwen3_5": _QWEN3_5._replace(min_hidden_size=2560),
    "qwen3_5_moe": _QWEN3_5,
}


def longest_context(model: AnyModelSpec) -> int:
    """The most that an explicit --context may be. `model.max_context` is the most without a change to the model."""
    release = _release_of(model)
    return release.longest_context if release else model.max_context


def with_yarn(model: AnyModelSpec, context: int) -> AnyModelSpec:
    """The model as it must run for that context. Its memory, its shards and its speed stay the same."""
    release = _release_of(model)
    if not (release and model.is_native and context > model.max_context):
        return model
    scaled = {layer: _scaled(layer, release) for layer in set(model.layers)}
    layers = tuple(scaled[layer] for layer in model.layers)
    drafter = model.drafter
    if drafter and drafter.shares_target_rope:
        drafter = replace(drafter, layers=tuple(_scaled(layer, release) for layer in drafter.layers))
    return replace(model, layers=layers, drafter=drafter, max_context=release.longest_context)


def yarn_problems(model: AnyModelSpec) -> list[Problem]:
    """A notice, if the model came from `with_yarn`. YaRN in the config itself makes the whole context native."""
    has_yarn = any(isinstance(rope.scaling, YarnScaling) for rope in _ropes(model))
    if not has_yarn or model.native_context == model.max_context:
        return []
    message = (
        f"A context beyond {model.native_context:,} tokens turns on YaRN with a factor of {_FACTOR:g}, as the "
        "publisher documents. That can make answers to short prompts slightly worse."
    )
    remedy = f"With --context {model.native_context} or less, it stays off."
    return [Problem("yarn", "info", message, remedy, change(context=model.native_context))]


def _ropes(model: AnyModelSpec) -> set[Rope]:
    return {layer.mixer.rope for layer in set(model.layers) if layer.mixer.rope} if model.is_native else set()


def _release_of(model: AnyModelSpec) -> _Release | None:
    release = _RELEASES.get(model.family.removesuffix("_text"))
    if not release or model.max_context != release.stated_context or model.hidden_size < release.min_hidden_size:
        return None
    settings = {(rope.theta, rope.scaling) for rope in _ropes(model)}
    return release if settings == {(release.theta, None)} else None


def _scaled(layer: DecoderLayerSpec, release: _Release) -> DecoderLayerSpec:
    if not (rope := layer.mixer.rope):
        return layer
    scaled = with_yarn_scaling(rope, HFConfig({}), _FACTOR, release.trained_context)
    return replace(layer, mixer=replace(layer.mixer, rope=scaled))
