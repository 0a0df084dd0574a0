"""Says what is a fault, and finds the products whose rounding causes it.

A *fault* is an error of over 2% against float32, in an output, a loss or a layer's gradient. The
error *jumps* where it grows sixfold within two products of the forward pass. Without a jump, these
are no fault, since any 16-bit format has them:

    a sensitive model         the error is about that which many products have slowly built up
    a kink, as of a ReLU      a gradient's error does not shrink in step with the rounding
    a gradient that cancels   it is under 10% off, most others are right, and all products add to it

Nor is a loss that is passing through zero, where it has no size to measure an error against.

Errors of different products add up as squares. So the search runs half of them in float16, and then
half of the worse half, until the products that it has singled out account for most of the error.
"""

from __future__ import annotations

import contextlib
import functools
import heapq
import itertools
import math
from collections.abc import Collection, Sequence
from typing import NamedTuple, final

import keras
import numpy as np

from tf_mixed import devices, progress
from tf_mixed.autocasting.check.trial import Run, Shares, Trial
from tf_mixed.autocasting.decisions import ProductId
from tf_mixed.compare import layer_names, sampling
from tf_mixed.compare.batches import Batch

TOLERATED, _CURED, _MILD = 0.02, 0.01, 0.1
_ORDINARY, _NOTABLE, _JUMP = 4e-4, 0.005, 6  # errors along the forward pass, and a ratio of two
_JUMP_LENGTH = 4  # in samples of the path, which has two for each product
_SHALLOW = 8  # products, which cannot add up to a fault
_NEARLY_ZERO = 0.03  # of the median layer's gradient
_LESSENED, _MAGNIFIED = (2.0**-6, 2.0**-8, 2.0**-4), (64, -64, 32, -32)  # shares of the rounding
_FORWARD, _BACKWARD, _BOTH = Shares(1, None), Shares(0, 1), Shares(1, 1)
_REPEATS = 3  # of float32's run, before a fault is believed
_MOST_RUNS = 128  # in one round of the search, after which it blames whole groups
_GRADIENT = "the gradient of "

Errors = dict[str, float]  # by phrases, such as "the loss"


class UnsteadyError(RuntimeError):
    """Float32 does not agree with itself."""


class Fault(NamedTuple):
    """A fault, and its cure."""

    what: str  # is furthest off
    error: float
    products: dict[ProductId, str]  # to keep in float32, with their ops
    remaining: float  # the error with those in float32
    with_tf32: float = 0.0  # the same, as the user's card computes float32


class _Path(NamedTuple):
    largest: float  # error in the forward pass
    jumps: set[keras.Layer]  # where it does


class _Symptom(NamedTuple):
    errors: Errors  # that are too large
    shares: Shares = _FORWARD  # of the cheapest run that shows them


