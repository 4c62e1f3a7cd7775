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
import zipfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import workloads

HERE = Path(__file__).resolve().parent
HEEDFUL, TESTS = str(HERE / "heedful"), str(HERE / "cuda-tests")
# Seconds. The checks run side by side and each benchmark alone, so with two of wgpu's these add up
# to 460.
DEVICES_LIMIT, CHECKS_LIMIT, BENCH_LIMIT, TORCH_LIMIT, WGPU_LIMIT = 10, 200, 130, 70, 25
# The exit code of a step that lacks what it needs.
COULD_NOT_RUN = 77


@dataclass
class Outcome:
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

    def by_name(self) -> dict[str, dict[str, Any]]:
        return {line["name"]: line for line in self.json_lines() if "name" in line}


def run(name: str, command: list[str], limit: int) -> Outcome:
    start = time.monotonic()
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        try:
            child = subprocess.Popen(command, stdout=log, stderr=log, start_new_session=True)
            code = child.wait(limit)
            verdicts = {0: "passed", COULD_NOT_RUN: "not run: see its output"}
            verdict = verdicts.get(code, f"FAILED with exit code {code}")
        except subprocess.TimeoutExpired:
            os.killpg(child.pid, signal.SIGKILL)
            verdict = f"FAILED to finish in {limit} s"
        except OSError as error:
            verdict = f"FAILED to start: {error}"
        log.seek(0)
        print(f"{name}: {verdict}", flush=True)
        return Outcome(name, verdict, time.monotonic() - start, log.read())


def prepare_environment(scratch: Path) -> None:
    """Shows Python the wheel, Heedful the NVRTC of PyTorch's wheels, and wgpu the GPU."""
    for wheel in HERE.glob("*.whl"):
        with zipfile.ZipFile(wheel) as archive:
            archive.extractall(scratch)
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(scratch), *sys.path]))
    os.environ["HEEDFUL_REQUIRE_DEVICES"] = "1"
    folders = [os.environ.get("LD_LIBRARY_PATH"), str(HERE / "vulkan")]
    os.environ["LD_LIBRARY_PATH"] = os.pathsep.join(filter(None, folders))
    # A container is often given NVIDIA's Vulkan driver without the file that names it.
    manifest = scratch / "nvidia_icd.json"
    driver = {"library_path": "libEGL_nvidia.so.0", "api_version": "1.3.0"}
    manifest.write_text(json.dumps({"file_format_version": "1.0.1", "ICD": driver}))
    os.environ.setdefault("VK_ADD_DRIVER_FILES", str(manifest))


def bench(shapes: Path, device: str) -> list[str]:
    return [HEEDFUL, "bench", str(shapes), "--device", device, "--seconds", "0.2", "--json"]


def run_checks(emulated: bool, failures: Path, benches: dict[str, list[str]]) -> list[Outcome]:
    # Sixteen specs meet every feature of attention, and one case in eight is of linear attention.
    in_full = ["--cases", "146", "--cases-per-spec", "8", "--strict"]
    cases = ["--cases", "8", "--waive", "real-sizes"] if emulated else in_full
    verify = [HEEDFUL, "verify", *cases, "--out-dir", str(failures)]
    commands = {
        "primitives against the PTX ISA": [TESTS, "primitives::"],
        "the device": [TESTS, "device::", "--test-threads", "1"],
        "graph replay": [TESTS, "graphs::", "--test-threads", "1"],
        "head sizes, tiles and layouts": [TESTS, "attention::", "--skip", "the_suite_passes"],
        "quantized formats": [TESTS, "formats::"],
        "long sums and invariance": [TESTS, "long_sums::"],
        "the delta rule and its convolution": [TESTS, "recurrent::"],
        # These also leave the benchmarks' programs in the disk caches.
        **{f"the workloads on {name}": command for name, command in benches.items()},
        "verify on cuda": [*verify, "--device", "cuda"],
        "verify on wgpu": [*verify, "--device", "wgpu"],
        "PyTorch's CUDA tensors": [sys.executable, str(HERE / "cuda_checks.py")],
    }
    skipped = []
    sanitizer = shutil.which("compute-sanitizer", path=f"{os.environ['PATH']}:/usr/local/cuda/bin")
    if sanitizer and not emulated:
        for tool in ("memcheck", "racecheck", "synccheck"):
            options = ["--tool", tool, "--error-exitcode", "1"]
            for test in ("neither_layout", "agree_with_the_cpu"):
                commands[f"compute-sanitizer {tool}: {test}"] = [sanitizer, *options, TESTS, test]
    else:
        skipped.append(Outcome("compute-sanitizer", "not run: it needs the CUDA toolkit and a GPU"))
    with ThreadPoolExecutor(len(commands)) as pool:
        started = [pool.submit(run, *named, CHECKS_LIMIT) for named in commands.items()]
    return [future.result() for future in started] + skipped


