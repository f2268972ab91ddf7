"""The channel mixers, over this rank's channels. Each gives this rank's partial sum."""

from collections.abc import Callable

from torch import Tensor

from tplocal.core.families.description import ChannelMixer, Mixture, Mlp
from tplocal.core.kernels.interface import Experts, PackedExperts
from tplocal.core.layers.linear import Product, build_linear
from tplocal.core.layers.parts import Parts


class MlpMixer:
    def __init__(self, parts: Parts, mlp: Mlp) -> None:
        self._kernels = parts.kernels
        self._activation, self._gated = mlp.activation, mlp.gated
        self._up = build_linear(parts, "up", mlp.up)
        self._down = build_linear(parts, "down", mlp.down)

    def __call__(self, x: Tensor) -> Tensor:
        return self._down(self._kernels.activate(self._up(x), self._activation, self._gated))


class MixtureMixer:
    """Every rank computes the same routing from the same residual stream, so none has to be sent."""

    def __init__(self, parts: Parts, mixture: Mixture) -> None:
        self._kernels = parts.kernels
        self._mixture = mixture
        self._router = build_linear(parts, "router", mixture.router)
        count, activation = mixture.experts, mixture.expert.activation
        self._mix: Callable[[Tensor, Tensor, Tensor], Tensor]
        if mixture.expert.packed:
            packed = PackedExperts(count, parts.matrix("experts_up"), parts.matrix("experts_down"), activation)
            self._mix = lambda x, chosen, weights: parts.kernels.mix_packed_experts(x, packed, chosen, weights)
        else:
            up, down = (parts.weight(f"experts_{name}.weight").unflatten(0, (count, -1)) for name in ("up", "down"))
            dense = Experts(up, down, activation)
            self._mix = lambda x, chosen, weights: parts.kernels.mix_experts(x, dense, chosen, weights)
        self._shared = None
        if mixture.shared and mixture.shared_gate:
            self._shared = MlpMixer(parts, mixture.shared), build_linear(parts, "shared_gate", mixture.shared_gate)

    def __call__(self, x: Tensor) -> Tensor:
        chosen, weights = self._kernels.route(self._router(x), self._mixture.chosen, self._mixture.renormalise)
        mixed = self._mix(x, chosen, weights)
        if self._shared:
            expert, gate = self._shared
            mixed.addcmul_(expert(x), gate(x).sigmoid_())
        return mixed


def build_channel_mixer(parts: Parts, mixer: ChannelMixer) -> Product:
    return MlpMixer(parts, mixer) if isinstance(mixer, Mlp) else MixtureMixer(parts, mixer)
