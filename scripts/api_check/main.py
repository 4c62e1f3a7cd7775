"""Compares a checkout's facts with those of the release."""

import argparse
import json
import subprocess
import sys
from pathlib import Path

from . import cli, python, rust

RELEASED = Path(__file__).with_name("released.txt")
PARTS = ("rust", "python", "cli")


def main() -> int:
    parser = argparse.ArgumentParser(description=sys.modules["__main__"].__doc__)
    add = parser.add_argument
    add("--only", action="append", choices=PARTS, help="just this part; may be repeated")
    add("--checkout", type=Path, default=Path(__file__).parents[2], help="default: this one")
    add("--heedful", type=Path, metavar="PATH", help="its binary, instead of building one")
    add("--record", action="store_true", help="make the checkout's facts those of the release")
    args = parser.parse_args()
    if args.record and args.only:
        parser.error("--record writes every part, so it cannot take --only")

    parts = args.only or PARTS
    try:
        facts = {f"{part} {fact}" for part in parts for fact in _facts(part, args)}
    except (subprocess.CalledProcessError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    if args.record:
        RELEASED.write_text("".join(f"{fact}\n" for fact in sorted(facts)))
        return 0

    promised = [fact for fact in RELEASED.read_text().splitlines() if fact.split()[0] in parts]
    broken = [fact for fact in promised if fact not in facts]
    new = sorted(facts.difference(promised))
    for fact in broken:
        subject = fact.partition(" = ")[0] + " = "
        successors = [other for other in new if other.startswith(subject)]
        print(f"was: {fact}", *(f"now: {other}" for other in successors or ["gone"]), sep="\n")
    print(f"{len(promised) - len(broken)} of the release's {len(promised)} facts still hold")
    return 1 if broken else 0


def _facts(part: str, args: argparse.Namespace) -> set[str]:
    checkout = args.checkout.resolve()
    if part == "rust":
        return rust.facts(checkout)
    if part == "python":
        return python.facts(checkout / "integrations" / "python" / "heedful")
    return cli.facts(args.heedful.resolve() if args.heedful else _build(checkout))


def _build(checkout: Path) -> Path:
    command = "cargo build --locked -p heedful-cli --message-format json-render-diagnostics"
    built = subprocess.run(command.split(), cwd=checkout, check=True, stdout=subprocess.PIPE)
    messages = map(json.loads, built.stdout.splitlines())
    return Path(next(message["executable"] for message in messages if message.get("executable")))
