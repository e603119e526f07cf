"""Draws the output of `aotpress bench --request --json`: python chart.py FIGURES.json CHART.svg"""

import json
import sys
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt

COLOURS = {"text encoders": "#f59e0b", "denoiser": "#4f46e5", "VAE": "#10b981", "the rest": "#9ca3af"}


def by_part(row: dict[str, Any]) -> dict[str, float]:
    seconds = dict.fromkeys(COLOURS, 0.0)
    for name, each in row["request_parts"].items():
        seconds["VAE" if "vae" in name else "text encoders" if "encoder" in name else "denoiser"] += each
    return seconds | {"the rest": row["request_seconds"] - sum(seconds.values())}


def main(figures: Path, chart: Path) -> None:
    rows = [row for row in json.loads(figures.read_text()) if row.get("request_seconds")]
    names = list(dict.fromkeys(row["name"] for row in rows))
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "aotpress", "font.size": 9})
    size = (7, 0.7 + 1.6 * len(names))
    figure, panels = plt.subplots(len(names), squeeze=False, figsize=size, layout="constrained")

    for (panel,), name in zip(panels, names, strict=True):
        ours = [row for row in rows if row["name"] == name]
        starts = [0.0] * len(ours)
        for part, colour in COLOURS.items():
            widths = [by_part(row)[part] for row in ours]
            bars = panel.barh(
                [row["contender"] for row in ours], widths, left=starts, color=colour, label=part
            )
            starts = [start + width for start, width in zip(starts, widths, strict=True)]
        panel.bar_label(bars, [f"{row['request_speedup']:.2f}x" for row in ours], padding=3)
        panel.set_xlim(0, 1.1 * max(starts))
        panel.set_title(name, loc="left", fontweight="bold")
        panel.invert_yaxis()
        panel.spines[["top", "right"]].set_visible(False)

    figure.legend(*panel.get_legend_handles_labels(), loc="outside upper right", ncols=4, frameon=False)
    figure.supxlabel(f"Seconds of a whole request, on {rows[0]['hardware']}", fontsize=9)
    figure.savefig(chart, metadata={"Date": None})


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
