"""Quantised checkpoints and load-time quantisation, against transformers running the dequantised weights."""

import shutil
from functools import partial

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import tplocal
from support.checkpoints import edit_json
from support.quantised import FORMATS, save_base
from support.reference import (
    FLOAT32_TOLERANCE,
    assert_as_accurate,
    assert_matches_in_16_bits,
    assert_matches_in_float32,
    load_reference,
    random_prompt,
)
from support.shapes import write_config
from support.shards import cpu_plan, loaded, sharded_logprobs
from support.ties import error_with_ties_settled
from tplocal.core.checkpoint.files import read_json
from tplocal.core.errors import InputError
from tplocal.core.worker.kernels.codes import dequantize_kv, dequantize_rows, quantize_kv

TOKENS = random_prompt(320, 1)  # for which no two experts tie in float32, as rounding would then decide
_UNLIKE_FORMATS = ("awq", "gptq-desc-act", "fp8-experts", "mxfp4", "nvfp4")
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def logprobs(reference):
    with torch.no_grad():
        return reference(torch.tensor([TOKENS])).logits[0].float().log_softmax(1)


def distance(first, second):
    return float((first - second).square().mean().sqrt())


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("name", "tp"),
    [
        pytest.param(name, tp, marks=() if tp == 3 or (tp == 1 and name in _UNLIKE_FORMATS) else pytest.mark.thorough)
        for name in FORMATS
        for tp in (1, 2, 3)
    ],
)
def test_each_format_matches(quantised, name, tp, device, monkeypatch):
    monkeypatch.setattr("tplocal.core.worker.loader.load._block_weights", lambda *_: 50_000)  # several blocks a matrix
    folder, reference = quantised(name)
    expected = logprobs(load_reference(reference))
    plan = cpu_plan(folder, tp=tp)
    slow = "desc-act" in name and (tp > 1 or "experts" in name)
    assert [problem.code for problem in plan.problems if problem.severity != "info"] == ["scattered-groups"] * slow
    torch.testing.assert_close(sharded_logprobs(plan, TOKENS, device), expected, atol=FLOAT32_TOLERANCE, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", [name if name in _UNLIKE_FORMATS else pytest.param(name, marks=pytest.mark.thorough) for name in FORMATS]
)
def test_each_format_is_expanded_on_the_cpu_to_the_weights_that_it_packs(quantised, name):
    folder, reference = quantised(name)
    plan = cpu_plan(folder, tp=3, expand=True)
    assert "weights-expanded" in [problem.code for problem in plan.problems]
    for rank, planned in enumerate(plan.parallel.ranks):
        _, ours = loaded(plan, rank)
        _, expected = loaded(cpu_plan(reference, tp=3), rank)
        assert not ours.matrices
        assert planned.memory.weights == sum(tensor.nbytes for tensor in ours.tensors.values())
        torch.testing.assert_close(ours.tensors, expected.tensors, atol=0, rtol=1e-6)


@pytest.mark.gpu
@pytest.mark.parametrize("name", FORMATS)
def test_each_format_matches_in_bfloat16(quantised, name):
    folder, reference = quantised(name)
    exact_pass = partial(logprobs, load_reference(reference))
    their_error = logprobs(load_reference(reference, torch.bfloat16)) - exact_pass()
    for tp in (1, 2, 3):
        ours = sharded_logprobs(cpu_plan(folder, tp=tp, dtype="bfloat16"), TOKENS, "cuda")
        assert_as_accurate(error_with_ties_settled(ours, exact_pass, 0), their_error)


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.slow
def test_the_config_alone_plans_what_the_loader_allocates(quantised, name, tmp_path):
    folder, _ = quantised(name)
    planned = cpu_plan(write_config(tmp_path, read_json(folder / "config.json")), tp=3).parallel.ranks
    for rank, own in enumerate(planned):
        _, weights = loaded(cpu_plan(folder, tp=3), rank)
        assert own.memory.weights == sum(tensor.nbytes for tensor in weights.tensors.values())


