"""The llama.cpp, the model and the plug-in that ../check has built."""

import os
import subprocess
from pathlib import Path

FOLDER = Path(os.environ["HEEDFUL_LLAMA_CPP"])
PLUGIN = os.environ["HEEDFUL_PLUGIN"]
MODEL = FOLDER / "smollm2.gguf"


def tool(name: str) -> str:
    return str(FOLDER / "build" / "bin" / name)


def environment(loader: str | None) -> dict[str, str]:
    """Ours, with the plug-in in the variable `loader` and in no other."""
    kept = {k: v for k, v in os.environ.items() if k not in ("LD_PRELOAD", "GGML_BACKEND_PATH")}
    return kept | ({loader: PLUGIN} if loader else {})


def has_served(log: str) -> bool:
    return log.count("is computing flash attention") == 1


def run(name: str, *arguments: str | Path, loader: str | None) -> subprocess.CompletedProcess[str]:
    result = subprocess.run(
        [tool(name), *arguments],
        env=environment(loader),
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        check=False,
    )
    if result.returncode != 0:
        raise RuntimeError(f"{name} exited with {result.returncode}:\n{result.stderr[-2000:]}")
    return result
