"""What turns a transformer into an embedding model: sentence-transformers' modules, and how it prepares a text."""

from typing import Literal

from msgspec import Struct

PoolingMode = Literal["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
# Classes of torch.nn. A checkpoint names one, and nothing is ever imported by that name.
DenseActivation = Literal["Identity", "Tanh", "ReLU", "GELU", "Sigmoid", "SiLU"]


class DenseSpec(Struct, frozen=True, kw_only=True, tag=True):
    path: str  # of its folder, within the checkpoint's
    in_features: int
    out_features: int
    bias: bool
    activation: DenseActivation

    @property
    def parameters(self) -> int:
        return self.out_features * (self.in_features + int(self.bias))


class NormalizeSpec(Struct, frozen=True, tag=True):
    pass


class EmbedderSpec(Struct, frozen=True, kw_only=True):
    model_class: str  # transformers' class, without a head
    pooling_modes: tuple[PoolingMode, ...]  # their results are concatenated
    pools_prompt: bool  # otherwise a prompt's tokens are attended to, but left out of the pooling
    head: tuple[DenseSpec | NormalizeSpec, ...]  # after the pooling, in order
    dimensions: int  # may be fewer than the head gives, of which the first are kept
    lowercase: bool
    prompts: tuple[tuple[str, str], ...]  # names, and the prefixes that they stand for
    default_prompt: str

    @property
    def dense_layers(self) -> list[DenseSpec]:
        return [module for module in self.head if isinstance(module, DenseSpec)]

    @property
    def normalizes(self) -> bool:
        return bool(self.head) and isinstance(self.head[-1], NormalizeSpec)