@final
class Comparison:
    """Runs of one trial on one batch. `label` follows the names of the outputs and losses."""

    def __init__(self, trial: Trial, batch: Batch, backward: bool, label: str = "") -> None:
        self._trial, self._batch, self._label = trial, batch, label
        self._whole, self._runs = _BOTH if backward else _FORWARD, 0
        self._strict: set[keras.Layer] = set()  # whose gradients count however small they are
        self.exact = self._run((), self._whole)

    def search(self, products: Sequence[ProductId]) -> Fault | None:
        """The fault of running these products in float16, if there is one."""
        progress.stage("comparing with float32")
        symptom = self._symptom(products)
        rest = self._harmless(products, symptom) if symptom.errors else products
        with_tf32 = self._symptom(rest, tf32=True).errors if devices.uses_tf32() else {}
        if not (first := symptom.errors or with_tf32):
            return None
        what = max(first, key=first.__getitem__)
        remaining = self._errors(self._run(rest, symptom.shares if symptom.errors else self._whole))
        ops = self._trial.trace.products
        moved = {product: ops[product] for product in products if product not in rest}
        return Fault(what, first[what], moved, remaining[what], max(with_tf32.values(), default=0))

    def _run(self, narrow: Collection[ProductId], shares: Shares, tf32: bool = False) -> Run:
        self._runs += 1
        with contextlib.nullcontext() if tf32 else devices.without_tf32():
            return self._trial.run(self._batch, set(narrow), shares)

    def _errors(self, run: Run) -> Errors:
        exact, errors = self.exact, Errors()
        for number, pair in enumerate(zip(run.outputs, exact.outputs, strict=True), 1):
            name = "the output" if len(run.outputs) == 1 else f"output {number}"
            errors[name + self._label] = sampling.error(*pair)
        for name, loss in run.losses.items():
            errors[name + self._label] = sampling.error(loss, exact.losses[name])
        sizes = [size for g in exact.gradients.values() if 0 < (size := sampling.rms(g)) < math.inf]
        nearly_zero = _NEARLY_ZERO * float(np.median(sizes)) if sizes else 0.0
        for layer, gradient in run.gradients.items():
            least = 0.0 if layer in self._strict else nearly_zero
            name = f"{_GRADIENT}{self._paths[layer]!r}"
            errors[name] = sampling.error(gradient, exact.gradients[layer], least)
        return errors

    @functools.cached_property
    def _paths(self) -> dict[keras.Layer, str]:
        return layer_names.paths_with_model(self._trial.model)

    def _path(self, run: Run) -> _Path:
        errors = list(map(sampling.error, run.path, self.exact.path))
        errors.append(max(map(sampling.error, run.outputs, self.exact.outputs), default=0.0))
        before = itertools.accumulate([_ORDINARY] * _JUMP_LENGTH + errors, max)
        layers = [*self._trial.trace.layers_on_path, self._trial.model]
        points = zip(layers, errors, before, strict=False)
        jumps = {layer for layer, now, then in points if now > max(_NOTABLE, _JUMP * then)}
        return _Path(max(*errors, _ORDINARY), jumps)

    def _symptom(self, narrow: Sequence[ProductId], tf32: bool = False) -> _Symptom:
        """Gradients count only once the forward pass is right."""
        if not (narrow or tf32):
            return _Symptom({})
        path = self._path(run := self._run(narrow, self._whole, tf32))
        self._strict |= path.jumps
        is_slow = not path.jumps and len(narrow) > _SHALLOW
        limit = max(TOLERATED, _JUMP * min(path.largest, 1.0) * is_slow)
        off = {name: error for name, error in self._errors(run).items() if error > limit}
        gradients = {name: off.pop(name) for name in list(off) if name.startswith(_GRADIENT)}
        for name in run.losses:
            if name + self._label in off and self._passes_zero(name, narrow, run):
                del off[name + self._label]
        if off or not gradients:
            return _Symptom(off)
        if path.jumps or max(gradients.values()) >= sampling.NOT_FINITE:
            return _Symptom(gradients, _BOTH)
        # With float32's forward pass, no kink is crossed.
        of_backward = self._errors(self._run(narrow, _BACKWARD))
        smooth = {name: of_backward[name] for name in gradients if of_backward[name] > TOLERATED}
        if smooth and not self._cancels(narrow, symptom := _Symptom(smooth, _BACKWARD)):
            return symptom
        symptom = _Symptom(self._without_kinks(narrow, gradients), _BOTH)
        return _Symptom({}) if symptom.errors and self._cancels(narrow, symptom) else symptom

    def _passes_zero(self, name: str, narrow: Sequence[ProductId], run: Run) -> bool:
        """Whether a loss is no further off than the outputs, and more rounding gives both signs."""
        pairs = zip(run.outputs, self.exact.outputs, strict=True)
        distances = [sampling.rms(a - b) for a, b in pairs if b.dtype.kind == "f"]
        distance = sampling.rms(run.losses[name] - self.exact.losses[name])
        if not distance <= _JUMP * max(distances, default=0):
            return False
        sums = [self._run(narrow, Shares(share, None)).losses[name].sum() for share in _MAGNIFIED]
        return bool(min(sums) < 0 < max(sums))

    def _without_kinks(self, narrow: Sequence[ProductId], errors: Errors) -> Errors:
        """Those errors that shrink in step with the rounding. A kink's stays, or is gone."""
        for share in _LESSENED:
            if errors:
                found = self._errors(self._run(narrow, Shares(share, share)))
                errors = {x: e for x, e in errors.items() if 0.4 * e < found[x] / share < 2.5 * e}
        return errors

    def _cancels(self, narrow: Sequence[ProductId], symptom: _Symptom) -> bool:
        """Whether they are mild and rare, and no quarter of the products causes most of one."""
        errors, found = symptom.errors, []
        name = max(errors, key=errors.__getitem__)
        is_rare = 2 * len(errors) < len(self.exact.gradients)
        if not (is_rare and len(narrow) > _SHALLOW and errors[name] < _MILD):
            return False
        for start, end in itertools.pairwise(len(narrow) * i // 4 for i in range(5)):
            found.append(self._errors(self._run(narrow[start:end], symptom.shares))[name])
            if math.hypot(*sorted(found)[:-1]) > errors[name] / 2:
                return True
        return False

    def _harmless(self, products: Sequence[ProductId], symptom: _Symptom) -> list[ProductId]:
        """Those that may stay in float16, without this fault or any other. There may be none."""
        repeats = (self._errors(self._run((), _FORWARD)) for _ in range(_REPEATS))
        if any(error > _NOTABLE for errors in repeats for error in errors.values()):
            raise UnsteadyError("two runs in float32 give different results")
        rest = list(products)
        while symptom.errors:
            blamed = self._blame(rest, symptom) or rest
            rest = [product for product in rest if product not in blamed]
            following = self._symptom(rest)
            if rest and not following.errors and symptom.shares is _FORWARD:
                # Go on while it is near the limit, since it would soon be back there.
                errors = self._errors(self._run(rest, _FORWARD))
                following = _Symptom({x: errors[x] for x in symptom.errors if errors[x] > _CURED})
            symptom = following
        return rest

    def _blame(self, products: list[ProductId], symptom: _Symptom) -> list[ProductId]:
        """Those that cause most of the error."""
        target = max(_CURED, min(*symptom.errors.values(), 1.0) / 4) * 0.8
        found: list[ProductId] = []
        groups, last_run = [(-math.inf, 0, len(products))], self._runs + _MOST_RUNS
        while groups and math.hypot(*(error for error, *_ in groups)) > target:
            _, start, end = heapq.heappop(groups)
            if end - start == 1 or self._runs > last_run:
                found += products[start:end]
                continue
            for half in itertools.pairwise((start, (start + end) // 2, end)):
                progress.stage(f"{len(found)} products need float32, after {self._runs} runs")
                errors = self._errors(self._run(products[slice(*half)], symptom.shares))
                heapq.heappush(groups, (-max(errors[name] for name in symptom.errors), *half))
        return found
