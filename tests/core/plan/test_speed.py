"""Predictions against the rates in docs/performance.md. tests/benchmarks/predicted_speed.py measures them anew."""

import pytest

from support.shapes import SHAPES
from support.speeds import described, pipeline_speed
from tplocal.core.checkpoint.checkpoint import Checkpoint
from tplocal.core.checkpoint.shapes import shape_config
from tplocal.core.hardware.machine import Gpu, Machine
from tplocal.core.models.registry import describe
from tplocal.core.plan.planner import make_plan
from tplocal.core.settings import Settings
from tplocal.core.units import GIB
from tplocal.profiles.common_cards import machine_of_cards

H100, H200 = 3352, 4814  # rated GB/s
LLAMA = SHAPES["Llama-3.1-8B"]
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": False}
MEASURED = {
    "dense": (LLAMA, None, H100, 195.6),
    "dense, int4": (LLAMA, "int4", H100, 504.3),
    "dense, groups of 32": (LLAMA | {"quantization_config": GPTQ | {"group_size": 32}}, None, H100, 432.9),
    "dense, int8": (LLAMA | {"quantization_config": GPTQ | {"bits": 8}}, None, H100, 330.9),
    "dense, fp8": (LLAMA, "fp8", H100, 320.6),
    "thin layers": (shape_config("Llama-3.1-70B-eighth"), None, H100, 148.7),
    "hybrid, int4": (SHAPES["Qwen3.5-27B"], "int4", H100, 160.7),
    "hybrid experts, int4": (shape_config("Qwen3.5-35B-A3B"), "int4", H100, 660.7),
    "experts": (SHAPES["Qwen3-30B-A3B"], None, H100, 317),
    "experts, MXFP4": (SHAPES["gpt-oss-20b"], None, H100, 565.3),
    "dense on an H200": (LLAMA, None, H200, 254.6),
    "hybrid on an H200": (SHAPES["Qwen3.5-27B"], None, H200, 75.7),
    "windows on an H200": (SHAPES["gemma-3-27b"], None, H200, 72.9),
    "LayerNorm on an H200": (SHAPES["opt-13b"], None, H200, 149),
    "ALiBi on an H200": (SHAPES["Baichuan2-13B"], None, H200, 148),
}


@pytest.mark.parametrize("case", MEASURED)
def test_the_prediction_is_within_a_tenth_of_what_was_measured(case, tmp_path):
    config, quantize, bandwidth, measured = MEASURED[case]
    memory = {"total_bytes": 80 * GIB, "free_bytes": 79 * GIB}
    card = Gpu(index=0, uuid="GPU-0", name="Hopper", capability=(9, 0), bandwidth_gb_s=bandwidth, **memory)
    machine = Machine(gpus=(card,), ram_bytes=128 * GIB, shm_bytes=GIB, cpus=16)
    checkpoint = Checkpoint(case, tmp_path, config, describe(config), None)
    plan = make_plan(checkpoint, machine, Settings(quantize=quantize, context=2048))
    assert plan.parallel.tokens_per_second == pytest.approx(measured, rel=0.1)


DENSE, HYBRID, EXPERTS = LLAMA, SHAPES["Qwen3.5-27B"], shape_config("Qwen3.5-35B-A3B")


def on_an_h100(config, quantize):
    machine = machine_of_cards("h100")
    return pipeline_speed(described(config, quantize), machine, [machine.gpus])


@pytest.mark.parametrize(
    ("config", "quantize", "milliseconds"),
    [
        (DENSE, None, {2048: 51}),
        (DENSE, "int4", {2048: 56.8}),
        (DENSE, "fp8", {2048: 58.9}),
        (HYBRID, "int4", {32: 12.3, 128: 29.1, 512: 70.3, 2048: 202.6, 100_000: 14_590}),
        (EXPERTS, "int4", {32: 7.6, 128: 12.6, 512: 20.3, 2048: 56.8, 100_000: 4460}),
    ],
)
def test_the_first_token_is_predicted_within_a_tenth(config, quantize, milliseconds):
    speed = on_an_h100(config, quantize)
    predicted = {length: 1000 * speed.prompt_seconds(length) for length in milliseconds}
    assert predicted == pytest.approx(milliseconds, rel=0.1)


@pytest.mark.parametrize(
    ("config", "quantize", "rates"),
    [
        (DENSE, None, {8: 8 * 171.5, 32: 4994}),
        (DENSE, "int4", {8: 8 * 434, 32: 8937}),
        (DENSE, "fp8", {8: 8 * 288}),
        (HYBRID, "int4", {8: 8 / 7.346e-3, 32: 2369}),
        (EXPERTS, "int4", {8: 8 / 3.268e-3, 16: 3142, 32: 4196}),
    ],
)
def test_a_batch_is_predicted_within_15_percent(config, quantize, rates):
    speed = on_an_h100(config, quantize)
    predicted = {streams: streams / speed.batch_seconds(streams, history=256) for streams in rates}
    assert predicted == pytest.approx(rates, rel=0.15)


@pytest.mark.parametrize(("quantize", "measured"), [(None, 166.7), ("int4", 346), ("fp8", 243)])
def test_decoding_after_a_long_history_is_predicted_within_a_tenth(quantize, measured):
    assert 1 / on_an_h100(DENSE, quantize).batch_seconds(1, history=16_384) == pytest.approx(measured, rel=0.1)
