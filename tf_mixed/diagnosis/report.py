"""What `diagnose` returns, and the ways to show it."""

from __future__ import annotations

import dataclasses
import html
import json
import math
import textwrap
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from tf_mixed import plots
from tf_mixed.diagnosis.findings import Finding

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_SCALINGS = ("no scale", "one scale", "per layer")
_HEADER = ("layer", "activations", "headroom", "gradients", *_SCALINGS, *_SCALINGS)
_GROUPS = {"": 4, "flushed to zero under": 3, "gradient error under": 3}  # with their columns
_LEGEND = (
    "Activations and gradients are the smallest and largest non-zero magnitudes at a layer's "
    "output, in float32. Headroom is how often the output can double before float16 overflows. "
    "The other columns set the layer's weight gradients in float16 against float32's: the share of "
    "entries that became zero, and the relative error. The one scale is 2**{exponent:.0f}. "
    "{examples} examples were run."
)


@dataclass(frozen=True)
class LayerReport:
    """One layer's figures. The dictionaries are empty for a layer without trainable weights.

    Attributes:
        name: The layer's name.
        path: Its name in the paths of its weights, and in the optimizer's `layer_scales`.
        activations: The smallest and largest non-zero magnitude of its output, in float32.
        gradients: The same for the gradient at its output.
        headroom: By how many powers of two its output may grow before float16 overflows.
        underflow: The share of its weight gradients' entries that float16 flushes to zero, under
            `"no_scaling"`, `"one_scale"` and `"per_layer"`.
        error: The relative error of its weight gradients against float32, under the same keys.
        exponents: How many entries of the gradient at its output have each binary exponent.
    """

    name: str
    path: str
    activations: tuple[float, float] | None
    gradients: tuple[float, float] | None
    headroom: float | None
    underflow: dict[str, float]
    error: dict[str, float]
    exponents: dict[int, int]


@dataclass(frozen=True, repr=False)
class Report:
    """The result of `diagnose`.

    Attributes:
        layers: A `LayerReport` per layer, in the order of the forward pass.
        first_overflow: The name of the first layer in which a value leaves the range, or `None`.
        float32_layers: The paths of the layers that `to_mixed` must keep in float32.
        optimizer: The name of the optimizer class that the model needs.
        verdict: The above in plain words.
        warnings: Other findings.
        one_scale: The loss scale under `"one_scale"`: where a dynamic one would settle, at most
            `2**32`.
        examples: How many examples were run.
        findings: The first ops at which float16 parts from float32.
    """

    layers: list[LayerReport]
    first_overflow: str | None
    float32_layers: list[str]
    optimizer: str
    verdict: str
    warnings: list[str]
    one_scale: float
    examples: int
    findings: list[Finding] = dataclasses.field(default_factory=list)

    def to_json(self) -> str:
        """Strict JSON, in which a number that is not finite is the string "inf" or "-inf"."""
        return json.dumps(_strict(dataclasses.asdict(self)), indent=2, allow_nan=False)

    def plot(self, path: Any = None) -> Figure:
        """Returns a plot of each layer's gradient exponents, and saves it if given a `path`."""
        layers = [layer for layer in self.layers if layer.exponents] or self.layers
        names, histograms = [x.path for x in layers], [x.exponents for x in layers]
        return plots.exponent_map(names, histograms, self.one_scale, path)

    def __repr__(self) -> str:
        rows = [_HEADER, *map(_cells, self.layers)]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        table = [
            "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]).rstrip()
            for row in rows
        ]
        remaining = iter(widths)
        groups = "  ".join(
            f" {name} ".center(sum(next(remaining) + 2 for _ in range(n)) - 2, "-" if name else " ")
            for name, n in _GROUPS.items()
        )
        table.insert(0, groups)
        return "\n\n".join(["\n".join(table), *(textwrap.fill(p, 100) for p in self._prose())])

    def _repr_html_(self) -> str:
        def line(cells: tuple[str, ...], tag: str) -> str:
            return "<tr>" + "".join(f"<{tag}>{html.escape(c)}</{tag}>" for c in cells) + "</tr>"

        groups = "".join(
            f'<th colspan="{n}" style="text-align: center">{name}</th>'
            for name, n in _GROUPS.items()
        )
        body = "".join(line(_cells(layer), "td") for layer in self.layers)
        prose = "".join(f"<p>{html.escape(paragraph)}</p>" for paragraph in self._prose())
        # The classes keep MathJax away from dollar signs in layer names.
        return (
            '<div class="tex2jax_ignore mathjax_ignore"><table>'
            f"<thead><tr>{groups}</tr>{line(_HEADER, 'th')}</thead>"
            f"<tbody>{body}</tbody></table>{prose}</div>"
        )

    def _prose(self) -> list[str]:
        legend = _LEGEND.format(exponent=math.log2(self.one_scale), examples=self.examples)
        return [legend, f"Verdict: {self.verdict}", *(f"Warning: {w}" for w in self.warnings)]


def _cells(layer: LayerReport) -> tuple[str, ...]:
    def span(values: tuple[float, float] | None) -> str:
        return "" if values is None else f"{values[0]:.0e} to {values[1]:.0e}"

    def shares(values: dict[str, float]) -> list[str]:
        return [f"{v:.1%}" if v < 10 else f"{v:.0e}" for v in values.values()] or [""] * 3

    headroom = "" if layer.headroom is None else f"{layer.headroom:.1f}"
    name = layer.path if layer.path.isprintable() else repr(layer.path)
    ranges = (span(layer.activations), headroom, span(layer.gradients))
    return (name, *ranges, *shares(layer.underflow), *shares(layer.error))


def _strict(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _strict(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_strict(item) for item in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value
