"""Tests and times Heedful on this host's GPU in under 8 minutes, and writes one report.

Every step has a time limit, and a step that fails does not stop the others.
"""

from __future__ import annotations

import argparse
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

HERE = Path(__file__).resolve().parent
HEEDFUL, TESTS = str(HERE / "heedful"), str(HERE / "cuda-tests")
# Seconds. The checks run side by side and each benchmark alone, so these add up to 460.
DEVICES_LIMIT, CHECKS_LIMIT, BENCH_LIMIT, TORCH_LIMIT = 20, 220, 140, 80


@dataclass
class Step:
    name: str
    verdict: str
    seconds: float = 0.0
    output: str = ""

    def json_lines(self) -> list[dict[str, Any]]:
        lines = []
        for line in self.output.splitlines():
            if line.startswith("{"):
                with suppress(ValueError):
                    lines.append(json.loads(line))
        return lines


def run(name: str, command: list[str], limit: int) -> Step:
    start = time.monotonic()
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        try:
            child = subprocess.Popen(command, stdout=log, stderr=log, start_new_session=True)
            code = child.wait(limit)
            verdict = "passed" if code == 0 else f"FAILED with exit code {code}"
        except subprocess.TimeoutExpired:
            os.killpg(child.pid, signal.SIGKILL)
            verdict = f"FAILED to finish in {limit} s"
        except OSError as error:
            verdict = f"FAILED to start: {error}"
        log.seek(0)
        print(f"{name}: {verdict}", flush=True)
        return Step(name, verdict, time.monotonic() - start, log.read())


def prepare_environment() -> None:
    """NVRTC is too large to bundle, so this offers the copy that PyTorch's wheels bring."""
    found = [lib for site in sys.path for lib in Path(site).glob("nvidia/*/lib/libnvrtc.so*")]
    folders = [os.environ.get("LD_LIBRARY_PATH"), *(str(lib.parent) for lib in found)]
    os.environ["LD_LIBRARY_PATH"] = ":".join(filter(None, folders))
    os.environ["HEEDFUL_REQUIRE_DEVICES"] = "1"


