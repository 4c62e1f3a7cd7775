"""Our side of the comparison: the `heedful` command, as any user would call it."""

import json
import subprocess
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from . import huge_pages
from .workload import Workload


@dataclass
class Heedful:
    binary: Path
    threads: int
    machine: str = ""
    """The CPU, its SIMD level and the threads, once something has been timed."""

    def describe(self, file: Path) -> list[Workload]:
        """The workloads of a file, which Heedful checks."""
        lines = self._call("bench", str(file), "--dry-run").splitlines()
        return [Workload(file=file, **json.loads(line)) for line in lines]

    def save_case(self, workload: Workload, folder: Path) -> Path:
        """Writes one layer's inputs, and gives their file."""
        return Path(self._bench(workload, f"--save-cases={folder}")["case"])

    def time(self, workload: Workload, seconds: float, huge: bool = False) -> float:
        """Milliseconds a layer, with shuffled pages and with planning included."""
        row = self._bench(workload, f"--seconds={seconds}", "--no-ceilings", huge=huge)
        self.machine = row["machine"]
        return float(row["median_ms"])

    def _bench(self, workload: Workload, *flags: str, huge: bool = False) -> dict[str, Any]:
        printed = self._call(
            "bench", str(workload.file), f"--only={workload.name}", *flags, huge=huge
        )
        # A workload brings along the one that it stands beside.
        rows: list[dict[str, Any]] = list(map(json.loads, printed.splitlines()))
        return next(row for row in rows if row["name"] == workload.name)

    def run(self, case: Path, out_dir: Path) -> Path:
        """Runs a case file, and gives the file that holds its result."""
        self._call("run", str(case), "--out-dir", str(out_dir))
        return out_dir / case.name

    def _call(self, *arguments: str, huge: bool = False) -> bytes:
        command = [str(self.binary.absolute()), *arguments, f"--threads={self.threads}", "--json"]
        huge_pages.allow(huge)
        try:
            return subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout
        finally:
            huge_pages.allow(False)
