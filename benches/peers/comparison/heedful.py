"""Our side of the comparison: the `heedful` command, as any user would call it."""

import json
import subprocess
from dataclasses import dataclass
from pathlib import Path

from . import huge_pages


@dataclass(frozen=True)
class Measurement:
    median_ms: float
    operations: int


@dataclass
class Heedful:
    binary: Path
    threads: int
    machine: str = ""
    """The CPU, its SIMD level and the threads, once something has been timed."""

    def bench(self, file: Path, name: str, seconds: float, huge: bool = False) -> Measurement:
        """Checks and times one workload, with shuffled pages and with planning included."""
        arguments = [str(file), f"--only={name}", f"--seconds={seconds}", "--no-ceilings"]
        # A workload brings along the one that it stands beside.
        lines = map(json.loads, self._call("bench", *arguments, huge=huge).splitlines())
        line = next(line for line in lines if line["name"] == name)
        self.machine = line["machine"]
        return Measurement(line["median_ms"], line["operations"])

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
