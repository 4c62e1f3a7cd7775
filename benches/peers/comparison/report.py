"""Results as a Markdown table, which also reads well in a terminal, or as JSON lines."""

import json
import math

from .peers import PEERS
from .results import Results, Row, geometric_mean


def progress(row: Row) -> str:
    ours, best = _milliseconds(row.heedful_ms), row.fastest
    theirs = f"{PEERS[best.peer]} ({best.form}) {_milliseconds(best.ms)} ms"
    return f"{row.name}: {row.ratio:.2f}x; Heedful {ours} ms, {theirs}"


def table(results: Results) -> str:
    peers = list(results.versions)
    huge = ["In huge pages"] if any(row.in_huge_pages_ms for row in results.rows) else []
    lines = [["Workload", "Heedful", *(PEERS[peer] for peer in peers), "Lead", *huge]]
    for group, rows in results.groups().items():
        for row in rows:
            times = [row.heedful_ms, *map(row.peer_ms, peers)]
            aside = [_milliseconds(min(row.in_huge_pages_ms, default=None)) for _ in huge]
            lines.append([row.name, *map(_milliseconds, times), f"{row.ratio:.2f}x", *aside])
        blanks = [""] * (1 + len(peers))
        mean = f"{geometric_mean(rows):.2f}x"
        lines.append([f"Geometric mean, {group}", *blanks, mean, *[""] * len(huge)])

    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * widths[0], *("-" * (width - 1) + ":" for width in widths[1:])])
    aligned = [
        [first.ljust(widths[0]), *map(str.rjust, rest, widths[1:])] for first, *rest in lines
    ]
    versions = ", ".join(f"{PEERS[peer]} {version}" for peer, version in results.versions.items())
    return "\n".join(
        [
            f"{results.machine}. {versions}. {results.pages}.",
            (
                f"Milliseconds a layer, best median of {results.rounds} rounds. "
                "The lead is the fastest peer's time over Heedful's.\n"
            ),
            *(f"| {' | '.join(cells)} |" for cells in aligned),
        ]
    )


def json_lines(results: Results) -> str:
    """An object for each workload, and after each file's workloads one with their mean."""
    objects: list[dict[str, object]] = []
    for group, rows in results.groups().items():
        objects += [
            {
                "name": row.name,
                "heedful_ms": row.heedful_ms,
                "heedful_in_huge_pages_ms": min(row.in_huge_pages_ms, default=None),
                "peers_ms": {peer: row.peer_ms(peer) for peer in results.versions},
                "fastest_peer": row.fastest.peer,
                "fastest_form": row.fastest.form,
                "ratio": row.ratio,
            }
            for row in rows
        ]
        lowest = min(row.ratio for row in rows)
        objects.append({"group": group, "geometric_mean": geometric_mean(rows), "lowest": lowest})
    return "\n".join(map(json.dumps, objects))


def _milliseconds(ms: float | None) -> str:
    """At least three significant digits."""
    return "-" if ms is None else f"{ms:.{max(0, 2 - math.floor(math.log10(ms)))}f}"
