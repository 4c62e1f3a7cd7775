#!/usr/bin/env python3
"""Compares Heedful's CPU attention with PyTorch, ggml, ONNX Runtime, OpenVINO and others.

The first run installs the peers outside the checkout, and builds Heedful and candle.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from comparison import ComparisonError, chart, huge_pages, install, report
from comparison.heedful import Heedful
from comparison.peers import FUNCTION_VARIABLE, INSTALLED, LIBRARIES, serves
from comparison.results import Results
from comparison.workload import Kind, Workload

FAILED, BAD_INPUT, INTERRUPTED = 1, 2, 130


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"is {text}, but must be at least 1")
    return int(text)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("files", nargs="*", type=Path, metavar="WORKLOADS.json", help="default: those that ship")
    add("--only", action="append", metavar="NAME", help="just this workload; may be repeated")
    add("--peer", action="append", choices=LIBRARIES, help="just this peer; may be repeated")
    add("--function", metavar="FILE.py:NAME", help="also time a function: docs/python-kernels.md")
    add("--threads", type=positive, default=2, metavar="N", help="for every side (default: 2)")
    add("--rounds", type=positive, default=3, metavar="N", help="turns for each side (default: 3)")
    add("--seconds", type=float, default=0.4, metavar="S", help="length of a turn (default: 0.4)")
    add("--huge-pages-too", action="store_true", help="also time Heedful in huge pages, apart")
    add("--json", action="store_true", help="print JSON instead of a table")
    add("--save", type=Path, metavar="FILE.json", help="keep the results, after every workload")
    add("--load", type=Path, metavar="FILE.json", help="report saved results; measure nothing")
    add("--plot", type=Path, metavar="FILE.svg", help="draw the ratios as a bar chart")
    add("--python", type=Path, metavar="PATH", help="an interpreter that has the peers already")
    add("--heedful", type=Path, metavar="PATH", help="a heedful binary, instead of building one")
    add("--among-peers", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    for path in (args.save, args.plot):
        if path and (path.is_dir() or not path.parent.is_dir()):
            parser.error(f"{path} must be a file in a folder that exists")
    if args.function and not Path(args.function.rpartition(":")[0]).is_file():
        parser.error(f"--function is {args.function}, but must be a file, a colon and a name")
    return args


def choose_workloads(
    heedful: Heedful, files: list[Path], only: list[str] | None, peers: list[str]
) -> list[Workload]:
    """One that cannot be compared is an error if it was asked for by name, and else is noted."""
    paths = files or install.WORKLOAD_FILES + install.FEATURE_FILES
    listed = [workload for path in paths for workload in heedful.describe(path)]
    if not files:
        listed = list(filter(is_default, listed))
    names = [workload.name for workload in listed]
    for name in set(only or ()) - set(names):
        raise ComparisonError(f"--only is {name!r}, but must be one of {', '.join(names)}")
    chosen = []
    for workload in (each for each in listed if not only or each.name in only):
        if not (why := why_not(workload, peers)):
            chosen.append(workload)
        elif only:
            raise ComparisonError(f"{workload.file}: workload {workload.name!r} {why}")
        else:
            print(f"{workload.name}: left out, since it {why}", file=sys.stderr)
    if not chosen:
        raise ComparisonError("no workload can be compared")
    return chosen


def is_default(workload: Workload) -> bool:
    is_feature = workload.kind is not Kind.DENSE and not workload.obstacle()
    return is_feature or workload.file in install.WORKLOAD_FILES


def why_not(workload: Workload, peers: list[str]) -> str | None:
    if key := workload.obstacle():
        return f"has {key}, which cannot be compared"
    if not any(serves(peer, workload.kind) for peer in peers):
        return f"is {workload.kind.name.lower()}, which none of the chosen peers serves"
    return None


def measure(args: argparse.Namespace) -> Results:
    if not args.among_peers:
        python = args.python or install.environment()
        os.execvp(python, [python, __file__, *sys.argv[1:], "--among-peers"])

    # Only now are the peers' packages there to import.
    from comparison.contest import Contest

    huge_pages.allow(False)
    peers = list(dict.fromkeys(args.peer or INSTALLED))
    if args.function:
        os.environ[FUNCTION_VARIABLE] = args.function
        peers.append("function")
    heedful = Heedful(args.heedful or install.build_heedful(), args.threads)
    workloads = choose_workloads(heedful, args.files, args.only, peers)
    peers = [peer for peer in peers if any(serves(peer, each.kind) for each in workloads)]
    if "candle" in peers:
        install.build_candle()
    with (
        tempfile.TemporaryDirectory() as scratch,
        Contest(heedful, peers, Path(scratch), args.rounds, args.seconds) as contest,
    ):
        versions, rows = contest.versions(), []
        for workload in workloads:
            rows.append(contest.hold(workload, args.huge_pages_too))
            results = Results(heedful.machine, versions, args.rounds, rows, same_page_size=True)
            print(report.progress(results.rows[-1]), file=sys.stderr)
            if args.save:
                results.save(args.save)
    return results


def main() -> int:
    args = parse_arguments()
    try:
        results = Results.load(args.load) if args.load else measure(args)
        print(report.json_lines(results) if args.json else report.table(results))
        if args.plot:
            chart.draw(results, args.plot)
    except subprocess.CalledProcessError as error:
        print(f"error: {error.cmd[0]} failed", file=sys.stderr)
        return max(error.returncode, FAILED)
    except (ComparisonError, ImportError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return BAD_INPUT
    except KeyboardInterrupt:
        return INTERRUPTED
    return 0


if __name__ == "__main__":
    sys.exit(main())