@pytest.mark.thorough
def test_real_ranks_run_packed_experts(quantised, packed_on_cpu):
    folder, reference = quantised("gptq-experts")
    with tplocal.launch(folder, gpus="cpu", tp=3) as model:
        assert_matches_in_float32(model, reference, long_prompt=100)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "tp", "dtype"),
    [
        ("awq", 1, "float16"),
        ("awq", 3, "bfloat16"),
        ("gptq-desc-act", 2, "bfloat16"),
        ("fp8-experts", 1, "bfloat16"),
        ("gptq-experts", 2, "float16"),
        ("nvfp4", 2, "bfloat16"),
    ],
)
def test_real_ranks_run_under_cuda_graphs(quantised, name, tp, dtype):
    folder, reference = quantised(name)
    with tplocal.launch(folder, gpus="0", tp=tp, share_gpu=True, dtype=dtype, max_batch=4) as model:
        assert_matches_in_16_bits(model, reference, getattr(torch, dtype))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("code", "error"), [("fp8", 0.03), ("int4", 0.11)])
def test_quantising_while_loading_stays_close_and_ignores_the_cuts(tmp_path, code, error, device):
    folder = save_base(tmp_path / "base", "qwen3")
    _, weights = loaded(cpu_plan(folder, quantize=code), 0, device)
    reference = load_reference(folder)
    for place, layer in enumerate(reference.model.layers):
        attention, mlp = layer.self_attn, layer.mlp
        modules = {"qkv": [attention.q_proj, attention.k_proj, attention.v_proj], "out": [attention.o_proj]}
        for role, stacked in (modules | {"up": [mlp.gate_proj, mlp.up_proj], "down": [mlp.down_proj]}).items():
            matrix = weights.matrices[f"model.layers.{place}.{role}"]
            decoded = dequantize_rows(matrix, 0, matrix.rows).cpu().split([each.out_features for each in stacked])
            for module, ours in zip(stacked, decoded, strict=True):
                assert 0 < (ours - module.weight.data).norm() / module.weight.data.norm() < error
                module.weight.data = ours
    for tp in (1, 3):
        ours = sharded_logprobs(cpu_plan(folder, tp=tp, quantize=code), TOKENS, device)
        torch.testing.assert_close(ours, logprobs(reference), atol=FLOAT32_TOLERANCE, rtol=0)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("family", ["qwen3", pytest.param("qwen4", marks=pytest.mark.thorough)])
def test_an_fp8_cache_is_the_reference_with_its_keys_and_values_rounded(tiny, family, device, monkeypatch):
    reference = load_reference(tiny(family))
    module = getattr(getattr(transformers.models, family), f"modeling_{family}")
    exact, attend = logprobs(reference), module.eager_attention_forward

    def rounding(layer, query, key, value, *rest, **options):
        key, value = (dequantize_kv(*quantize_kv(each), each.dtype) for each in (key, value))
        return attend(layer, query, key, value, *rest, **options)

    monkeypatch.setattr(module, "eager_attention_forward", rounding)
    rounded = logprobs(reference)
    ours = sharded_logprobs(cpu_plan(tiny(family), tp=2, kv_cache="fp8"), TOKENS, device)
    # A value on the edge between two codes may fall either way, so they agree far better, but not exactly.
    assert distance(ours, rounded) < distance(rounded, exact) / 10 < 0.01


def test_an_old_gptq_folder_keeps_its_settings_in_a_file_of_their_own(quantised, tmp_path):
    folder = shutil.copytree(quantised("gptq-desc-act")[0], tmp_path / "old")
    (folder / "quantize_config.json").write_text('{"bits": 4, "group_size": 64, "desc_act": true}')
    edit_json(folder / "config.json", quantization_config=None)
    assert cpu_plan(folder).quantization == "GPTQ int4"
    _, weights = loaded(cpu_plan(folder), 0)
    # Whole matrices are sorted, and so run quickly.
    assert all(matrix.act_order is not None and matrix.g_idx is None for matrix in weights.matrices.values())

    tensors = load_file(folder / "model.safetensors")
    tensors["model.layers.0.mlp.down_proj.g_idx"][5] = 99
    save_file(tensors, folder / "model.safetensors")
    with pytest.raises(InputError, match="impossible groups"):
        loaded(cpu_plan(folder), 0)
