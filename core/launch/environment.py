"""A rank's environment, complete before it starts and never changed afterwards."""

import os
import site
from collections.abc import Mapping
from pathlib import Path

import tplocal
from tplocal.core.plan.plan import Plan

# Left over from another launcher or a debugging session, these would misdirect or slow a rank.
_DROPPED_PREFIXES = ("NCCL_", "GLOO_", "TORCH_", "TORCHELASTIC_", "PYTORCH_", "MASTER_", "OMP_", "GOMP_", "KMP_")
_DROPPED = {
    *("RANK", "LOCAL_RANK", "GROUP_RANK", "NODE_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"),
    *("CUDA_LAUNCH_BLOCKING", "CUDA_FORCE_PTX_JIT", "CUBLAS_WORKSPACE_CONFIG", "NVIDIA_TF32_OVERRIDE"),
    *("TRITON_INTERPRET", "PYTHONINSPECT", "PYTHONWARNINGS", "HF_TOKEN", "TPLOCAL_API_KEY"),
}
# Deliberate workarounds for a board, and logging. The checked all-reduce covers their effects.
_KEPT = {
    *("NCCL_P2P_DISABLE", "NCCL_P2P_LEVEL", "NCCL_SHM_DISABLE", "NCCL_CUMEM_HOST_ENABLE"),
    *("NCCL_DEBUG", "NCCL_DEBUG_SUBSYS"),
}


_NO_P2P = {"NCCL_P2P_DISABLE": "1"}
_NO_CUMEM = _NO_P2P | {"NCCL_CUMEM_HOST_ENABLE": "0"}
_TRANSPORT_VARIABLES = {"no-p2p": _NO_P2P, "no-cumem": _NO_CUMEM, "sockets": _NO_CUMEM | {"NCCL_SHM_DISABLE": "1"}}


def rank_threads(plan: Plan) -> int:
    return max(1, plan.machine.cpus // plan.layout.tp)


def rank_environment(plan: Plan, rank: int) -> dict[str, str]:
    gpu, fabric = plan.layout.ranks[rank].gpu, plan.layout.fabric
    inherited = {
        name: value
        for name, value in os.environ.items()
        if name in _KEPT or not (name in _DROPPED or name.startswith(_DROPPED_PREFIXES))
    }
    threads = "1" if gpu else str(rank_threads(plan))
    environment = {"NCCL_DEBUG": "WARN"} | inherited
    environment |= {
        "CUDA_VISIBLE_DEVICES": ",".join(
            card.uuid for card in (plan.layout.gpus if plan.layout.layerwise else [gpu]) if card
        ),
        "CUDA_MODULE_LOADING": "LAZY",
        # The packed kernels count on fused multiply-adds, which newer Tritons no longer make by default.
        "TRITON_DEFAULT_FP_FUSION": "1",
        "OMP_NUM_THREADS": threads,
        "MKL_NUM_THREADS": threads,
        "OPENBLAS_NUM_THREADS": "1",
        "PYTHONUNBUFFERED": "1",
        "PYTHONIOENCODING": "utf-8:backslashreplace",
        # Nothing listens beyond loopback.
        "GLOO_SOCKET_IFNAME": "lo",
        "NCCL_SOCKET_IFNAME": "lo",
        "NCCL_IB_DISABLE": "1",
        "NCCL_RAS_ENABLE": "0",
        # The plan counts NCCL's buffers, so their number is fixed.
        "NCCL_MAX_NCHANNELS": str(fabric.channels),
        "NCCL_NVLS_ENABLE": "0",
        # The launcher is the watchdog.
        "TORCH_NCCL_ENABLE_MONITORING": "0",
    }
    if fabric.shared_card:
        # NCCL refuses two ranks on one card unless they seem to be on different hosts.
        environment["NCCL_HOSTID"] = f"tplocal-{os.getpid()}-{rank}"
    return environment | _import_path(inherited) | _TRANSPORT_VARIABLES.get(fabric.transport, {})


def _import_path(inherited: Mapping[str, str]) -> dict[str, str]:
    """Ranks must run this copy of tplocal, even if the caller found it through sys.path."""
    home = str(Path(tplocal.__file__).absolute().parent.parent)
    installed = home in (*site.getsitepackages(), site.getusersitepackages())
    # An empty entry or a dot means the current folder, where a stray torch.py would be imported.
    entries = [entry for entry in inherited.get("PYTHONPATH", "").split(os.pathsep) if entry not in ("", ".")]
    return {"PYTHONPATH": os.pathsep.join(entries if installed else [home, *entries])}
