"""Llama, and the layout that its relatives share."""

from collections.abc import Sequence

from msgspec.structs import replace

from tplocal.core.families.config import Config
from tplocal.core.families.description import (
    Activation,
    Attention,
    Cut,
    Layer,
    Linear,
    Mlp,
    ModelDescription,
    Norm,
    Projection,
)
from tplocal.core.families.rope import read_rope

_ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_new": "gelu_tanh",
    "relu": "relu",
}


def describe_llama(config: Config) -> ModelDescription:
    bias = config.flag("attention_bias")
    return llama_like(
        config,
        context=config.count("max_position_embeddings", config.get("max_sequence_length", 2048)),
        qkv_bias=bias,
        out_bias=bias,
        mlp_bias=config.flag("mlp_bias"),
    )


def llama_like(
    config: Config,
    *,
    context: int,
    qkv_bias: bool = False,
    out_bias: bool = False,
    mlp_bias: bool = False,
    head_norms: bool = False,
    default_head_dim: int | None = None,
    windows: Sequence[int | None] = (),
) -> ModelDescription:
    hidden, vocabulary = config.count("hidden_size"), config.count("vocab_size")
    heads = config.count("num_attention_heads", most=4096)
    kv_heads = config.count("num_key_value_heads", heads)
    if heads % kv_heads:
        raise config.invalid("num_key_value_heads", f"a divisor of the {heads} attention heads")
    head_dim = config.count("head_dim", default_head_dim or hidden // heads)
    eps = config.number("rms_norm_eps", 1e-6)

    query, key_value = Cut(0, "query_heads", head_dim), Cut(0, "kv_heads", head_dim)
    qkv = (
        Projection("self_attn.q_proj", heads * head_dim, hidden, query),
        Projection("self_attn.k_proj", kv_heads * head_dim, hidden, key_value),
        Projection("self_attn.v_proj", kv_heads * head_dim, hidden, key_value),
    )
    out = Projection("self_attn.o_proj", hidden, heads * head_dim, Cut(1, "query_heads", head_dim))
    attention = Attention(
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        qkv=Linear(qkv, qkv_bias),
        out=Linear((out,), out_bias),
        rope=read_rope(config, head_dim, context),
        query_norm=Norm("self_attn.q_norm", head_dim, eps) if head_norms else None,
        key_norm=Norm("self_attn.k_norm", head_dim, eps) if head_norms else None,
    )
    mlp = _gated_mlp(config, hidden, mlp_bias)
    layers = tuple(
        Layer(
            Norm("input_layernorm", hidden, eps),
            replace(attention, window=window),
            Norm("post_attention_layernorm", hidden, eps),
            mlp,
        )
        for window in windows or [None] * config.layer_count()
    )

    def token_table(name: str) -> Linear:
        return Linear((Projection(name, vocabulary, hidden, Cut(0, "vocabulary")),))

    native_context, max_context = attention.rope.contexts(context)
    return ModelDescription(
        family=config.get("model_type"),
        hidden=hidden,
        vocabulary=vocabulary,
        embedding=token_table("model.embed_tokens"),
        layer_prefix="model.layers.{}.",
        layers=layers,
        final_norm=Norm("model.norm", hidden, eps),
        head=None if config.flag("tie_word_embeddings") else token_table("lm_head"),
        native_context=native_context,
        max_context=max_context,
        dtype=config.dtype(),
    )


def read_windows(config: Config, *, enabled: bool = True, first_sliding: int = 0) -> list[int | None]:
    """Each layer's attention window. An absent `sliding_window` means 4,096; a null one means none."""
    count = config.layer_count()
    if not enabled or config.values.get("sliding_window", 4096) is None:
        return [None] * count
    implied = ["sliding_attention" if index >= first_sliding else "full_attention" for index in range(count)]
    kinds = config.get("layer_types", implied)
    known = ("full_attention", "sliding_attention")
    if not isinstance(kinds, list) or len(kinds) != count or any(kind not in known for kind in kinds):
        raise config.invalid("layer_types", f"a list of {count} entries, each {' or '.join(known)}")
    window = config.count("sliding_window", 4096)
    return [window if kind == "sliding_attention" else None for kind in kinds]


def _gated_mlp(config: Config, hidden: int, bias: bool) -> Mlp:
    channels = config.count("intermediate_size")
    activation = _ACTIVATIONS.get(str(config.get("hidden_act", "silu")))
    if activation is None:
        raise config.invalid("hidden_act", f"one of {', '.join(_ACTIVATIONS)}")
    up = tuple(Projection(f"mlp.{name}_proj", channels, hidden, Cut(0, "channels")) for name in ("gate", "up"))
    down = Projection("mlp.down_proj", hidden, channels, Cut(1, "channels"))
    return Mlp(channels=channels, up=Linear(up, bias), down=Linear((down,), bias), activation=activation)
