"""A machine, whether discovered or read from a file. None means that the figure is unknown."""

from typing import Literal

from msgspec import Struct, field

from tplocal.core.errors import Problem

# `p2p` is PCIe with peer access; `pcie` goes through host memory.
Link = Literal["nvlink", "p2p", "pcie"]


class Holder(Struct, frozen=True):
    """Another program's memory on a card."""

    pid: int
    name: str | None
    used_bytes: int | None


class Gpu(Struct, frozen=True, kw_only=True):
    index: int  # as nvidia-smi shows it
    uuid: str
    name: str
    total_bytes: int
    free_bytes: int
    capability: tuple[int, int] | None = None
    bandwidth_gb_s: float | None = None
    pcie_generation: int | None = None
    pcie_width: int | None = None
    numa: int | None = None
    unified: bool = False  # its memory is the host's
    holders: tuple[Holder, ...] = ()

    @property
    def mig(self) -> bool:
        return self.uuid.startswith("MIG-")

    @property
    def short_name(self) -> str:
        return self.name.removeprefix("NVIDIA ").removeprefix("GeForce ")

    def below(self, capability: tuple[int, int]) -> bool:
        return self.capability is not None and self.capability < capability


class Machine(Struct, frozen=True, kw_only=True):
    name: str = "this machine"
    local: bool = False
    gpus: tuple[Gpu, ...] = ()
    links: dict[tuple[int, int], Link] = field(default_factory=dict)  # by indices, the lower first
    driver: str | None = None
    ram_bytes: int  # what a launch can still take
    shm_bytes: int
    cpus: int
    wsl: bool = False
    problems: tuple[Problem, ...] = ()

    def link(self, first: Gpu, second: Gpu) -> Link:
        return self.links.get((min(first.index, second.index), max(first.index, second.index)), "pcie")
