"""Finds by trial the layers that must compute in float32, for float32's answers.

Every float16 op rounds a little, and a deep model adds that up. No layer is to blame for it. A
*fault* is a point where the error against float32 jumps, or where the model raises a type error.
"""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import NamedTuple

import keras

from tf_mixed import floats
from tf_mixed.compare import objectives, probe
from tf_mixed.compare.batches import Batch
from tf_mixed.compat import keras_layers
from tf_mixed.diagnosis import recording
from tf_mixed.diagnosis.layer_pass import Point
from tf_mixed.diagnosis.recording import Recording

TOLERATED = 0.01
# This is higher, since a ReLU whose input rounds across zero changes a whole entry of the gradient.
_TOLERATED_BACKWARD = 0.25
JUMP = 8

# Has the model run narrow for a while, but for the given layers.
Float16Scope = Callable[[Collection[keras.Layer]], contextlib.AbstractContextManager[object]]


class Trials:
    """Sets runs on one batch beside the run in float32."""

    def __init__(
        self,
        model: keras.Model,
        objective: objectives.Objective,
        batch: Batch,
        in_float16: Float16Scope,
        backward: bool,
    ) -> None:
        self.model, self._in_float16 = model, in_float16
        self._record = functools.partial(recording.record, model, objective, batch)
        self.reference = self.in_float32([1.0] if backward else [])
        points = self.reference.points
        largest = max((g.largest for point, g in points.items() if point.backward), default=0)
        best = 2.0 ** min(13 - math.ceil(math.log2(largest or 1)), 100)
        self._scales = [best / 64**backoffs for backoffs in range(4)] if backward else []
        self._position = {point: index for index, point in enumerate(points)}

    @property
    def fails_in_float32(self) -> bool:
        """Whether the loss is not finite in float32 either."""
        points = self.reference.points
        return any(points[point].not_finite for point in points if point.what == "loss")

    def in_float32(self, scales: Sequence[float], with_ops: bool = False) -> Recording:
        with probe.in_float32(self.model):
            result = self._record(scales, with_ops)
        if result.error is not None:
            raise result.error
        return result

    def run(
        self, kept: Collection[keras.Layer], backward: bool = True, with_ops: bool = False
    ) -> Recording:
        with self._in_float16(kept):
            return self._record(self._scales if backward else [], with_ops)

    @functools.cached_property
    def _noisy_points(self) -> set[Point]:
        """Where float32 itself has only rounding noise, as at the bias before a batch norm."""
        again = self.in_float32([3.0] if self._scales else []).points
        pairs = ((point, g) for point, g in self.reference.points.items() if point in again)
        return {point for point, g in pairs if again[point].error(g) > TOLERATED}

    def errors(self, run: Recording) -> dict[Point, float]:
        found = {}
        for point, sample in run.points.items():
            error = sample.error(self.reference.points.get(point, sample))
            # A loss may be a difference near zero. Its gradients tell whether it is right.
            is_off = TOLERATED < error < math.inf
            if is_off and (point.what == "loss" or point in self._noisy_points):
                error = 0.0
            found[point] = error
        return found

    def first_underflow(self, run: Recording) -> Point | None:
        """The first gradient that is wrong for being too small: a scale per layer cures that."""
        for point, error in self.errors(run).items():
            if point.backward and 2 * TOLERATED < error < math.inf:
                size = self.reference.points[point].typical * run.scale
                if size < floats.FLOAT16_SMALLEST_NORMAL:
                    return point
        return None

    def _relevant_errors(self, run: Recording) -> dict[Point, float]:
        errors = self.errors(run)
        end = self._position.get(self.first_underflow(run), math.inf)  # type: ignore[arg-type]
        return {p: e for p, e in errors.items() if e == math.inf or self._position.get(p, 0) < end}

    def fault(self, run: Recording) -> Point | None:
        """The first point at which the error jumps, or at which the run raised."""
        errors = self._relevant_errors(run)
        so_far, entered = [0.0], dict[keras.Layer, int]()
        for point, error in errors.items():
            start = 0
            if point.what == "input" and not point.backward:
                entered[point.layer] = entered.get(point.layer) or len(so_far)
            elif not point.backward:  # only what went into this call can have caused it
                start = entered.pop(point.layer, len(so_far) * (point.layer is not self.model))
            tolerated = _TOLERATED_BACKWARD if point.backward else TOLERATED
            if error > max(tolerated, JUMP * max(so_far[start:], default=0)):
                return point
            so_far.append(error)
        return run.failed_at

    def worst_error(self, run: Recording) -> float:
        """The worst error of what the user gets: outputs, and gradients of weights."""
        results = (
            error / 2 if point.backward else error
            for point, error in self._relevant_errors(run).items()
            if point.what == "weights" or (point.layer is self.model and not point.backward)
        )
        return math.inf if run.error is not None else max(results, default=0.0)

    def progress(self, run: Recording) -> float:
        """How many points come before the first fault."""
        if (point := self.fault(run)) is None:
            return math.inf
        return point.repeat - 0.5 if point.what == "error" else self._position.get(point, 0)

    def suspects(self, run: Recording, point: Point) -> list[keras.Layer]:
        """The point's layer, those that ran before it, from the latest, and then all others."""
        end = list(run.points).index(point) if point in run.points else len(run.points)
        forward = [p.layer for p in list(run.points)[:end] if not p.backward]
        if point.backward:
            forward = forward[: forward.index(point.layer)] if point.layer in forward else forward
        own = [] if point.layer is self.model else [point.layer]
        return [*own, *reversed(forward), *reversed(keras_layers.all_layers(self.model))]


