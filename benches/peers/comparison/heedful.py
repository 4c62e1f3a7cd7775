"""Our side of the comparison: the `heedful` command, as any user would call it."""

import json
import subprocess
from dataclasses import dataclass
from pathlib import Path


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

    def bench(self, file: Path, name: str, seconds: float) -> Measurement:
        """Checks and times one workload, with shuffled pages and with planning included."""
        arguments = [str(file), f"--only={name}", f"--seconds={seconds}", "--no-ceilings"]
        line = json.loads(self._call("bench", *arguments))
        self.machine = line["machine"]
        return Measurement(line["median_ms"], line["operations"])

    def run(self, case: Path, out_dir: Path) -> Path:
        """Runs a case file, and gives the file that holds its result."""
        self._call("run", str(case), "--out-dir", str(out_dir))
        return out_dir / case.name

    def _call(self, *arguments: str) -> bytes:
        command = [str(self.binary.absolute()), *arguments, f"--threads={self.threads}", "--json"]
        return subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout
