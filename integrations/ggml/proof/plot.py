"""Tokens a second against context, with a panel for prompts and one for generation."""

from itertools import cycle
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

# Tokens a second by cache, phase, depth and whether the plug-in was on.
Speeds = dict[tuple[str, str, int, bool], float]

_ENGINES = [(True, "with Heedful", "#1f68ba"), (False, "llama.cpp alone", "#6a717d")]


def draw(speeds: Speeds, title: str, path: Path) -> None:
    figure = Figure(figsize=(9, 3.4), layout="constrained")
    figure.suptitle(title, fontweight="bold")
    caches, depths = sorted({key[0] for key in speeds}), sorted({key[2] for key in speeds})
    for axes, phase in zip(figure.subplots(1, 2), ("prompt", "generation"), strict=True):
        for is_on, engine, colour in _ENGINES:
            for cache, style in zip(caches, cycle(["o-", "s--", "^:"])):
                line = [speeds[cache, phase, depth, is_on] for depth in depths]
                axes.plot(depths, line, style, color=colour, ms=4, label=f"{engine}, {cache} cache")
        axes.set(title=phase.capitalize(), xlabel="Tokens of context", ylabel="Tokens a second")
        axes.set(xticks=depths, ylim=(0, None))
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(axis="y", alpha=0.3)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=4)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "heedful"}):
        figure.savefig(path, metadata={"Date": None})
