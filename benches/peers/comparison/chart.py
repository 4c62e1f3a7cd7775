"""A bar chart of Heedful's lead, as an SVG file with a panel for each workloads file."""

from collections.abc import Iterator
from html import escape
from itertools import accumulate
from pathlib import Path

from .peers import PEERS
from .results import Results, Row, geometric_mean, write_atomically

_MARGIN, _HEADER, _ROW, _COLUMNS = 20, 108, 22, 2
_NAME_WIDTH, _BAR_WIDTH, _LABEL_WIDTH = 165, 190, 140
_PANEL_WIDTH = _NAME_WIDTH + _BAR_WIDTH + _LABEL_WIDTH
_INK, _FAINT, _WIN, _LOSS = "#282c34", "#6a717d", "#1f68ba", "#c8521a"


def draw(results: Results, path: Path) -> None:
    groups = results.groups()
    lengths = list(map(len, groups.values()))
    lines = [lengths[first : first + _COLUMNS] for first in range(0, len(lengths), _COLUMNS)]
    tops = [0, *accumulate(_ROW * (3 + max(line)) for line in lines)]
    width = 2 * _MARGIN + _PANEL_WIDTH * len(lines[0])
    height = _HEADER + tops[-1] - 2 * _ROW + _MARGIN
    scale = _BAR_WIDTH / max(1, *(row.ratio for row in results.rows))
    title = "Heedful's speed over the fastest peer"
    peers = ", ".join(PEERS[peer] for peer in results.versions)
    parts = [
        (
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
            f'viewBox="0 0 {width} {height}" font-family="sans-serif" font-size="12">'
        ),
        f'<rect width="{width}" height="{height}" fill="white"/>',
        _text(_MARGIN, 28, title, extra='font-size="16" font-weight="bold"'),
        _text(_MARGIN, 48, f"{results.machine}. {results.pages}.", _FAINT),
        _text(_MARGIN, 64, f"{peers}.", _FAINT),
    ]
    for index, (group, rows) in enumerate(groups.items()):
        line, column = divmod(index, _COLUMNS)
        panel = _panel(_MARGIN + column * _PANEL_WIDTH, group, rows, scale)
        parts += [f'<g transform="translate(0 {tops[line]})">', *panel, "</g>"]
    write_atomically(path, "\n".join([*parts, "</svg>\n"]))


def _panel(left: float, group: str, rows: list[Row], scale: float) -> Iterator[str]:
    heading = f"{group} workloads: geometric mean {geometric_mean(rows):.2f}x"
    yield _text(left, _HEADER - 12, heading, extra='font-size="13" font-weight="bold"')
    zero = left + _NAME_WIDTH
    for index, row in enumerate(rows):
        top, length = _HEADER + index * _ROW, scale * row.ratio
        colour = _WIN if row.ratio >= 1 else _LOSS
        yield _text(zero - 8, top + 12, row.name, extra='text-anchor="end"')
        yield f'<rect x="{zero}" y="{top}" width="{length:.1f}" height="16" fill="{colour}"/>'
        label = zero + max(length, scale) + 6
        yield _text(label, top + 12, f"{row.ratio:.2f}x")
        yield _text(label + 42, top + 12, PEERS[row.fastest.peer], _FAINT)
    level, bottom = zero + scale, _HEADER + len(rows) * _ROW
    yield f'<path d="M{level:.1f} {_HEADER - 4}V{bottom}" stroke="{_INK}" stroke-dasharray="3 2"/>'
    yield _text(level, bottom + 14, "fastest peer", _FAINT, 'text-anchor="middle"')


def _text(x: float, y: float, words: str, colour: str = _INK, extra: str = "") -> str:
    return f'<text x="{x:.1f}" y="{y}" fill="{colour}" {extra}>{escape(words)}</text>'
