"""Compile every Triton kernel for a card that is not here: `python compile_kernels.py CAPABILITY`.

Prints as JSON the bytes of shared memory that each kernel needs, and of registers that a thread spills. It is a
script because Triton chooses between compiling and interpreting when it is imported.
"""

import json
import re
import subprocess
import sys
import tempfile
from dataclasses import replace

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from support.kernel_cases import PIECES, as_fp8, attention_case, delta_case, heads_of, packed_case
from tplocal.core.kernels import gpu
from tplocal.core.kernels.gpu import card
from tplocal.core.kernels.interface import Draw, Experts, NormWeights, Scoring

shared_bytes, spilled_bytes = {}, {}


class AbsentCard:
    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", int(sys.argv[1]), 32)


def spilled(compiled):
    with tempfile.NamedTemporaryFile(buffering=0) as file:
        file.write(compiled.asm["cubin"])
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    return int(re.search(r"STACK:(\d+)", usage)[1])


def compile_only(kernel, grid):
    def launch(*arguments, **options):
        compiled = kernel.run(*arguments, grid=grid, warmup=True, **options)
        for most, size in ((shared_bytes, compiled.metadata.shared), (spilled_bytes, spilled(compiled))):
            most[kernel.__name__] = max(size, most.get(kernel.__name__, 0))

    return launch


triton.runtime.driver.set_active(AbsentCard())
JITFunction.__getitem__ = compile_only
card.starts_early = lambda device: int(sys.argv[1]) >= 90

for dtype, head_dim in ((torch.bfloat16, 128), (torch.float16, 256), (torch.bfloat16, 512)):
    qkv, batch, cache, rope, norms = attention_case(8, 2, head_dim, dtype, "cpu")
    cache = as_fp8(cache) if head_dim == 128 else cache
    gpu.rotate_and_store(heads_of(qkv, cache), batch, cache, rope, norms)
    gpu.attend(qkv[:, :8], batch, cache, Scoring(1.0, **{"slopes" if head_dim == 256 else "sinks": torch.ones(8)}))
gpu.delta_net(*delta_case(2, 6, 128, 128, torch.bfloat16, "cpu", PIECES))
gpu.delta_net(*delta_case(2, 6, 128, 128, torch.bfloat16, "cpu", [(70, 3)]))
qkv, batch, cache, _, _ = attention_case(8, 1, 128, torch.bfloat16, "cpu", [(70, 8)])
gpu.attend(qkv[:, :8], batch, cache, Scoring(1.0))
# float32 has no tensor cores to hold its tiles, and so is the first to spill.
for head_dim, spans in ((64, PIECES), (128, [(70, 8)])):
    qkv, batch, cache, _, _ = attention_case(8, 1, head_dim, torch.float32, "cpu", spans)
    gpu.attend(qkv[:, :8], batch, cache, Scoring(1.0))
gpu.delta_net(*delta_case(2, 6, 128, 128, torch.float32, "cpu", [(45, 140), (0, 2)]))
x = torch.zeros(1, 4096, dtype=torch.bfloat16)
gpu.draw(x.repeat(1, 4), torch.zeros(1, len(Draw._fields)), x)
for rows, outputs in ((1, 32), (5, 32), (5, 512)):
    gpu.gated_linear(x.repeat(rows, 1), x.repeat(outputs, 1), None, "silu")
gpu.add_norm(x, x, NormWeights(x[0], 1e-6, x[0]))
gpu.activate(x, "silu", True)
experts = Experts(x.new_empty(8, 256, 4096), x.new_empty(8, 4096, 128), "silu")
for rows in (1, 12, 128):
    gpu.mix_experts(x.repeat(rows, 1), experts, *gpu.route(x.new_empty(rows, 8), 2, True))
for code, options in (("int4", {"zeros": True}), ("fp4", {}), ("fp8", {"row_block": 128})):
    matrix, _ = packed_case(code, 256, 4096, 32 if code == "fp4" else 128, "cpu", **options)
    for rows in (1, 5, 40, 300) if code == "int4" else (40,):
        gpu.packed_linear(x.repeat(rows, 1), matrix, None)
# Groups narrower than a field have the most scales.
for code, group in (("int4", 16), ("int8", 32)):
    gpu.packed_linear(x.repeat(40, 1), packed_case(code, 256, 4096, group, "cpu", zeros=True)[0], None)
matrix, _ = packed_case("int4", 256, 4096, 64, "cpu", zeros=True, scattered=True)
gpu.packed_linear(x, replace(matrix, tables=matrix.tables[::32].contiguous()), None)
gpu.linear(x, x.repeat(16, 1), x[0, :16])
print(json.dumps([shared_bytes, spilled_bytes]))
