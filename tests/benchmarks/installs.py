"""Install the committed code in every way that the manual gives, answer a question with each, and time --help.

    python tests/benchmarks/installs.py [WAY ...]

pipx and uv must be on the PATH. Each way downloads torch, unless PIP_CONSTRAINT, UV_CONSTRAINT and TPLOCAL_TORCH
lead to a build that is at hand.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
QUESTION = ["HuggingFaceTB/SmolLM2-135M-Instruct", "-p", "What is the capital of France?", "--temperature", "0"]
WAYS = ["pipx-wheel", "pipx-git", "uv-wheel", "uv-git", "single-file"]


def run(*command):
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{command} failed:\n{done.stdout}{done.stderr}")
    return done.stdout


def seconds(*command):
    began = time.perf_counter()
    run(*command)
    return time.perf_counter() - began


def install(way, home):
    run("git", "clone", ROOT, clone := home / "clone")
    if way == "single-file":
        return run(sys.executable, clone / "packaging" / "build_single_file.py", home / "bin" / "tplocal")
    tool, source = way.split("-")
    if source == "wheel":
        run(sys.executable, "-m", "pip", "wheel", "--no-deps", clone, "--wheel-dir", home)
    package = next(home.glob("*.whl")) if source == "wheel" else f"git+file://{clone}"
    return run(*{"pipx": ["pipx", "install"], "uv": ["uv", "tool", "install"]}[tool], package)


os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # an installed copy has its bytecode
print("| Way | Until the first answer, s | --help, median of 11, s | Answer |")
for way in sys.argv[1:] or WAYS:
    with tempfile.TemporaryDirectory() as folder:
        home, began = Path(folder), time.perf_counter()
        os.environ |= dict.fromkeys(("PIPX_BIN_DIR", "UV_TOOL_BIN_DIR"), str(home / "bin"))
        os.environ |= {name: str(home / name) for name in ("PIPX_HOME", "PIPX_MAN_DIR", "UV_TOOL_DIR")}
        os.environ |= {f"XDG_{name}_HOME": folder for name in ("CONFIG", "DATA", "STATE")}
        install(way, home)
        answer = run(home / "bin" / "tplocal", "chat", *QUESTION, "--tp", "2", "--gpus", "cpu", "--max-tokens", "7")
        first = time.perf_counter() - began
        helping = statistics.median(seconds(home / "bin" / "tplocal", "--help") for _ in range(11))
        print(f"| {way} | {first:.0f} | {helping:.2f} | {answer.strip()} |", flush=True)
