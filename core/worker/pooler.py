"""From a batch's hidden states to a vector for each row: sentence-transformers' Pooling, Dense and Normalize."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from pickle import UnpicklingError

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn.functional import normalize

from tplocal.core.checkpoint.files import damaged
from tplocal.core.checkpoint.modules import local_weights
from tplocal.core.spec.embedder import DenseSpec, EmbedderSpec, PoolingMode


class Pooler:
    """It works in float32, whatever the transformer's dtype."""

    def __init__(self, spec: EmbedderSpec, folder: Path, device: torch.device) -> None:
        self._spec = spec
        self._head: list[Callable[[Tensor], Tensor]] = [
            _load_dense(module, folder).to(device) if isinstance(module, DenseSpec) else partial(normalize, dim=-1)
            for module in spec.head
        ]

    def __call__(self, hidden: Tensor, starts: Tensor, ends: Tensor) -> Tensor:
        """`hidden` is [rows, tokens, features], padded on the right. Each row's tokens from start to end are pooled."""
        hidden = hidden.float()
        vectors = torch.cat([_pool(mode, hidden, starts, ends) for mode in self._spec.pooling_modes], dim=-1)
        for module in self._head:
            vectors = module(vectors)
        return vectors[:, : self._spec.dimensions]


def _pool(mode: PoolingMode, hidden: Tensor, starts: Tensor, ends: Tensor) -> Tensor:
    rows = torch.arange(len(hidden), device=hidden.device)
    positions = torch.arange(hidden.shape[1], device=hidden.device)[None, :, None]
    left_out = (positions < starts[:, None, None]) | (positions >= ends[:, None, None])
    match mode:
        case "cls":
            return hidden[rows, starts]
        case "lasttoken":
            return hidden[rows, ends - 1]
        case "max":
            return hidden.masked_fill(left_out, -torch.inf).amax(dim=1)
        case "mean" | "mean_sqrt_len_tokens":
            counts = (ends - starts)[:, None].float()
            return hidden.masked_fill(left_out, 0).sum(dim=1) / (counts if mode == "mean" else counts.sqrt())
        case "weightedmean":
            weights = torch.where(left_out, 0, positions + 1)
            return (hidden.masked_fill(left_out, 0) * weights).sum(dim=1) / weights.sum(dim=1)


def _load_dense(spec: DenseSpec, folder: Path) -> nn.Module:
    path = local_weights(folder, spec.path)
    linear = nn.Linear(spec.in_features, spec.out_features, bias=spec.bias)
    try:
        stored = load_file(path) if path.suffix == ".safetensors" else torch.load(path, "cpu", weights_only=True)
        linear.load_state_dict({name.removeprefix("linear."): tensor for name, tensor in stored.items()})
    except (SafetensorError, UnpicklingError, RuntimeError):
        raise damaged(path, "does not hold the weights that its config.json describes") from None
    return nn.Sequential(linear, getattr(nn, spec.activation)())
