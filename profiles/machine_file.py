"""Machines to plan for without being on them."""

import difflib
import re
from collections.abc import Callable
from itertools import combinations
from pathlib import Path
from typing import Any

import tomlkit

from tplocal.core.errors import InputError
from tplocal.core.fs import exists, expanded
from tplocal.core.hardware.machine import Gpu, Link, Machine
from tplocal.core.option_spec import WholeNumber, parse_bool, parse_positive, parse_text
from tplocal.core.settings import MAX_RANKS
from tplocal.core.units import MIB, ceil_div, parse_bytes
from tplocal.profiles.common_cards import machine_of_cards
from tplocal.profiles.toml_file import TomlFile, TomlTable

VERSION = 1
_BUILT_IN = Path(__file__).with_name("machines")
_LINKS: tuple[Link, ...] = ("pcie", "p2p", "nvlink")  # slowest first
_MACHINE_KEYS = ("version", "name", "driver", "ram", "shm", "cpus", "links", "p2p", "pair_p2p", "nvlink", "wsl", "gpu")
_GPU_KEYS = (
    "name",
    "count",
    "index",
    "uuid",
    "memory",
    "used",
    "capability",
    "bandwidth_gb_s",
    "pcie_generation",
    "pcie_width",
    "numa",
    "unified",
)


def built_in_names() -> list[str]:
    return sorted(path.stem for path in _BUILT_IN.glob("*.toml"))


def load_machine(name_or_file: str) -> Machine:
    if name_or_file.lower() in built_in_names():
        return _read(_BUILT_IN / f"{name_or_file.lower()}.toml")
    if exists(path := expanded(name_or_file)):
        return _read(path)
    if machine := machine_of_cards(name_or_file):
        return machine
    close = difflib.get_close_matches(name_or_file.lower(), built_in_names(), n=1)
    remedy = f"Did you mean {close[0]}? " if close else ""
    raise InputError(f"{name_or_file} is neither a file nor a built-in machine.", f"{remedy}See: tplocal machine list")


