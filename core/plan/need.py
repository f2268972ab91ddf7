"""What a launch needs of something that a host has."""

from collections.abc import Iterable
from dataclasses import dataclass

from tplocal.core.hardware.machine import Machine


@dataclass(frozen=True)
class Need:
    need_bytes: int
    have_bytes: int
    host: str = ""  # the name of another host

    @property
    def short(self) -> bool:
        return self.need_bytes > self.have_bytes

    def as_json(self) -> dict[str, int]:
        return {"need_bytes": self.need_bytes, "have_bytes": self.have_bytes}


def tightest(machine: Machine, needed: Iterable[int], had: Iterable[int]) -> Need:
    """That of the host with the least to spare. Both figures are given for each host."""
    needs = map(Need, needed, had, machine.host_names)
    return min(needs, key=lambda need: need.have_bytes - need.need_bytes)
