"""A mixture of experts with a softmax router."""

from tplocal.core.families.config import Config
from tplocal.core.families.description import Linear, Mixture, Mlp, Projection


def mixture(
    config: Config, router: str, expert: Mlp, *, renormalise: bool, chosen_key: str = "num_experts_per_tok"
) -> Mixture:
    experts = config.count("num_experts", config.get("num_local_experts"), most=1024)
    return Mixture(
        experts=experts,
        chosen=config.count(chosen_key, most=min(experts, 64)),
        renormalise=renormalise,
        router=Linear((Projection(router, experts, config.count("hidden_size")),)),
        expert=expert,
    )
