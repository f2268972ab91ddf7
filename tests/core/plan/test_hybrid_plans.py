"""Plans for the hybrids, for sliding windows and for multimodal checkpoints."""

import shutil

import pytest
from safetensors.torch import load_file, save_file

from support.machines import card, machine
from support.shapes import SHAPES, write_config
from support.shards import cpu_plan
from tplocal.core.checkpoint.resolve import resolve
from tplocal.core.errors import InputError
from tplocal.core.plan.planner import make_plan
from tplocal.core.settings import parse_settings


@pytest.fixture
def plan(tmp_path):
    def planned(name, on, changes=None, **options):
        return make_plan(
            resolve(str(write_config(tmp_path, SHAPES[name] | (changes or {})))), on, parse_settings(options)
        )

    return planned


def codes(plan):
    return [problem.code for problem in plan.problems]


def test_a_4_bit_27b_hybrid_has_its_whole_context_on_two_3090s_and_spreads_over_mixed_cards(plan):
    options = {"quantize": "int4", "kv_cache": "fp8", "context": 262_144}
    assert plan("Qwen3.5-27B", machine(card(0, "3090", used_mib=1400), "3090"), **options).parallel.context == 262_144
    spread = plan("Qwen3.5-27B", machine(card(0, "3060", used_mib=900), "4090", "3090"), tp=3, **options).parallel
    assert spread.context == 262_144


def test_recurrent_states_are_planned_and_limit_the_batch(plan):
    tight, roomy = (plan("Qwen3.5-27B", machine(kind), quantize="int4", context="32k") for kind in ("3090", "A100"))
    assert (tight.parallel.context, "batch-reduced" in codes(tight), roomy.parallel.scheduler_config.max_num_seqs) == (
        32_768,
        True,
        32,
    )
    scheduler_config, state = tight.parallel.scheduler_config, 48 * 4 * (48 * 128 * 128 + 4 * 10_240)
    pages, states = (scheduler_config.cache.group(kind).num_pages for kind in ("full", "state"))
    assert scheduler_config.max_num_seqs < states
    # Sixteen layers and the MTP layer have keys and values, and each page has one hidden state.
    assert tight.parallel.ranks[0].memory.cache == states * state + pages * (17 * 16 * 2 * 4 * 256 + 5120) * 2


def test_windows_buy_context(plan):
    on, options = machine("3090", "3090"), {"quantize": "int4", "context": 131_072}
    assert plan("gemma-3-27b", on, **options).parallel.context == 131_072
    assert plan("gemma-3-27b", on, {"sliding_window": None}, **options).parallel.context < 60_000


def test_gpt_oss_keeps_its_experts_packed(plan):
    layout = plan("gpt-oss-20b", machine("3090"), context=131_072).parallel
    assert layout.context == 131_072
    assert 13.7e9 < layout.ranks[0].memory.weights < 14.1e9  # 13.76 GB on disk, and rows padded to 128


def test_a_family_that_overflows_float16_is_not_given_it(plan):
    small = {"num_hidden_layers": 2}
    assert plan("gemma-3-27b", machine("T4"), small).dtype == "float32"
    assert "float16-overflow" in codes(plan("gemma-3-27b", machine("3090"), small, dtype="float16"))


@pytest.mark.parametrize(
    ("family", "published"),
    [
        ("qwen3_5_moe", "model.language_model.layers.0.mlp.experts.gate_up_proj"),
        ("qwen3_next", "model.layers.0.mlp.experts.6.gate_proj.weight"),
        ("gemma3", "language_model.model.layers.0.self_attn.q_norm.weight"),
        ("gemma4-experts", "model.language_model.layers.0.experts.down_proj"),
    ],
)
def test_towers_are_left_out_without_a_warning(tiny, tmp_path, family, published):
    folder = shutil.copytree(tiny(family), tmp_path / "model")
    tensors = load_file(folder / "model.safetensors")
    assert any("vis" in name for name in tensors) == (family != "qwen3_next")
    assert codes(cpu_plan(folder)) == ["text-only"] * (family != "qwen3_next")

    save_file(tensors | {published: tensors[published][1:].clone()}, folder / "model.safetensors")
    with pytest.raises(InputError, match="do not belong together"):
        resolve(str(folder))
