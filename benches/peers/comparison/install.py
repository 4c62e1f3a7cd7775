"""Installs the peers and builds the Rust code. The peers live outside the checkout."""

import json
import os
import subprocess
import sys
import venv
from pathlib import Path

HERE = Path(__file__).resolve().parent.parent
CHECKOUT = HERE.parent.parent
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "heedful"
WORKLOAD_FILES = [HERE.parent / "workloads" / f"{name}.json" for name in ("standard", "irregular")]
FEATURE_FILES = [
    HERE.parent / "workloads" / f"{name}.json" for name in ("quantized", "sparse", "linear")
]
"""A dense partner in one of these is compared only on request."""

_CANDLE_TARGET = CACHE / "peers-candle"
LIBRARY_SUFFIX = "dylib" if sys.platform == "darwin" else "so"
CANDLE_LIBRARY = _CANDLE_TARGET / "release" / f"libcandle_peer.{LIBRARY_SUFFIX}"


def environment() -> Path:
    """The interpreter of a virtual environment that has the pinned peers."""
    folder, wanted = CACHE / "peers-venv", HERE / "requirements.txt"
    python, installed = folder / "bin" / "python", folder / "requirements.txt"
    if not (python.exists() and installed.exists() and installed.read_text() == wanted.read_text()):
        print(f"installing the peers in {folder}; ggml takes minutes to compile", file=sys.stderr)
        venv.create(folder, with_pip=True)
        command = [str(python), "-m", "pip", "install", "--requirement", str(wanted)]
        subprocess.run(command, check=True, stdout=sys.stderr)
        # Written last, so that an interrupted install is finished by the next run.
        installed.write_text(wanted.read_text())
    return python


def build_heedful() -> Path:
    """A plain release build, with no flags for this CPU."""
    command = (
        "cargo build --release --locked -p heedful-cli --message-format json-render-diagnostics"
    )
    built = subprocess.run(command.split(), cwd=CHECKOUT, check=True, stdout=subprocess.PIPE)
    messages = map(json.loads, built.stdout.splitlines())
    return Path(next(message["executable"] for message in messages if message.get("executable")))


def build_candle() -> None:
    """candle chooses its SIMD when it is compiled, so it is built for this very CPU."""
    command = ["cargo", "build", "--release", "--locked", "--target-dir", str(_CANDLE_TARGET)]
    variables = os.environ | {"RUSTFLAGS": "-C target-cpu=native"}
    subprocess.run(command, cwd=HERE / "candle", env=variables, check=True)
