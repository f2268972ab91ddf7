"""Sizes as people type and read them."""

import re
from collections.abc import Sequence

KIB, MIB, GIB, TIB = 1 << 10, 1 << 20, 1 << 30, 1 << 40

# A bare letter is binary, as Docker and df have it.
_BYTE_UNITS = {"b": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgt", 1)
    for suffix, base in (("ib", 1024), ("", 1024), ("b", 1000))
}
_TOKEN_UNITS = {"": 1, "k": 1024, "m": 1024**2}
_TIME_UNITS = {"": 1, "s": 1, "m": 60, "min": 60, "h": 3600}


def _parse(value: object, units: dict[str, int], example: str) -> int:
    text = re.sub(r"(?<=[0-9])[,_](?=[0-9]{3}(?![0-9]))", "", str(value).strip().lower())
    if text == "0":
        return 0
    match = re.fullmatch(r"([0-9]{1,18}(?:\.[0-9]+)?)\s*([a-z]*)", text)
    if not match or match[2] not in units or ("." in match[1] and units[match[2]] == 1):
        raise ValueError(f"write it like {example}")
    return round(float(match[1]) * units[match[2]])


def parse_bytes(value: object) -> int:
    return _parse(value, _BYTE_UNITS, "24 GiB or 512 MiB")


def parse_tokens(value: object) -> int:
    return _parse(value, _TOKEN_UNITS, "8192 or 32k")


def parse_seconds(value: object) -> int:
    return _parse(value, _TIME_UNITS, "90s, 15m or 2h")


def format_bytes(count: float) -> str:
    for unit, name in ((TIB, "TiB"), (GIB, "GiB")):
        if abs(count) >= unit:
            return f"{count / unit:.1f} {name}"
    for unit, name in ((MIB, "MiB"), (KIB, "KiB")):
        if abs(count) >= unit:
            return f"{count / unit:.0f} {name}"
    return f"{count:.0f} B"


def format_parameters(count: int) -> str:
    for unit, name in ((10**9, "B"), (10**6, "M"), (10**3, "K")):
        if count >= unit:
            return f"{count / unit:.1f}{name}"
    return str(count)


def format_seconds(seconds: float) -> str:
    for unit, name in ((86_400, "d"), (3600, "h"), (60, "min")):
        if seconds >= 2 * unit:
            return f"{seconds / unit:.0f} {name}"
    return f"{seconds:.0f} s"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def listed(indices: Sequence[int]) -> str:
    in_a_row = len(indices) > 3 and list(indices) == list(range(indices[0], indices[-1] + 1))
    return f"{indices[0]}-{indices[-1]}" if in_a_row else ", ".join(map(str, indices))


def ceil_div(count: int, unit: int) -> int:
    return -(-count // unit)


def round_up(count: int, unit: int) -> int:
    return ceil_div(count, unit) * unit
