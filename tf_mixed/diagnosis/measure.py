"""Runs the passes of a diagnosis over some batches, and sums what they show."""

from __future__ import annotations

import math
import warnings
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import keras
import numpy as np

from tf_mixed import floats, progress
from tf_mixed.autocasting import marking
from tf_mixed.compare import probe
from tf_mixed.compare.batches import Batch
from tf_mixed.compare.objectives import Objective
from tf_mixed.diagnosis import layer_policies, passes
from tf_mixed.diagnosis.passes import LayerRanges
from tf_mixed.optimizers.outer_rule import DEFAULT_MAX_SCALE
from tf_mixed.optimizers.per_layer.scaler import NO_LAYER_SCALES

METHODS = ("no_scaling", "one_scale", "per_layer")
FIRST_SCALE = 2.0**15
_MOST_BACKOFFS = 24
_SETTLING_STEPS = 2

Sums = dict[keras.Layer, np.ndarray]


@dataclass
class Measurements:
    reference: dict[keras.Layer, LayerRanges] = field(
        default_factory=lambda: defaultdict(LayerRanges)
    )
    float16: dict[keras.Layer, LayerRanges] = field(
        default_factory=lambda: defaultdict(LayerRanges)
    )
    sums: dict[str, Sums] = field(default_factory=lambda: {method: {} for method in METHODS})
    one_scale: float = DEFAULT_MAX_SCALE
    reference_is_finite: bool = True
    fallback_ops: tuple[str, ...] = ()
    notices: list[str] = field(default_factory=list)
    is_random: bool = False
    # If a gradient is not linear: the last layer whose output or weights it distorts.
    distorted: keras.Layer | None = None


def float16_policies(model: keras.Model) -> dict[keras.Layer, str]:
    """A float32 model is taken as the global policy would make it, and any other as it is."""
    if marking.is_on(model):
        return {}
    layers = probe.float_layers(model)
    mixed = [layer for layer in layers if layer.compute_dtype != "float32"]
    return dict.fromkeys(mixed or layers, "mixed_float16")


def measure(
    model: keras.Model,
    objective: Objective,
    half: layer_policies.Policies,
    batches: Sequence[Batch],
) -> Measurements:
    meter = _Meter(model, objective, half)
    for number, batch in enumerate(batches, 1):
        progress.stage(f"measuring batch {number} of {len(batches)}")
        meter.add(batch, first=batch is batches[0])
    return meter.result


class _Meter:
    def __init__(
        self, model: keras.Model, objective: Objective, half: layer_policies.Policies
    ) -> None:
        self.model, self.objective, self.result = model, objective, Measurements()
        self.owners = passes.owners(model)
        self.half_policies = half
        # A mixed model may have narrow layers that raise, and so are not among those.
        wide = [] if marking.is_on(model) else probe.float_layers(model)
        self.policies = {**dict.fromkeys(wide, "float32"), **half}
        self.exact = passes.OneScalePass(model, objective, with_gradient_statistics=True)
        self.half = passes.OneScalePass(model, objective, with_gradient_statistics=False)
        self.per_layer: passes.PerLayerPass | None = None

    def add(self, batch: Batch, first: bool) -> None:
        result = self.result
        with probe.in_float32(self.model):
            reference, exact_layers = self.exact(batch, 1.0)
            result.reference_is_finite &= passes.are_finite(reference)
            if first and result.reference_is_finite:
                self._check_linearity(batch, reference, exact_layers)
        _merge(result.reference, exact_layers)
        with probe.policies(self.policies):
            gradients, layers = self.half(batch, 1.0)
            _merge(result.float16, layers)
            self._compare("no_scaling", gradients, reference)
            curable = all(ranges.activations.largest < math.inf for ranges in layers.values())
            tries = _MOST_BACKOFFS if curable and result.reference_is_finite else 0
            self._lower_one_scale(reference, exact_layers)
            self._compare("one_scale", self._with_one_scale(batch, tries), reference)
            if self.owners:
                self._compare("per_layer", self._with_layer_scales(batch, tries), reference)

    def _lower_one_scale(
        self, reference: list[Any], layers: dict[keras.Layer, LayerRanges]
    ) -> None:
        """Lowers the scale to where float32's gradients would fit float16, to save failed tries."""
        sizes = [float(np.abs(g).max(initial=0)) for g in reference if g is not None]
        sizes += [
            ranges.gradients.largest for x, ranges in layers.items() if x in self.half_policies
        ]
        if not (self.half_policies and 0 < np.max([0, *sizes]) < math.inf):
            self.result.one_scale = min(self.result.one_scale, FIRST_SCALE)
            return
        while max(sizes) * self.result.one_scale > floats.FLOAT16_MAX:
            self.result.one_scale /= 2

    def _with_one_scale(self, batch: Batch, tries: int) -> list[Any]:
        result = self.result
        for _ in range(tries):
            if passes.are_finite(gradients := self.half(batch, result.one_scale)[0]):
                return gradients
            result.one_scale /= 2
        return self.half(batch, result.one_scale)[0]

    def _with_layer_scales(self, batch: Batch, tries: int) -> list[Any]:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", UserWarning)
            if self.per_layer is None:
                self.per_layer = passes.PerLayerPass(
                    self.model, self.objective, self.result.one_scale
                )
                for _ in range(_SETTLING_STEPS):
                    self.per_layer(batch)
            for _ in range(tries + 1):
                if passes.are_finite(gradients := self.per_layer(batch)):
                    break
        self.result.notices += [str(w.message) for w in caught if NO_LAYER_SCALES in str(w.message)]
        self.result.fallback_ops = self.per_layer.fallback_ops
        return gradients

    def _sums(self, gradients: list[Any], reference: list[Any], into: Sums) -> Sums:
        for layer, gradient, exact in zip(self.owners, gradients, reference, strict=True):
            if exact is not None:
                into[layer] = into.get(layer, 0) + passes.comparison(gradient, exact)
        return into

    def _compare(self, method: str, gradients: list[Any], reference: list[Any]) -> None:
        self._sums(gradients, reference, self.result.sums[method])

    def _check_linearity(
        self, batch: Batch, reference: list[Any], layers: dict[keras.Layer, LayerRanges]
    ) -> None:
        """In float32 a power of two changes no digit of a linear backward pass."""
        distorted = self._changed_by(FIRST_SCALE, batch, reference, layers)
        is_unsteady = bool(distorted and self._changed_by(1.0, batch, reference, layers))
        self.result.is_random = is_unsteady or self.exact.is_random
        self.result.distorted = distorted[-1] if distorted and not is_unsteady else None

    def _changed_by(
        self,
        scale: float,
        batch: Batch,
        reference: list[Any],
        layers: dict[keras.Layer, LayerRanges],
    ) -> list[keras.Layer]:
        """The layers whose weights' gradients change, then those where only the output's do."""
        gradients, scaled = self.exact(batch, scale)
        sums = self._sums(gradients, reference, {})
        at_weights = [
            x for x, (off, norm, *_) in sums.items() if norm > 1e-60 and off > 1e-6 * norm
        ]
        if not at_weights:
            return []

        def differs_at_output(layer: keras.Layer) -> bool:
            largest = np.divide(scaled[layer].gradients.largest, scale)
            return not np.allclose(largest, layers[layer].gradients.largest, 1e-3, 1e-30)

        others = [x for x in layers if x not in at_weights and differs_at_output(x)]
        return at_weights + others


def _merge(total: dict[keras.Layer, LayerRanges], layers: dict[keras.Layer, LayerRanges]) -> None:
    for layer, ranges in layers.items():
        total[layer].add(ranges)