def _read(path: Path) -> Machine:
    root = TomlFile(path, VERSION).root
    root.allow_only(_MACHINE_KEYS, {"memory": "ram", "cores": "cpus"})
    gpus: list[Gpu] = []
    for table in root.tables("gpu"):
        for _ in range(table.get("count", WholeNumber(1, MAX_RANKS), 1)):
            gpu = _gpu(table, gpus[-1].index + 1 if gpus else 0)
            if any(gpu.uuid == other.uuid or (gpu.index == other.index and not gpu.mig) for other in gpus):
                raise table.error("index", "two cards have the same index or UUID.")
            gpus.append(gpu)
        if len(gpus) > MAX_RANKS:
            raise table.error("gpu", f"a machine may have at most {MAX_RANKS} cards.")

    indices = sorted({gpu.index for gpu in gpus})
    links = dict.fromkeys(combinations(indices, 2), root.get("links", _link, _LINKS[0]))
    for link in _LINKS[1:]:
        groups: list[list[int]] = root.get(link, _groups(indices), [])
        links |= {pair: link for group in groups for pair in combinations(group, 2)}
    pair_groups: list[list[int]] = root.get("pair_p2p", _groups(indices), [])
    ram_bytes = root.require("ram", parse_bytes, '"64 GiB"')
    return Machine(
        name=root.get("name", parse_text, path.stem),
        gpus=tuple(gpus),
        links=links,
        pair_p2p=tuple(pair for group in pair_groups for pair in combinations(group, 2)),
        driver=root.get("driver", _driver, None),
        ram_bytes=ram_bytes,
        shm_bytes=root.get("shm", parse_bytes, ram_bytes // 2),  # Linux's default
        cpus=root.get("cpus", WholeNumber(1, 4096), 8),
        wsl=root.get("wsl", parse_bool, False),
    )


def _gpu(table: TomlTable, next_index: int) -> Gpu:
    table.allow_only(_GPU_KEYS, {"vram": "memory", "bandwidth": "bandwidth_gb_s"})
    total = table.require("memory", parse_bytes, '"24 GiB"')
    used = table.get("used", parse_bytes, 0)
    if used > total:
        raise table.error("used", "used is more than the card's memory.")
    index = table.get("index", WholeNumber(0, 1023), next_index)
    return Gpu(
        index=index,
        uuid=table.get("uuid", parse_text, f"GPU-{index:08x}"),
        name=table.get("name", parse_text, "GPU"),
        total_bytes=total,
        free_bytes=total - used,
        capability=table.get("capability", _capability, None),
        bandwidth_gb_s=table.get("bandwidth_gb_s", parse_positive, None),
        pcie_generation=table.get("pcie_generation", WholeNumber(1, 8), None),
        pcie_width=table.get("pcie_width", WholeNumber(1, 32), None),
        numa=table.get("numa", WholeNumber(0, 1023), None),
        unified=table.get("unified", parse_bool, False),
    )


def _link(value: object) -> Link:
    for link in _LINKS:
        if link == str(value).strip().lower():
            return link
    raise ValueError(f"use one of {', '.join(_LINKS)}")


def _groups(indices: list[int]) -> Callable[[Any], list[list[int]]]:
    def parse(value: Any) -> list[list[int]]:
        lists = isinstance(value, list) and all(isinstance(group, list) for group in value)
        if not lists or any(index not in indices for group in value for index in group):
            raise ValueError("write groups of this machine's indices, such as [[0, 1], [2, 3]]")
        return [sorted(group) for group in value]

    return parse


def _driver(value: object) -> str:
    if not re.fullmatch(r"[0-9]{3,4}(\.[0-9]+)*", text := str(value).strip()):
        raise ValueError('write it like "580.95.05"')
    return text


def _capability(value: object) -> tuple[int, int]:
    if not (match := re.fullmatch(r"(1?[0-9])(?:\.([0-9]))?", str(value).strip())):
        raise ValueError('write it like "8.6"')
    return int(match[1]), int(match[2] or 0)


def export_machine(machine: Machine) -> str:
    """The text of a machine file. Memory is rounded so that less is free, never more."""
    cards = [(a, b) for a, b in combinations(machine.gpus, 2) if a.index != b.index]
    pairs = {(a.index, b.index): machine.link(a, b, len(machine.gpus)) for a, b in cards}
    pair_p2p = [sorted((a.index, b.index)) for a, b in cards if machine.link(a, b) != pairs[a.index, b.index]]
    slowest = min(pairs.values(), key=_LINKS.index, default="pcie")
    faster = {link: [sorted(pair) for pair in pairs if pairs[pair] == link] for link in _LINKS if link != slowest}
    document = {
        "version": VERSION,
        "name": ", ".join(gpu.short_name for gpu in machine.gpus) or "CPU only",
        "driver": machine.driver,
        "ram": f"{machine.ram_bytes // MIB} MiB",
        "shm": f"{machine.shm_bytes // MIB} MiB",
        "cpus": machine.cpus,
        "links": slowest,
        **{str(link): groups or None for link, groups in faster.items()},
        "pair_p2p": pair_p2p or None,
        "wsl": machine.wsl or None,
        "gpu": [_exported_gpu(gpu) for gpu in machine.gpus] or None,
    }
    return tomlkit.dumps(_without_none(document))


def _exported_gpu(gpu: Gpu) -> dict[str, object]:
    return _without_none(
        {
            "name": gpu.name,
            "index": gpu.index,
            "uuid": gpu.uuid,
            "memory": f"{gpu.total_bytes // MIB} MiB",
            "used": f"{min(ceil_div(gpu.total_bytes - gpu.free_bytes, MIB), gpu.total_bytes // MIB)} MiB",
            "capability": gpu.capability and "{}.{}".format(*gpu.capability),
            "bandwidth_gb_s": gpu.bandwidth_gb_s,
            "pcie_generation": gpu.pcie_generation,
            "pcie_width": gpu.pcie_width,
            "numa": gpu.numa,
            "unified": gpu.unified or None,
        }
    )


def _without_none(values: dict[str, Any]) -> dict[str, object]:
    return {key: value for key, value in values.items() if value is not None}
