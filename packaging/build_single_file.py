"""Build one executable file that needs only Python: `python3 packaging/build_single_file.py [OUTPUT]`.

It is a zip of single_file/, tplocal's wheel and pip's.
"""

import argparse
import hashlib
import shutil
import subprocess
import sys
import tempfile
import zipapp
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
_SOURCES = ("app", "core", "profiles", "packaging/src")
_NOT_SOURCE = shutil.ignore_patterns("__pycache__", "*.egg-info")


def _pip(*arguments: str | Path) -> None:
    if subprocess.run([sys.executable, "-m", "pip", *map(str, arguments), "--quiet", "--no-deps"]).returncode:
        sys.exit("Building needs pip and a connection to its index.")


def build_wheels(folder: Path) -> tuple[Path, Path]:
    """tplocal's, and pip's."""
    # From a copy: setuptools packs whatever an earlier build left in build/.
    with tempfile.TemporaryDirectory() as scratch:
        for name in _SOURCES:
            shutil.copytree(ROOT / name, Path(scratch, name), symlinks=True, ignore=_NOT_SOURCE)
        for name in ("pyproject.toml", "README.md"):
            shutil.copy(ROOT / name, scratch)
        _pip("wheel", scratch, "--wheel-dir", folder)
    _pip("download", "pip", "--only-binary=:all:", "--python-version", "3.11", "--dest", folder)
    return next(folder.glob("tplocal-*.whl")), next(folder.glob("pip-*.whl"))


def pack(wheel: Path, pip_wheel: Path, output: Path) -> None:
    release = {
        "VERSION": wheel.name.split("-")[1],
        "DIGEST": hashlib.sha256(wheel.read_bytes()).hexdigest(),
        "WHEEL": wheel.name,
        "PIP_WHEEL": pip_wheel.name,
    }
    with tempfile.TemporaryDirectory() as scratch:
        shutil.copytree(ROOT / "packaging" / "single_file", scratch, dirs_exist_ok=True, ignore=_NOT_SOURCE)
        for path in (wheel, pip_wheel):
            shutil.copy(path, scratch)
        Path(scratch, "release.py").write_text("".join(f"{name} = {value!r}\n" for name, value in release.items()))
        output.parent.mkdir(parents=True, exist_ok=True)
        zipapp.create_archive(scratch, output, interpreter="/usr/bin/env python3")
    output.chmod(0o755)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", nargs="?", type=Path, default=ROOT / "dist" / "tplocal")
    output = parser.parse_args().output
    output = output / "tplocal" if output.is_dir() else output
    with tempfile.TemporaryDirectory() as folder:
        pack(*build_wheels(Path(folder)), output)
    print(f"Built {output}, {output.stat().st_size / 2**20:.1f} MiB")


if __name__ == "__main__":
    main()
