"""Draws the times of optimizer steps as bars."""

from __future__ import annotations

import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path

from matplotlib.figure import Figure


def draw(cases: Mapping[str, Mapping[str, Sequence[float]]], machine: str, path: Path) -> None:
    """A panel a case, each on a scale of its own."""
    heights = [len(times) + 1 for times in cases.values()]
    figure = Figure(figsize=(8, 0.3 * sum(heights) + 1), layout="constrained")
    panels = figure.subplots(len(cases), squeeze=False, height_ratios=heights)[:, 0]
    for axes, (title, times) in zip(panels, cases.items(), strict=True):
        medians = [statistics.median(values) for values in times.values()]
        colours = ["tab:blue" if name.startswith("ours") else "silver" for name in times]
        axes.bar_label(axes.barh(list(times), medians, color=colours), fmt="%.1f", padding=3)
        axes.set_title(title, loc="left", fontsize="medium")
        axes.set(xticks=[], xlim=(0, 1.12 * max(medians)))
        axes.invert_yaxis()
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.suptitle(f"Milliseconds a step: {machine}", fontsize="medium")
    figure.savefig(path, dpi=90)
