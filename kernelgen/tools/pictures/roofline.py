"""The roofline plot."""

from __future__ import annotations

import textwrap
from collections.abc import Sequence
from itertools import cycle
from typing import Any

from kernelgen.support.extras import library
from kernelgen.tools.pictures.limits import MachineRates, Measurement

_MARKERS, _ROOF_STYLES = "osD^vP*", ("-", "--")
_LABEL_WIDTH, _INCHES_PER_LINE = 90, 0.2


def _label(measurement: Measurement) -> str:
    sizes = f" at {measurement.sizes_text}" if measurement.sizes else ""
    return textwrap.fill(measurement.name + sizes, _LABEL_WIDTH)


def draw(measurements: Sequence[Measurement], limits: MachineRates) -> Any:
    """Return a matplotlib figure with a roof for each dtype, and a point for each kernel whose work was counted.

    The kernels' names and sizes stand in a legend under the axes, where they cannot cover anything.
    """
    points = [
        (_label(each), each.work.operations / each.work.bytes, each.work.operations / each.seconds / 1e9)
        for each in measurements
        if each.work.operations and each.work.bytes
    ]
    legend_lines = len(limits.operations) + sum(1 + label.count("\n") for label, _, _ in points)
    size = 7, 4.2 + _INCHES_PER_LINE * legend_lines
    figure = library("matplotlib.figure").Figure(figsize=size, dpi=130, layout="constrained")
    axes = figure.subplots()
    ridges = {dtype: rate / limits.bandwidth for dtype, rate in limits.operations.items()}
    intensities = [*ridges.values(), *(x for _, x, _ in points)]
    left, right = min(*intensities, 0.25) / 4, max(intensities) * 8
    labels = []
    for (dtype, ridge), style in zip(ridges.items(), cycle(_ROOF_STYLES)):
        peak = limits.operations[dtype] / 1e9
        labels.append(f"limit in {dtype}: {peak:.0f} GFLOP/s, {limits.bandwidth / 1e9:.0f} GB/s")
        axes.loglog([left, ridge, right], [peak * left / ridge, peak, peak], style, color="black")
    for (label, x, y), marker in zip(points, cycle(_MARKERS)):
        labels.append(label)
        axes.plot(x, y, marker)
    axes.set(xlabel="operations for each byte of the arguments", ylabel="GFLOP/s", xlim=(left, right))
    axes.set_title(limits.machine, fontsize=9, parse_math=False)
    for axis in (axes.xaxis, axes.yaxis):
        low, high = axis.get_view_interval()
        # Over many decades, three ticks in each would run into each other.
        ticks = (1, 2, 5) if high / low < 2000 else (1,)
        axis.set_major_locator(library("matplotlib.ticker").LogLocator(subs=ticks))
        axis.set_major_formatter("{x:g}")
        axis.set_minor_formatter("")
    axes.grid(alpha=0.3)
    figure.legend(axes.lines, labels, loc="outside lower left", frameon=False, fontsize=9)
    return figure
