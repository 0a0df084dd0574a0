"""The package's figures. Matplotlib is imported when one is drawn."""

from __future__ import annotations

import io
import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from tf_mixed.errors import UserError

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_MOST_LABELS = 50


def scale_map(
    edges: Sequence[int], scales: Mapping[str, Sequence[float]], skipped: Sequence[int], path: Any
) -> Figure:
    figure, axes = _figure(list(scales))
    exponents = np.log2(np.array(list(scales.values())))
    mesh = axes.pcolormesh(edges, np.arange(len(scales) + 1) - 0.5, exponents, cmap="viridis")
    figure.colorbar(mesh, label="log₂ of the scale")
    middles = (np.array(edges[:-1]) + np.array(edges[1:])) / 2
    marked = middles[np.array(skipped) > 0]
    label = f"{sum(skipped)} skipped steps"
    axes.plot(marked, [-1] * len(marked), "v", color="crimson", label=label)
    axes.set(xlabel="step", title="Gradient scale by layer", ylim=(len(scales) - 0.5, -1.5))
    figure.legend(loc="outside lower right", frameon=False)
    return _saved(figure, path)


def exponent_map(
    names: Sequence[str], histograms: Sequence[Mapping[int, int]], scale: float, path: Any
) -> Figure:
    figure, axes = _figure(names)
    shift = math.log2(scale)
    seen = [exponent for histogram in histograms for exponent in histogram]
    low = math.floor(min([*seen, -24, -24 - shift])) - 2
    high = math.ceil(max([*seen, 16, 16 - shift])) + 3
    counts = np.array([[h.get(e, 0) for e in range(low, high)] for h in histograms], dtype=float)
    shares = np.ma.masked_equal(counts / np.maximum(counts.sum(axis=1, keepdims=True), 1), 0)
    axes.axvspan(-24, 16, color="0.9", label="float16's range", zorder=0)
    rows = np.arange(len(names) + 1) - 0.5
    mesh = axes.pcolormesh(range(low, high + 1), rows, shares, cmap="viridis_r", vmin=0)
    figure.colorbar(mesh, label="share of non-zero entries")
    label = f"its range under one scale of 2^{shift:.0f}"
    axes.vlines([-24 - shift, 16 - shift], rows[0], rows[-1], "crimson", "dashed", label=label)
    axes.set(xlabel="log₂ |gradient|", title="Gradients at each layer's output, in float32")
    figure.legend(loc="outside lower center", ncols=2, frameon=False)
    return _saved(figure, path)


def _figure(names: Sequence[str]) -> tuple[Figure, Axes]:
    try:
        from matplotlib.figure import Figure
    except ImportError:
        raise UserError("Plots need matplotlib. Run `pip install matplotlib`.") from None

    class Shown(Figure):
        def _repr_png_(self) -> bytes:  # so that notebooks show it without pyplot
            self.savefig(image := io.BytesIO(), format="png")
            return image.getvalue()

    figure = Shown(figsize=(9, 2.2 + 0.16 * min(len(names), _MOST_LABELS)), layout="constrained")
    axes = figure.subplots()
    rows = range(len(names) - 1, -1, -math.ceil(len(names) / _MOST_LABELS))
    axes.set_yticks(rows, [names[row] for row in rows], fontsize=8, parse_math=False)
    axes.set_ylim(len(names) - 0.5, -0.5)
    return figure, axes


def _saved(figure: Figure, path: Any) -> Figure:
    if path is not None:
        figure.savefig(path, dpi=110)
    return figure