def cell(value: float | None, divisor: float | None = 1.0) -> str:
    return f"{value / divisor:.3g}" if value and divisor else "-"


def speed_table(names: list[str], ours: Outcome, torch: Outcome) -> list[str]:
    mine, theirs = ours.by_name(), torch.by_name()
    bandwidth = theirs.get("copy", {}).get("gbytes_per_s")
    rows = [
        f"A copy moves {cell(bandwidth, 1000)} TB/s.",
        f"Times are medians in ms a layer, from graphs of {workloads.LAYERS} layers on both sides.",
        "A speed-up above 1 means that Heedful is faster.\n",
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


def wgpu_table(devices: Outcome, default: Outcome, plain: Outcome) -> list[str]:
    adapter = next((line for line in devices.json_lines() if line["device"] == "wgpu"), {})
    matrices = adapter.get("details", {}).get("matrices", "unknown")
    rows = [
        f"\nOn wgpu, with planning. Its matrices: {matrices}.\n",
        "| Workload | TFLOP/s | GB/s | Speed-up on the plain kernel |",
        "|---|---|---|---|",
    ]
    for name, line in default.by_name().items():
        rate, without = line.get("gflops"), plain.by_name().get(name, {}).get("gflops")
        cells = [name, cell(rate, 1000), cell(line.get("gbytes_per_s")), cell(rate, without)]
        rows.append(f"| {' | '.join(cells)} |")
    return rows


def report(steps: list[Outcome], speeds: list[str], emulated: bool) -> str:
    lines = ["# Heedful on a GPU host (report format 2)\n"]
    if emulated:
        lines.append("**A rehearsal on software stand-ins: no figure here is a GPU's.**\n")
    lines += ["| Step | Result | Seconds |", "|---|---|---|"]
    lines += [f"| {step.name} | {step.verdict} | {step.seconds:.0f} |" for step in steps]
    lines += ["\n## Speed\n", *speeds]
    lines += [f"\n## {s.name}\n\n```\n{s.output[-20000:].strip()}\n```" for s in steps if s.output]
    return "\n".join(lines) + "\n"


def run_all(out: Path) -> int:
    def saved(name: str, shapes: list[workloads.Workload]) -> Path:
        (out / name).write_text(json.dumps(shapes))
        return out / name

    devices = run("devices", [HEEDFUL, "devices", "--json"], DEVICES_LIMIT)
    emulated = any(d["device"] == "cuda" and d.get("emulated") for d in devices.json_lines())
    dense, linear = workloads.dense(emulated), workloads.linear(emulated)
    shapes = dense + workloads.sparse_and_quantized(emulated) + linear
    path = saved("workloads.json", shapes)
    prefills = workloads.prefills_for_wgpu(emulated)
    plainly = ["env", "HEEDFUL_WGPU=no-matrices"]
    benches = {
        "cuda": bench(path, "cuda"),
        "wgpu": bench(saved("wgpu.json", prefills + linear), "wgpu"),
        "wgpu without matrices": [*plainly, *bench(saved("plain.json", prefills), "wgpu")],
    }
    checks = run_checks(emulated, out, benches)

    ours = run("Heedful's graphs", ["env", f"HEEDFUL_CUDA_TIME={path}", TESTS], BENCH_LIMIT)
    peer = [sys.executable, str(HERE / "torch_peer.py"), str(saved("dense.json", dense))]
    torch = run("PyTorch's graphs", [*peer, "cpu" if emulated else "cuda"], TORCH_LIMIT)

    wgpu, plain = (run(x, benches[x], WGPU_LIMIT) for x in ("wgpu", "wgpu without matrices"))

    steps = [devices, *checks, ours, torch, wgpu, plain]
    speeds = speed_table([shape["name"] for shape in shapes], ours, torch)
    speeds += wgpu_table(devices, wgpu, plain)
    unfinished = out / "report.md.part"
    unfinished.write_text(report(steps, speeds, emulated))
    print(f"The report is {unfinished.replace(out / 'report.md')}")
    return int(any(step.verdict.startswith("FAILED") for step in steps))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out-dir", type=Path, default=Path("heedful-report"))
    out: Path = parser.parse_args().out_dir
    out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        prepare_environment(Path(scratch))
        return run_all(out)


if __name__ == "__main__":
    sys.exit(main())
