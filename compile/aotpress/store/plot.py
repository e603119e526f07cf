"""The plans that a tuned build tried, as speed against quality. The card and the page show it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple
from xml.etree.ElementTree import Element, SubElement, tostring

from ..format.tuning import Tuning

FILE = "tuning.svg"

_WIDTH, _HEIGHT = 640, 340
_IDENTICAL = 60
"""A higher PSNR is drawn as this one."""
_MET, _MISSED, _CHOSEN, _INK, _GRID = "#2563eb", "#6b7280", "#ea580c", "#374151", "#e5e7eb"


class _Axis(NamedTuple):
    ticks: list[float]
    start: int
    end: int

    @classmethod
    def around(cls, values: Sequence[float], start: int, end: int) -> _Axis:
        low, high = min(values), max(values)
        margin = max(high - low, high / 10) / 20
        rough = (high - low + 2 * margin) / 7
        unit = 10.0 ** math.floor(math.log10(rough))
        step = next(each * unit for each in (1, 2, 5, 10) if each * unit >= rough)
        counts = range(math.floor((low - margin) / step), math.ceil((high + margin) / step) + 1)
        return cls([round(count * step, 6) for count in counts], start, end)

    def at(self, value: float) -> float:
        share = (value - self.ticks[0]) / (self.ticks[-1] - self.ticks[0])
        return round(self.start + share * (self.end - self.start), 1)


def speed_against_quality(tuning: Tuning) -> str:
    """An SVG picture. Its points are numbered in the order of the trials."""
    psnrs = [
        _IDENTICAL if (psnr := each.quality.psnr) is None else min(psnr, _IDENTICAL) for each in tuning.trials
    ]
    bound = tuning.bound.psnr and min(tuning.bound.psnr, _IDENTICAL)
    x = _Axis.around([1, *(each.speedup for each in tuning.trials)], 56, _WIDTH - 20)
    y = _Axis.around([*psnrs, *filter(None, [bound])], _HEIGHT - 48, 40)
    svg = Element("svg", xmlns="http://www.w3.org/2000/svg", viewBox=f"0 0 {_WIDTH} {_HEIGHT}", role="img")
    svg.attrib |= {
        "width": str(_WIDTH),
        "font-family": "sans-serif",
        "font-size": "13",
        "text-anchor": "middle",
    }

    def add(tag: str, text: str | None = None, **attributes: object) -> Element:
        child = SubElement(svg, tag, {key.replace("_", "-"): str(each) for key, each in attributes.items()})
        child.text = text
        return child

    add("title", "Speed against quality, for the plans that were tried")
    add("rect", width=_WIDTH, height=_HEIGHT, rx=8, fill="white")
    for tick in x.ticks:
        add("path", d=f"M{x.at(tick)} {y.start}V{y.end}", stroke=_GRID)
        add("text", f"{tick:g}x", x=x.at(tick), y=y.start + 17, fill=_INK)
    for tick in y.ticks:
        add("path", d=f"M{x.start} {y.at(tick)}H{x.end}", stroke=_GRID)
        add("text", f"{tick:g}", x=x.start - 16, y=y.at(tick) + 4, fill=_INK)
    add("text", "Speed of a request over eager", x=_WIDTH / 2, y=_HEIGHT - 10, fill=_INK)
    add(
        "text",
        "PSNR of the worst sample, dB" + f" (up to {_IDENTICAL})" * (_IDENTICAL in psnrs),
        transform=f"translate(16 {_HEIGHT / 2})rotate(-90)",
        fill=_INK,
    )
    if bound:
        add("path", d=f"M{x.start} {y.at(bound)}H{x.end}", stroke=_INK, stroke_dasharray="5 4")
    legend = ((_CHOSEN, "Published"), (_MET, "Within the bound"), (_MISSED, f"Below {tuning.bound}"))
    for left, (colour, label) in zip((62, 165, 310), legend, strict=True):
        add("circle", cx=left, cy=20, r=5, fill=colour)
        add("text", label, x=left + 10, y=24, fill=_INK, text_anchor="start")
    points = enumerate(zip(tuning.trials, psnrs, strict=True), 1)
    for number, (trial, psnr) in sorted(points, key=lambda each: each[1][0] == tuning.chosen):
        colour = (
            _CHOSEN
            if trial == tuning.chosen
            else _MISSED
            if trial.quality.used_of(tuning.bound) > 1
            else _MET
        )
        point = add("circle", cx=x.at(trial.speedup), cy=y.at(psnr), r=9, fill=colour, stroke="white")
        SubElement(point, "title").text = f"{trial.label}: {trial.speedup:.2f}x, {trial.quality}"
        add(
            "text",
            str(number),
            x=x.at(trial.speedup),
            y=y.at(psnr) + 4,
            fill="white",
            font_size=11,
            pointer_events="none",
        )
    return tostring(svg, encoding="unicode")
