"""Describe an embedding model from the configs of its sentence-transformers modules. transformers runs it."""

from typing import Annotated, Any, TypeVar, get_args

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace

from tplocal.core.errors import InputError, pip_command
from tplocal.core.models.transformers_backend import TransformersSpec, auto_classes, estimate_spec
from tplocal.core.quant.registry import is_quantized
from tplocal.core.spec.embedder import DenseActivation, DenseSpec, EmbedderSpec, NormalizeSpec, PoolingMode
from tplocal.core.spec.hf_config import HFConfig

T = TypeVar("T")
_Size = Annotated[int, Meta(gt=0, le=2**16)]

# Under this key, `read_config` adds the modules' configs to the transformer's.
MODULES_KEY = "sentence_transformers_modules"

# Memory grows with the square of a text's length, so a longer context must be asked for.
_USUAL_CONTEXT = 8192
_ENCODER_CLASSES = {"t5": "T5EncoderModel", "mt5": "MT5EncoderModel", "umt5": "UMT5EncoderModel"}
# In architectures with one of these in their name, positions start after the padding token's id.
_OFFSET_POSITIONS = ("roberta", "camembert", "mpnet", "longformer", "data2vec-text", "xmod")
# The older form of `pooling_mode`, in the order in which the results are concatenated.
_POOLING_FLAGS: dict[str, PoolingMode] = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
_POOLED_ONLY = {"module_input_name": "sentence_embedding", "module_output_name": "sentence_embedding"}
_PASSED_ON = ("model_args", "model_kwargs", "config_args", "config_kwargs", "tokenizer_args", "processor_kwargs")
# By module, the options that would change the vectors, each with the one value that is run.
_FIXED_OPTIONS: dict[str, dict[str, object]] = {
    "Transformer": {
        "transformer_task": "feature-extraction",
        "module_output_name": "token_embeddings",
        "modality_config": {"text": {"method": "forward", "method_output_name": "last_hidden_state"}},
        **{name: {} for name in (*_PASSED_ON, "processing_kwargs")},
    },
    "Pooling": {},
    "Dense": _POOLED_ONLY | {"use_residual": False},
    "Normalize": dict(_POOLED_ONLY),
}


class Module(Struct):
    """An entry of modules.json, with the config from its folder."""

    type: str
    path: str = ""
    config: dict[str, Any] = {}

    @property
    def kind(self) -> str:
        """The library has moved its classes between packages. A repository's own class keeps its whole name."""
        return self.type.rpartition(".")[2] if self.type.startswith("sentence_transformers.") else self.type


class Modules(Struct):
    modules: list[Module]
    settings: dict[str, Any]  # config_sentence_transformers.json
    tokenizer_max_length: Any = None


class _Settings(Struct):
    prompts: dict[str, str | None] | None = None
    default_prompt_name: str | None = None
    truncate_dim: _Size | None = None


class _Transformer(Struct):
    max_seq_length: Annotated[int, Meta(gt=0)] | None = None
    do_lower_case: bool = False


class _Pooling(Struct):
    pooling_mode: PoolingMode | Annotated[list[PoolingMode], Meta(min_length=1, max_length=6)] | None = None
    include_prompt: bool = True


class _Dense(Struct):
    in_features: _Size
    out_features: _Size
    bias: bool = True
    activation_function: str = "torch.nn.Tanh"


def describe_embedding_model(config: HFConfig) -> TransformersSpec:
    stored = _checked(config.get(MODULES_KEY), Modules, "modules.json")
    _check_modules(stored.modules)
    first, second, *later = stored.modules
    transformer = _checked(first.config, _Transformer, "sentence_bert_config.json")
    pooling = _checked(second.config, _Pooling, "Pooling module's config")
    settings = _checked(stored.settings, _Settings, "config_sentence_transformers.json")
    model_class = _model_class(config)
    model = estimate_spec(config, "embedding models")

    stated = [pooling.pooling_mode] if isinstance(pooling.pooling_mode, str) else pooling.pooling_mode
    modes = stated or [mode for flag, mode in _POOLING_FLAGS.items() if second.config.get(flag)] or ["mean"]
    head, width = _head(later, len(modes) * model.hidden_size)
    prompts = {name: text or "" for name, text in (settings.prompts or {}).items()}
    if settings.default_prompt_name and settings.default_prompt_name not in prompts:
        raise _invalid("config_sentence_transformers.json", "its default_prompt_name is not among its prompts")
    embedder = EmbedderSpec(
        model_class=model_class,
        pooling_modes=tuple(modes),
        pools_prompt=pooling.include_prompt,
        head=head,
        dimensions=min(width, settings.truncate_dim or width),
        lowercase=transformer.do_lower_case,
        prompts=tuple(prompts.items()),
        default_prompt=prompts.get(settings.default_prompt_name or "", ""),
    )

    positions = model.max_context
    if any(name in model.family for name in _OFFSET_POSITIONS):
        positions = max(1, positions - config.count("pad_token_id", 1, least=0) - 1)
    lengths = (transformer.max_seq_length, stored.tokenizer_max_length, positions)
    trained = next(length for length in lengths if type(length) is int and length > 0)
    context = min(trained, positions, _USUAL_CONTEXT)
    return replace(model, embedder=embedder, cache_elements=0, native_context=context, max_context=positions)


