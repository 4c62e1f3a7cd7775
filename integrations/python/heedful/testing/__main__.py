"""Checks an attention function against case files. help(heedful.testing) gives its signature."""

import argparse
import runpy
import subprocess
import sys
import tempfile
from pathlib import Path

from . import check

FAILED, BAD_INPUT = 1, 2


def main() -> int:
    parser = argparse.ArgumentParser("python -m heedful.testing", description=__doc__)
    add = parser.add_argument
    add("function", metavar="FILE.py:NAME")
    add("cases", nargs="*", type=Path, help="files or folders (default: the conformance suite)")
    add("--heedful", default="heedful", metavar="PATH", help="the command that draws the suite")
    add("--device", default="cpu", help="where the function's tensors are (default: cpu)")
    add("--zero-unseen", action="store_true", help="zeros, not NaN, in keys that no query sees")
    options = parser.parse_args()
    file, _, name = options.function.rpartition(":")
    if not Path(file).is_file():
        parser.error(f"{options.function} must be a file that exists, a colon and a name")
    sys.path.insert(0, str(Path(file).parent))
    if not callable(function := runpy.run_path(file).get(name)):
        parser.error(f"{file} has no function {name}")

    with tempfile.TemporaryDirectory() as drawn:
        try:
            if not options.cases:
                draw = [options.heedful, "verify", "--waive", "real-sizes", "--save-cases", drawn]
                subprocess.run(draw, check=True, stdout=subprocess.DEVNULL)
            cases = options.cases or [drawn]
            report = check(function, *cases, device=options.device, zero_unseen=options.zero_unseen)
        except (OSError, TypeError, ValueError, subprocess.CalledProcessError) as error:
            print(f"error: {error}", file=sys.stderr)
            return BAD_INPUT
    print(report)
    return 0 if report.ok else FAILED


if __name__ == "__main__":
    sys.exit(main())