def workloads(emulated: bool) -> list[dict[str, Any]]:
    """Batches of equal sequences, which PyTorch's kernels take without padding."""

    def workload(heads: int, kv_heads: int, dim: int, seqs: int, new: int, keys: int) -> Any:
        paging = {"page_size": 16} if new == 1 else {}
        return {
            "name": f"{'decode' if new == 1 else 'prefill'}-{seqs}x{keys}-{heads}/{kv_heads}x{dim}",
            "q_heads": heads,
            "kv_heads": kv_heads,
            "head_dim": dim,
            "dtype": "f16",
            "causal": True,
            "layers": 1,
            "seqs": [[new, keys]] * seqs,
            **paging,
        }

    if emulated:
        return [workload(2, 2, 64, 2, 96, 96), workload(4, 1, 64, 2, 1, 600)]
    return [
        *(workload(16, 16, 128, 16384 // keys, keys, keys) for keys in (1024, 4096, 16384)),
        workload(32, 32, 64, 4, 4096, 4096),
        workload(8, 8, 256, 4, 4096, 4096),
        workload(32, 8, 128, 64, 1, 2048),
        workload(32, 8, 128, 1, 1, 131072),
    ]


def run_checks(emulated: bool, failures: Path) -> list[Step]:
    verify = [HEEDFUL, "verify", "--cases", "8" if emulated else "128", "--out-dir", str(failures)]
    commands = {
        "primitives against the PTX ISA": [TESTS, "primitives::"],
        "the device": [TESTS, "device::", "--test-threads", "1"],
        "graph replay": [TESTS, "graphs::", "--test-threads", "1"],
        "verify on cuda": [*verify, "--device", "cuda"],
        "verify on wgpu": [*verify, "--device", "wgpu"],
    }
    skipped = []
    sanitizer = shutil.which("compute-sanitizer", path=f"{os.environ['PATH']}:/usr/local/cuda/bin")
    if sanitizer and not emulated:
        for tool in ("memcheck", "racecheck", "synccheck"):
            # The driver's errors are left out, since the device provokes one to find pinned memory.
            options = ["--tool", tool, "--error-exitcode", "1", "--report-api-errors", "no"]
            commands[f"compute-sanitizer {tool}"] = [sanitizer, *options, TESTS, "neither_layout"]
    else:
        skipped.append(Step("compute-sanitizer", "not run: it needs the CUDA toolkit and a GPU"))
    with ThreadPoolExecutor(len(commands)) as pool:
        started = [pool.submit(run, *named, CHECKS_LIMIT) for named in commands.items()]
    return [future.result() for future in started] + skipped


def speed_table(names: list[str], ours: Step, torch: Step) -> list[str]:
    mine, theirs = ({line["name"]: line for line in step.json_lines()} for step in (ours, torch))
    bandwidth = theirs.get("copy", {}).get("gbytes_per_s")

    def cell(value: float | None, divisor: float | None = 1.0) -> str:
        return f"{value / divisor:.3g}" if value and divisor else "-"

    rows = [
        f"A copy moves {cell(bandwidth, 1000)} TB/s.",
        "Times are medians in ms, and a speed-up above 1 means that Heedful is faster.\n",
        "| Workload | Heedful | Flash | cuDNN | Speed-up on flash | TFLOP/s | Share of a copy |",
        "|---|---|---|---|---|---|---|",
    ]
    for name in names:
        own, peer = mine.get(name, {}), theirs.get(name, {})
        times = [own.get("median_ms"), peer.get("flash_ms"), peer.get("cudnn_ms")]
        cells = [name, *map(cell, times), cell(times[1], times[0])]
        cells += [cell(own.get("gflops"), 1000), cell(own.get("gbytes_per_s"), bandwidth)]
        rows.append(f"| {' | '.join(cells)} |")
    return rows


def report(steps: list[Step], speeds: list[str], emulated: bool) -> str:
    lines = ["# Heedful on a GPU host (report format 1)\n"]
    if emulated:
        lines.append("**A rehearsal on software stand-ins: no figure here is a GPU's.**\n")
    lines += ["| Step | Result | Seconds |", "|---|---|---|"]
    lines += [f"| {step.name} | {step.verdict} | {step.seconds:.0f} |" for step in steps]
    lines += ["\n## Speed\n", *speeds]
    lines += [f"\n## {s.name}\n\n```\n{s.output[-20000:].strip()}\n```" for s in steps if s.output]
    return "\n".join(lines) + "\n"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out-dir", type=Path, default=Path("heedful-report"))
    out: Path = parser.parse_args().out_dir
    out.mkdir(parents=True, exist_ok=True)
    prepare_environment()

    devices = run("devices", [HEEDFUL, "devices", "--json"], DEVICES_LIMIT)
    emulated = any(d["device"] == "cuda" and d.get("emulated") for d in devices.json_lines())
    checks = run_checks(emulated, out)

    shapes, path = workloads(emulated), out / "workloads.json"
    path.write_text(json.dumps(shapes))
    ours = run("bench", [HEEDFUL, "bench", str(path), "--device", "cuda", "--json"], BENCH_LIMIT)
    peer = [sys.executable, str(HERE / "torch_peer.py"), str(path), "cpu" if emulated else "cuda"]
    torch = run("PyTorch", peer, TORCH_LIMIT)

    steps = [devices, *checks, ours, torch]
    speeds = speed_table([shape["name"] for shape in shapes], ours, torch)
    unfinished = out / "report.md.part"
    unfinished.write_text(report(steps, speeds, emulated))
    print(f"The report is {unfinished.replace(out / 'report.md')}")
    return int(any(step.verdict.startswith("FAILED") for step in steps))


if __name__ == "__main__":
    sys.exit(main())