def _checked(values: object, kind: type[T], where: str) -> T:
    try:
        return msgspec.convert(values, kind)
    except msgspec.ValidationError as error:
        raise _invalid(where, str(error)[:200]) from None


def _invalid(where: str, complaint: str) -> InputError:
    message = f"The model's {where} is not usable: {complaint}."
    return InputError(message, "Restore the file from the model's publisher.", code="bad-config")


def _unsupported(what: str) -> InputError:
    remedy = "Choose one that consists of a Transformer, a Pooling, and any Dense and Normalize modules."
    return InputError(f"This embedding model has {what}, which tplocal does not run.", remedy, code="unsupported-model")


def _check_modules(modules: list[Module]) -> None:
    for module in modules:
        if module.kind not in _FIXED_OPTIONS or module.kind == module.type:
            raise _unsupported(f"the module {module.kind[:80]!r}")
        for name, value in _FIXED_OPTIONS[module.kind].items():
            if module.config.get(name) not in (None, value):
                raise _unsupported(f"a {module.kind} module with its own {name}")
    kinds = [module.kind for module in modules]
    if kinds[:2] != ["Transformer", "Pooling"] or not set(kinds[2:]) <= {"Dense", "Normalize"}:
        raise _unsupported(f"the sequence of modules [{', '.join(kinds)}]")
    if modules[0].path not in ("", "."):
        raise _unsupported("its Transformer module in a folder of its own")


def _model_class(config: HFConfig) -> str:
    model_type = config.get("model_type")
    name = _ENCODER_CLASSES.get(model_type) or auto_classes("MODEL_MAPPING_NAMES").get(model_type)
    upgrade = f"{pip_command('install')} --upgrade transformers"
    # Some repositories put another network under a known `model_type`.
    own = config.section("auto_map").get("AutoModel")
    if own and str(own).rpartition(".")[2] != name:
        raise InputError(
            f"This {model_type!r} model needs code from its repository, which tplocal never runs.",
            f"Look for a release that transformers supports itself, or upgrade transformers: {upgrade}",
            code="remote-code",
        )
    if name is None:
        message = f"The installed transformers has no architecture named {model_type!r}."
        raise InputError(message, f"If the model is new, upgrade transformers: {upgrade}", code="unsupported-model")
    if config.get("is_encoder_decoder") and model_type not in _ENCODER_CLASSES:
        message = f"tplocal cannot run the encoder of the architecture {model_type!r} alone."
        raise InputError(message, "Choose another embedding model.", code="unsupported-model")
    if is_quantized(config):
        message = "tplocal cannot run an embedding model with quantised weights."
        raise InputError(message, "Choose its 16-bit or 32-bit release.", code="unsupported-model")
    return name


def _head(modules: list[Module], width: int) -> tuple[tuple[DenseSpec | NormalizeSpec, ...], int]:
    """`width` is that of the pooled vector. Also returns the width after the last module."""
    head: list[DenseSpec | NormalizeSpec] = []
    for module in modules:
        if module.kind == "Normalize":
            head.append(NormalizeSpec())
            continue
        dense = _checked(module.config, _Dense, "Dense module's config")
        if dense.in_features != width:
            raise _invalid("Dense module's config", f"it takes {dense.in_features} features, and is given {width}")
        package, _, name = dense.activation_function.rpartition(".")
        activation = next((each for each in get_args(DenseActivation) if each == name), None)
        if activation is None or not f"{package}.".startswith("torch.nn."):
            raise _unsupported(f"the activation {dense.activation_function[:80]!r}")
        width = dense.out_features
        head.append(
            DenseSpec(
                path=module.path,
                in_features=dense.in_features,
                out_features=width,
                bias=dense.bias,
                activation=activation,
            )
        )
    return tuple(head), width
