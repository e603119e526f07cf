"""Draws the output of `aotpress bench --json`: python chart.py FIGURES.json CHART.svg"""

import json
import sys
from pathlib import Path

import matplotlib.pyplot as plt


def main(figures: Path, chart: Path) -> None:
    rows = [row for row in json.loads(figures.read_text()) if row.get("ms") and row["contender"] != "eager"]
    names = list(dict.fromkeys(row["name"] for row in rows))
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "aotpress", "font.size": 9})
    figure, panels = plt.subplots(len(names), sharex=True, squeeze=False, figsize=(7, 1.6 * len(names)))

    for (panel,), name in zip(panels, names, strict=True):
        ours = [row for row in rows if row["name"] == name]
        contenders = [row["contender"] for row in ours]
        colours = ["#4f46e5" if each.startswith("aotpress") else "#9ca3af" for each in contenders]
        bars = panel.barh(contenders, [row["speedup"] for row in ours], color=colours)
        panel.bar_label(bars, fmt="%.2fx", padding=3)
        panel.axvline(1, color="black", linewidth=0.6)
        panel.set_title(name, loc="left", fontweight="bold")
        panel.invert_yaxis()
        panel.spines[["top", "right"]].set_visible(False)

    figure.supxlabel(f"Speed-up of one step over eager, on {rows[0]['hardware']}", fontsize=9)
    figure.tight_layout()
    figure.savefig(chart, metadata={"Date": None})


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
