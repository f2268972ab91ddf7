"""A model's files, as far as they are known before a launch."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tplocal.core.checkpoint.files import MAX_TABLE_BYTES, damaged, read_json
from tplocal.core.checkpoint.headers import FLOAT_BYTES, StoredTensor
from tplocal.core.errors import InputError
from tplocal.core.families.description import ModelDescription
from tplocal.core.families.weights import expected_shapes

CONFIG = "config.json"
WEIGHTS = "model.safetensors"
WEIGHT_INDEX = "model.safetensors.index.json"
TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")
TEXT_FILES = (
    *TOKENIZER_FILES,
    "merges.txt",
    "added_tokens.json",
    "special_tokens_map.json",
    "tokenizer_config.json",
    "generation_config.json",
    "chat_template.jinja",
    "chat_template.json",
)


@dataclass(frozen=True)
class RemoteFile:
    url: str
    size: int
    path: Path  # its name in the cache's snapshot folder
    blob: Path  # where its bytes go; named after their hash

    @property
    def partial(self) -> Path:
        return self.blob.with_name(f"{self.blob.name}.tplocal.incomplete")

    @property
    def missing_bytes(self) -> int:
        if self.blob.exists():
            return 0
        return max(0, self.size - self.partial.stat().st_size) if self.partial.exists() else self.size


@dataclass(frozen=True)
class Checkpoint:
    name: str
    folder: Path
    config: dict[str, Any]
    model: ModelDescription
    tensors: dict[str, StoredTensor] | None  # None for a folder with a config and no weights
    downloads: list[RemoteFile] = field(default_factory=list)

    @property
    def download_bytes(self) -> int:
        return sum(file.missing_bytes for file in self.downloads)


def indexed_files(index_path: Path) -> list[str]:
    weight_map = read_json(index_path, MAX_TABLE_BYTES).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise damaged(index_path, "has no weight_map")
    for name in weight_map.values():
        if not isinstance(name, str) or not name.isprintable() or Path(name).is_absolute() or ".." in Path(name).parts:
            raise damaged(index_path, f"names a file outside the model's folder, {name!r}")
    return sorted(set(weight_map.values()))


def match_tensors(name: str, model: ModelDescription, stored: dict[str, StoredTensor]) -> dict[str, StoredTensor]:
    """The stored tensor behind each one that the model needs, checked against the config."""
    remedy = "config.json and the weights do not belong together. Download the model again."
    needed = expected_shapes(model)
    # A checkpoint saved from the bare decoder lacks the outer prefix.
    found = {key: stored.get(key) or stored.get(key.removeprefix("model.")) for key in needed}
    if missing := [key for key, tensor in found.items() if tensor is None]:
        more = f" and {len(missing) - 1:,} more" if len(missing) > 1 else ""
        raise InputError(f"{name} has no weights for {missing[0]}{more}.", remedy, code="bad-checkpoint")
    beyond = model.layer_prefix.format(len(model.layers))
    if any(key.startswith(beyond) for key in stored):
        message = f"{name} has weights for more than the {len(model.layers)} layers that its config states."
        raise InputError(message, remedy, code="bad-checkpoint")

    tensors = {key: tensor for key, tensor in found.items() if tensor}
    for key, tensor in tensors.items():
        if tensor.shape != needed[key]:
            message = f"In {name}, {key} has the shape {list(tensor.shape)}; the config implies {list(needed[key])}."
            raise InputError(message, remedy, code="bad-checkpoint")
        if tensor.dtype not in FLOAT_BYTES:
            message = f"In {name}, {key} is stored as {tensor.dtype}, which is not supported."
            raise InputError(message, "Choose the 16-bit release of the same model.", code="unsupported-model")
    return tensors


def unsupported_weights(name: str, filenames: list[str]) -> InputError | None:
    """The refusal for a model whose weights come in a format other than safetensors."""
    for suffix, kind in ((".gguf", "GGUF"), (".bin", "PyTorch .bin"), (".pth", "PyTorch .pth"), (".onnx", "ONNX")):
        if any(filename.endswith(suffix) and filename != "training_args.bin" for filename in filenames):
            return InputError(
                f"{name} has its weights as {kind} files, which are not supported.",
                "Choose a release of the model with config.json and safetensors weights.",
                code="unsupported-model",
            )
    return None