class LayersToKeep(NamedTuple):
    """Layers that remove one fault by computing in float32. There are none if no choice does."""

    layers: list[keras.Layer]
    trials: Trials


def layers_in(choices: Iterable[LayersToKeep]) -> list[keras.Layer]:
    return [layer for choice in choices for layer in choice.layers]


def find_layers_to_keep(
    trials: Trials, kept: Sequence[keras.Layer], owner: dict[keras.Layer, keras.Layer]
) -> list[LayersToKeep]:
    """What is needed beside `kept`. `owner` maps each layer that may be kept to what is kept."""
    run = trials.run(kept)
    found = [LayersToKeep([owner[layer]], trials) for layer in run.rounds_weights if layer in owner]
    kept, tried = [*kept, *layers_in(found)], list[LayersToKeep]()
    run = trials.run(kept) if found else run
    while trials.worst_error(run) > TOLERATED and (point := trials.fault(run)):
        so_far = [*kept, *layers_in(tried)]
        owners = dict.fromkeys(owner[x] for x in trials.suspects(run, point) if x in owner)

        def passes(layers: list[keras.Layer]) -> bool:
            trial = trials.run([*so_far, *layers], point.backward)  # noqa: B023
            is_whole = not point.backward or trial.error is None
            return is_whole and trials.progress(trial) > trials.progress(run)  # noqa: B023

        candidates = [layer for layer in owners if layer not in so_far]
        tried.append(LayersToKeep(_minimal_subset(candidates, passes), trials))
        if not tried[-1].layers:
            return found + tried
        run = trials.run([*kept, *layers_in(tried)])
    # Some faults do no harm, such as an underflow in a branch that adds next to nothing.
    allowed = max(TOLERATED, 1.5 * trials.worst_error(run)) if tried else 0
    for choice in list(tried):
        others = [other for other in tried if other is not choice]
        if trials.worst_error(trials.run([*kept, *layers_in(others)])) <= allowed < math.inf:
            tried = others
    return found + tried


def _minimal_subset(
    candidates: list[keras.Layer], passes: Callable[[list[keras.Layer]], bool]
) -> list[keras.Layer]:
    """Few of `candidates` that pass together, by preference early ones. Empty if none do."""
    count = 1
    while not passes(candidates[:count]):
        if count >= len(candidates):
            return []
        count *= 2
    chosen, step = candidates[:count], count // 2
    while step:
        for start in reversed(range(0, len(chosen), step)):
            if (rest := chosen[:start] + chosen[start + step :]) and passes(rest):
                chosen = rest
        step //= 2
    return chosen
