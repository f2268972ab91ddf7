"""Triton kernels against their plain twins: on the GPU if there is one, otherwise in Triton's interpreter."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from support.kernel_cases import attention_case
from tplocal.core.kernels import gpu, plain
from tplocal.core.kernels.interface import Experts, KvCache, NormWeights
from tplocal.core.layers.positions import alibi_slopes

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
# The interpreter's bfloat16 is wrong.
DTYPES = [torch.float32, pytest.param(torch.bfloat16, marks=pytest.mark.gpu)]
TOLERANCES = {torch.float32: 2e-5, torch.bfloat16: 2**-6}


def assert_close(actual, expected):
    tolerance = TOLERANCES[actual.dtype]
    torch.testing.assert_close(actual.float(), expected, atol=tolerance, rtol=tolerance, equal_nan=False)


def normal(dtype, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(DEVICE, dtype)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("outputs", "inputs", "biased"), [(37, 72, True), (5, 4100, False)])
def test_product_of_one_row(dtype, outputs, inputs, biased):
    x, weight, bias = normal(dtype, 1, inputs), normal(dtype, outputs, inputs) / inputs**0.5, normal(dtype, outputs)
    expected = plain.linear(x.float(), weight.float(), bias.float() if biased else None)
    assert_close(gpu.linear(x, weight, bias if biased else None), expected)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("adds", "centred"), [(True, False), (False, False), (True, True)])
def test_add_norm(dtype, adds, centred):
    bias = normal(dtype, 201)[:200] if centred else None
    residual, scale = normal(dtype, 3, 200), normal(dtype, 200)
    update = normal(dtype, 4, 200)[1:].contiguous() if adds else None
    expected_residual = residual.float().clone()
    expected = plain.add_norm(
        expected_residual, update, NormWeights(scale.float(), 1e-5, bias.float() if centred else None)
    )
    assert_close(gpu.add_norm(residual, update, NormWeights(scale, 1e-5, bias)), expected)
    assert_close(residual, expected_residual)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("activation", ["silu", "gelu_tanh", "relu"])
@pytest.mark.parametrize("gated", [True, False])
def test_activation(dtype, activation, gated):
    x = normal(dtype, 3, 2 * 1100) * 3
    assert_close(gpu.activate(x, activation, gated), plain.activate(x.float(), activation, gated))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("rows", "renormalise"), [(1, True), (3, False), (90, True)])
def test_mixture_reads_only_the_chosen_experts(dtype, rows, renormalise):
    x, logits = normal(dtype, rows, 72), normal(torch.float32, rows, 7)
    up, down = normal(dtype, 7, 2 * 43, 72) / 9, normal(dtype, 7, 72, 43) / 7
    logits[:, 2], up[2], down[2] = -9, torch.nan, torch.nan
    (chosen, weights), expected = gpu.route(logits, 3, renormalise), plain.route(logits, 3, renormalise)
    assert chosen.tolist() == expected[0].tolist()
    assert_close(weights, expected[1])
    mixed = gpu.mix_experts(x, Experts(up, down, "silu"), chosen, weights)
    assert_close(mixed, plain.mix_experts(x.float(), Experts(up.float(), down.float(), "silu"), *expected))


def test_routing_stays_in_range_when_the_logits_are_not_numbers():
    chosen, weights = gpu.route(torch.full((1, 7), torch.nan, device=DEVICE), 3, True)
    assert chosen.tolist() == [[0, 1, 2]]
    assert weights.isnan().all()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_dim", "window", "kind"),
    [(4, 2, 128, None, "normalised"), (3, 1, 20, 37, "partial"), (2, 2, 64, 1, "plain"), (3, 3, 16, None, "alibi")],
)
def test_attention(dtype, heads, kv_heads, head_dim, window, kind):
    qkv, batch, cache, rope, norms = attention_case(heads, kv_heads, head_dim, dtype, DEVICE)
    norms, slopes = norms if kind == "normalised" else None, alibi_slopes(heads).to(DEVICE) if kind == "alibi" else None
    rope = {"alibi": None, "partial": rope[:, 4:-4].contiguous()}.get(kind, rope)
    exact_cache = KvCache(cache.keys.float().clone(), cache.values.float().clone())
    exact_queries = plain.rotate_and_store(qkv.float().clone(), batch, exact_cache, rope, norms)

    queries = gpu.rotate_and_store(qkv, batch, cache, rope, norms)
    assert_close(queries, exact_queries)
    assert_close(cache.keys.nan_to_num(9), exact_cache.keys.nan_to_num(9))
    assert_close(cache.values.nan_to_num(9), exact_cache.values.nan_to_num(9))
    assert_close(
        gpu.attend(queries, batch, cache, window, slopes),
        plain.attend(exact_queries, batch, exact_cache, window, slopes),
    )


def test_plain_attention_is_the_same_head_by_head(monkeypatch):
    qkv, batch, cache, rope, _ = attention_case(6, 3, 16, torch.float32, DEVICE)
    queries = plain.rotate_and_store(qkv, batch, cache, rope, None)
    together = plain.attend(queries, batch, cache, 50, alibi_slopes(6).to(DEVICE))
    monkeypatch.setattr(plain, "GATHERED_KEYS", 1)
    monkeypatch.setattr(plain, "MASK_ROWS", 33)
    assert_close(plain.attend(queries, batch, cache, 50, alibi_slopes(6).to(DEVICE)), together)


SHARED_KIB = {80: 163, 86: 99, 89: 99, 90: 227, 120: 99}


@pytest.fixture(scope="module")
def compilations():
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}

    def compile_for(capability):
        command = [sys.executable, "-m", "support.compile_kernels", str(capability)]
        return subprocess.run(command, cwd=Path(__file__).parent, env=environment, capture_output=True, text=True)

    with ThreadPoolExecutor(len(SHARED_KIB)) as pool:
        return dict(zip(SHARED_KIB, pool.map(compile_for, SHARED_KIB), strict=True))


@pytest.mark.parametrize(("capability", "shared_kib"), SHARED_KIB.items())
def test_kernels_compile_within_each_cards_shared_memory(compilations, capability, shared_kib):
    result = compilations[capability]
    assert result.returncode == 0, result.stderr
    needed = json.loads(result.stdout.splitlines()[-1])
    assert {"_attend_split", "_attend_chunk", "_rotate_and_store", "_row_product", "_grouped_product"} <= needed.keys()
    assert max(needed.values()) <= shared_kib * 1024, needed
