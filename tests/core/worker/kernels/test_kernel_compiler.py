"""NVRTC and its cache, which need no GPU, and what a launch does when a compiler fails."""

import pytest
import torch
from msgspec.structs import replace

from tplocal.core.checkpoint.shapes import shape_config
from tplocal.core.models.registry import describe, describe_mtp
from tplocal.core.quant.on_load import with_cheap_drafter
from tplocal.core.worker.kernel_choice import choose_kernels
from tplocal.core.worker.kernels import reference
from tplocal.core.worker.kernels.cuda import compiler, launcher

CONSTANTS = {"THREADS": 32, "USE_PDL": False}


@pytest.fixture
def compilations(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    calls, compile_cubin = [], compiler.compile_cubin
    monkeypatch.setattr(compiler, "compile_cubin", lambda *given: calls.append(given) or compile_cubin(*given))
    return calls


def test_a_kernel_is_compiled_once_for_each_card_and_set_of_constants(compilations):
    cases = [(CONSTANTS, 86), (CONSTANTS, 120), (CONSTANTS | {"THREADS": 64}, 86)]
    cubins = [compiler.cached_cubin("self_test", *case) for case in cases * 2]
    assert len(compilations) == len(set(cubins)) == 3
    assert all(cubin.startswith(b"\x7fELF") for cubin in cubins)


@pytest.mark.parametrize("kept_bytes", [0, 32, 500])
def test_a_damaged_file_is_compiled_again(compilations, tmp_path, kept_bytes):
    cubin = compiler.cached_cubin("self_test", CONSTANTS, 86)
    [path] = tmp_path.glob("tplocal/kernels-1/*")
    path.write_bytes(path.read_bytes()[:kept_bytes])
    assert [compiler.cached_cubin("self_test", CONSTANTS, 86) for _ in range(2)] == [cubin] * 2
    assert len(compilations) == 2


def test_a_cache_that_cannot_be_written_stops_nothing(compilations, tmp_path, caplog):
    (tmp_path / "tplocal").touch()
    assert compiler.cached_cubin("self_test", CONSTANTS, 86).startswith(b"\x7fELF")
    assert "is not kept" in caplog.text


def test_the_self_test_passes_where_kernels_run(cuda_c):
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    assert launcher.self_test(device) is None


def test_a_card_that_nvrtc_does_not_know_gets_the_reference_kernels_and_the_reason(compilations, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (99, 0))
    reports, hybrid = [], describe(shape_config("Qwen3.5-27B"))
    assert choose_kernels(torch.device("meta"), [hybrid], reports.append) is reference
    [finding] = reports
    assert finding.problem.code == "no-nvrtc"
    assert "--gpu-architecture" in finding.problem.message


def test_without_nvrtc_the_remedy_names_a_drafter_that_alone_needs_it(compilations, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (99, 0))
    dense = replace(describe(shape_config("Qwen3-8B")), drafter=describe_mtp(shape_config("Qwen3.5-27B")))
    reports = []
    assert not dense.needs_nvrtc
    assert choose_kernels(torch.device("meta"), [with_cheap_drafter(dense)], reports.append) is reference
    assert "leave --draft out" in reports[0].problem.remedy
