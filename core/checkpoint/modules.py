"""The files of a sentence-transformers checkpoint: modules.json, and a folder for each module after the first."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec

from tplocal.core.checkpoint.files import MAX_CONFIG_BYTES, damaged, read_json, read_optional_json, read_text
from tplocal.core.models.sentence_transformers import Module, Modules

MODULES = "modules.json"
_SETTINGS = "config_sentence_transformers.json"
# Early releases of the library named the first module's config after its architecture.
_ARCHITECTURES = ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
_TRANSFORMER_CONFIGS = tuple(f"sentence_{name}_config.json" for name in _ARCHITECTURES)
MODULES_FILES = (MODULES, _SETTINGS, *_TRANSFORMER_CONFIGS)
_WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")
_MAX_MODULES = 16


def listed_modules(folder: Path) -> list[Module]:
    """Without their configs. Empty unless the checkpoint is an embedding model."""
    path = folder / MODULES
    # A reranker may be a causal language model too, and then runs as one.
    if not path.exists() or read_optional_json(folder / _SETTINGS).get("model_type") == "CrossEncoder":
        return []
    try:
        modules = msgspec.json.decode(read_text(path, MAX_CONFIG_BYTES), type=list[Module])
    except (msgspec.DecodeError, RecursionError) as error:
        raise damaged(path, f"is not usable ({error})") from None
    if not 0 < len(modules) <= _MAX_MODULES:
        raise damaged(path, f"must list from 1 to {_MAX_MODULES} modules")
    for module in modules:
        if not module.path.isprintable() or Path(module.path).is_absolute() or ".." in Path(module.path).parts:
            raise damaged(path, f"names a folder outside the model's, {module.path[:80]!r}")
    return modules


def config_name(module: Module) -> str:
    return str(Path(module.path, "config.json"))


def weights_name(module_path: str, exists: Callable[[str], bool]) -> str:
    """The file that holds a Dense module's weights, or else the one that should."""
    names = [str(Path(module_path, name)) for name in _WEIGHT_FILES]
    return next(filter(exists, names), names[0])


def local_weights(folder: Path, module_path: str) -> Path:
    return folder / weights_name(module_path, lambda name: (folder / name).exists())


def read_modules(folder: Path) -> dict[str, Any] | None:
    """`Modules` as plain values, or None unless the checkpoint is an embedding model."""
    modules = listed_modules(folder)
    if not modules:
        return None
    for module in modules:
        if module.kind == "Transformer":
            paths = (folder / module.path / name for name in _TRANSFORMER_CONFIGS)
            module.config = next((read_json(path) for path in paths if path.exists()), {})
        else:
            read = read_json if module.kind in ("Pooling", "Dense") else read_optional_json
            module.config = read(folder / config_name(module))
    max_length = read_optional_json(folder / "tokenizer_config.json").get("model_max_length")
    values: dict[str, Any] = msgspec.to_builtins(Modules(modules, read_optional_json(folder / _SETTINGS), max_length))
    return values


def has_module_files(folder: Path) -> bool:
    """True also for a checkpoint that lists no modules."""
    modules = listed_modules(folder)
    configs = [folder / config_name(module) for module in modules if module.kind in ("Pooling", "Dense")]
    weights = [local_weights(folder, module.path) for module in modules if module.kind == "Dense"]
    return all(path.exists() for path in (*configs, *weights))
