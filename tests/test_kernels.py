"""Triton kernels against their plain twins: on the GPU if there is one, otherwise in Triton's interpreter."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from support.kernel_cases import attention_case
from tplocal.core.kernels import gpu, plain
from tplocal.core.kernels.interface import KvCache, RmsNorm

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
@pytest.mark.parametrize("adds", [True, False])
def test_add_norm(dtype, adds):
    residual, scale = normal(dtype, 3, 200), normal(dtype, 200)
    update = normal(dtype, 4, 200)[1:].contiguous() if adds else None
    expected_residual = residual.float().clone()
    expected = plain.add_norm(expected_residual, update, RmsNorm(scale.float(), 1e-5))
    assert_close(gpu.add_norm(residual, update, RmsNorm(scale, 1e-5)), expected)
    assert_close(residual, expected_residual)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("activation", ["silu", "gelu_tanh", "relu"])
def test_gate(dtype, activation):
    x = normal(dtype, 3, 2 * 1100) * 3
    assert_close(gpu.gate(x, activation), plain.gate(x.float(), activation))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_dim", "window", "normalised"),
    [(4, 2, 128, None, True), (3, 1, 20, 37, False), (2, 2, 64, 1, False)],
)
def test_attention(dtype, heads, kv_heads, head_dim, window, normalised):
    qkv, batch, cache, rope, norms = attention_case(heads, kv_heads, head_dim, dtype, DEVICE)
    norms = norms if normalised else None
    exact_cache = KvCache(cache.keys.float().clone(), cache.values.float().clone())
    exact_queries = plain.rotate_and_store(qkv.float().clone(), batch, exact_cache, rope, norms)

    queries = gpu.rotate_and_store(qkv, batch, cache, rope, norms)
    assert_close(queries, exact_queries)
    assert_close(cache.keys.nan_to_num(9), exact_cache.keys.nan_to_num(9))
    assert_close(cache.values.nan_to_num(9), exact_cache.values.nan_to_num(9))
    assert_close(gpu.attend(queries, batch, cache, window), plain.attend(exact_queries, batch, exact_cache, window))


def test_plain_attention_is_the_same_head_by_head(monkeypatch):
    qkv, batch, cache, rope, _ = attention_case(6, 3, 16, torch.float32, DEVICE)
    queries = plain.rotate_and_store(qkv, batch, cache, rope, None)
    together = plain.attend(queries, batch, cache, 50)
    monkeypatch.setattr(plain, "GATHERED_KEYS", 1)
    monkeypatch.setattr(plain, "MASK_ROWS", 33)
    assert_close(plain.attend(queries, batch, cache, 50), together)


@pytest.mark.parametrize(("capability", "shared_kib"), [(80, 163), (86, 99), (89, 99), (90, 227), (120, 99)])
def test_kernels_compile_within_each_cards_shared_memory(capability, shared_kib):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "support.compile_kernels", str(capability)]
    result = subprocess.run(command, cwd=Path(__file__).parent, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    needed = json.loads(result.stdout.splitlines()[-1])
    assert {"_attend_split", "_attend_chunk", "_rotate_and_store", "_row_product"} <= needed.keys()
    assert max(needed.values()) <= shared_kib * 1024, needed
