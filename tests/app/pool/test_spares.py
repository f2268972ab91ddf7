"""The interpreters that a pool starts ahead of its next launch."""

import os
from contextlib import closing

import psutil
import pytest
from msgspec.structs import replace

from support.processes import Launcher, alive, eventually, ranks_of, spares_of
from support.quick import skip_if_quick
from support.scripted_pool import Cards, scripted_pool, write_model
from tplocal.core.launch.spares import Setup, Spares
from tplocal.core.protocol.config import TransformersWorkerConfig
from tplocal.core.units import GIB

pytestmark = pytest.mark.slow


@pytest.mark.thorough
def test_spares_become_ranks_or_are_replaced_and_none_outlives_the_launcher(tiny, tmp_path):
    arguments = []
    for name in "abc":
        (tmp_path / f"{name}.toml").write_text(f'model = "{tiny()}"\ngpus = "cpu"\ntp = 2\ncontext = 256')
        arguments += ["--profile", tmp_path / f"{name}.toml"]
    with Launcher(*arguments) as launcher, launcher.client() as http:

        def ask(model):
            body = {"model": model, "prompt": [5, 6, 7], "temperature": 0, "max_tokens": 8}
            return http.post("/v1/completions", json=body).json()["choices"][0]["text"]

        pid = launcher.process.pid
        assert spares_of(pid) == []
        expected = ask("a")
        killed, kept = spares_of(pid)
        killed.kill()
        eventually(lambda: not alive(killed))
        assert ask("b") == expected
        ranks, spares = ranks_of(pid), spares_of(pid)
        assert (len(ranks), kept in ranks, len(spares), killed.is_running()) == (4, True, 2, False)
        launcher.process.kill()
        eventually(lambda: not any(map(alive, ranks + spares)))


def test_a_spare_is_only_for_its_own_environment_and_cores_and_leaves_nothing():
    skip_if_quick()
    own = psutil.Process()
    cores, environment = own.cpu_affinity()[:1], os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    config = TransformersWorkerConfig(
        threads=1, dtype="float32", scheduler_config=None, gpu_uuids=[], weight_limits=[], folder="", vocab_size=1
    )
    with closing(Spares()) as spares:
        spares.keep([Setup(environment, cores)])
        [first] = eventually(lambda: spares_of(own.pid))
        assert first.cpu_affinity() == cores
        assert eventually(spares.held_bytes)
        assert spares.take(config, environment) is None
        assert spares.take(replace(config, cores=cores), environment | {"OMP_NUM_THREADS": "99"}) is None
        spares.keep([Setup(environment, cores)])
        assert spares_of(own.pid) == [first]
        spares.keep([Setup(environment, [])])
        [second] = eventually(lambda: spares_of(own.pid))
        assert not first.is_running()
    assert not second.is_running()


def test_spares_are_for_the_likeliest_member_and_take_only_ram_that_no_plan_needs(tmp_path, monkeypatch):
    cards = Cards(("3090", "3090"))
    uuids = [gpu.uuid for gpu in cards.discover().gpus]
    members = {
        name: {"model": str(write_model(tmp_path / name, 17_000)), "cache": 4096, "gpus": gpus}
        for name, gpus in {"a": "0", "b": "1", "c": "0"}.items()
    }
    with scripted_pool(cards, members) as pool:
        admission = pool.instances._admission

        def cards_of_spares(free_bytes, held_bytes=0):
            kept = []
            with monkeypatch.context() as patch:
                patch.setattr(admission, "_measure_machine", lambda: replace(cards.discover(), ram_bytes=free_bytes))
                patch.setattr(admission.spares, "held_bytes", lambda: held_bytes)
                patch.setattr(admission.spares, "keep", kept.extend)
                admission.renew_spares()
            return [setup.environment["CUDA_VISIBLE_DEVICES"] for setup in kept]

        for name in "ac":
            pool.ask(name)
        planned_bytes = pool.members["c"].plan.host_ram.need_bytes
        assert cards_of_spares(planned_bytes + 2 * GIB) == uuids[:1]
        assert cards_of_spares(planned_bytes + GIB) == []
        assert cards_of_spares(planned_bytes + GIB, held_bytes=GIB) == uuids[:1]
        pool.ask("b")
        pool.members["b"].unload()
        assert cards_of_spares(planned_bytes + 2 * GIB) == uuids[1:]
