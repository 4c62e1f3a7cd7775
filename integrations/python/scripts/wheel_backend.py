"""Builds the wheel: maturin's, with the `heedful` command and ggml's library put in it.

They are built from the repository around this folder, unless HEEDFUL_BUILT names a folder in which
cargo has left both. pip installs them to bin/ and lib/, where `heedful exec` looks.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

import maturin

PACKAGE = Path(__file__).resolve().parents[1]
# maturin adds this folder to the wheel if it exists.
DATA = PACKAGE / "heedful._native.data"

_COMMAND = "heedful.exe" if sys.platform == "win32" else "heedful"
# For each crate, the file that cargo makes and its place in the wheel.
_PROGRAMS = {"heedful-cli": (_COMMAND, f"scripts/{_COMMAND}")}
if sys.platform == "linux":
    _PROGRAMS["heedful-ggml"] = ("libggml_heedful.so", "data/lib/libggml-heedful.so")

os.environ["MATURIN_NO_MISSING_BUILD_BACKEND_WARNING"] = "1"
build_editable = maturin.build_editable


def build_wheel(*arguments: Any, **keywords: Any) -> str:
    built = Path(os.environ.get("HEEDFUL_BUILT") or _build_programs())
    try:
        for name, place in _PROGRAMS.values():
            (DATA / place).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(built / name, DATA / place)
        return str(maturin.build_wheel(*arguments, **keywords))
    finally:
        shutil.rmtree(DATA, ignore_errors=True)


def _build_programs() -> Path:
    root = PACKAGE.parents[1]
    crates = [f"--package={crate}" for crate in _PROGRAMS]
    command = ["cargo", "build", "--release", "--locked", "--target-dir=target", *crates]
    subprocess.run(command, cwd=root, check=True)
    return root / "target" / "release"
