"""Finds the products whose rounding spoils a result. It serves `fit`, `sample=` and `diagnose`.

A *fault* is an error of over 2% against float32, in an output, a loss or a layer's gradient. These
are none, since any 16-bit format has them and no few products are to blame:

    a nearly zero loss or gradient   noise of the size of ordinary rounding moves it as far
    a sensitive model                its error grows slowly over many products, and never jumps
    a gradient that mostly cancels   it is under 10% off, and all parts of the model add to that
    a kink, as of a ReLU             a gradient's error does not shrink in step with the rounding

Errors of different products add up as squares. So the search runs half of them in float16, and then
half of the worse half, until the products that it has singled out account for most of the error.
"""

from __future__ import annotations

import contextlib
import heapq
import itertools
import math
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple, final

import keras

from tf_mixed import devices, progress
from tf_mixed.autocasting.check import product_runs
from tf_mixed.autocasting.check.product_runs import Run
from tf_mixed.autocasting.decisions import ProductId
from tf_mixed.compare import layer_names, sampling
from tf_mixed.compare.batches import Batch
from tf_mixed.compare.objectives import Objective
from tf_mixed.compat import keras_layers

TOLERATED, _CURED, _MILD = 0.02, 0.01, 0.1
_ORDINARY, _NOTABLE, _JUMP = 4e-4, 0.005, 6  # errors along the forward pass, and a ratio of two
_SHALLOW = 8  # products, which cannot add up to a fault. So many also count as few.
_SHARES, _NOISE_DRAWS = (2.0**-4, 2.0**-8), 3

Gather = Callable[[Any], list[Any]]  # from a value to that of each rank


def alone(value: Any) -> list[Any]:
    return [value]


class RunError(RuntimeError):
    """Another rank could not run its model."""


class Errors(NamedTuple):
    """Of one run. The keys are phrases, such as "the loss", and are the same on all ranks."""

    outputs: dict[str, float]
    losses: dict[str, float]
    gradients: dict[str, float]
    largest_forward: float  # at any product
    jumps: bool  # in the forward pass

    @property
    def all(self) -> dict[str, float]:
        return self.outputs | self.losses | self.gradients

    def of(self, names: Collection[str]) -> float:
        errors = self.all
        return max((errors.get(name, 0.0) for name in names), default=0.0)

    @classmethod
    def worst(cls, each: Sequence[Errors]) -> Errors:
        return cls(
            _largest([errors.outputs for errors in each]),
            _largest([errors.losses for errors in each]),
            _largest([errors.gradients for errors in each]),
            max(errors.largest_forward for errors in each),
            any(errors.jumps for errors in each),
        )


def _largest(tables: Sequence[dict[str, float]]) -> dict[str, float]:
    names = (name for table in tables for name in table)
    return {name: max(table.get(name, 0.0) for table in tables) for name in names}


class Fault(NamedTuple):
    """A fault, and its cure."""

    what: str  # is furthest off
    error: float
    products: dict[ProductId, str]  # to keep in float32, with their ops. Empty if none were found.
    remaining: float  # the error with those in float32
    with_tf32: float = 0.0  # the same, as the user's card computes float32


@final
class Comparison:
    """Runs of one objective on one batch. All ranks make the same runs, and get the same errors.

    Attributes:
        harmless: A gradient's error that was found to be no fault. Twice that is not examined.
    """

    def __init__(
        self,
        model: keras.Layer,
        objective: Objective,
        batch: Batch,
        backward: bool,
        gather: Gather = alone,
        label: str = "",
    ) -> None:
        self.model, self.objective, self.batch, self.backward = model, objective, batch, backward
        self.gather, self.label, self.harmless = gather, label, 0.0
        self._paths = layer_names.paths_with_model(model)
        self._known: dict[Any, Errors] = {}
        self._excuses: dict[str, float] | None = None
        self.exact = self._run((), backward)
        layers = keras_layers.all_layers(model)
        own = {(layers.index(p.layer), p.number): op for p, op in self.exact.products.items()}
        of_all = {key: op for found in gather(own) for key, op in found.items()}
        self.products = {ProductId(layers[i], number): op for (i, number), op in of_all.items()}

    def _run(self, narrow: Any, backward: bool, tf32: bool = False, **how: Any) -> Run:
        try:
            with contextlib.nullcontext() if tf32 else devices.without_tf32():
                found = product_runs.run(
                    self.model, self.objective, self.batch, narrow, backward, **how
                )
        except Exception as error:
            self.gather(type(error).__name__)
            raise
        if failure := next(filter(None, self.gather("")), ""):
            raise RunError(f"Another rank had a {failure}.")
        return found

    def errors(self, narrow: Collection[ProductId], backward: bool, **how: Any) -> Errors:
        key = (frozenset(narrow), backward, *how.items())
        if key not in self._known:
            own = self._errors_of(self._run(key[0], backward, **how), backward)
            self._known[key] = Errors.worst(self.gather(own))
        return self._known[key]

    def _errors_of(self, run: Run, backward: bool) -> Errors:
        def named(noun: str, found: Sequence[Any], exact: Sequence[Any]) -> dict[str, float]:
            errors = map(sampling.error, found, exact)
            if len(exact) == 1:
                return {f"the {noun}{self.label}": error for error in errors}
            return {f"{noun} {i + 1}{self.label}": error for i, error in enumerate(errors)}

        exact = self.exact
        outputs = named("output", run.outputs, exact.outputs)
        losses = named("loss", run.losses[:1], exact.losses[:1])
        losses |= named("added loss", run.losses[1:], exact.losses[1:])
        gradients = self._by_name(product_runs.gradient_errors(run, exact)) if backward else {}
        path = [*map(sampling.error, run.path, exact.path), max(outputs.values(), default=0)]
        before = itertools.accumulate(path, max, initial=_ORDINARY)
        jumps = any(e > max(_NOTABLE, _JUMP * b) for e, b in zip(path, before, strict=False))
        return Errors(outputs, losses, gradients, max(path), jumps)

    def fault(self, narrow: Collection[ProductId], tf32: bool = False) -> dict[str, float]:
        """What is too far off, by name. Gradients count only once the forward pass is right."""
        errors = self.errors(narrow, self.backward, **{"tf32": True} if tf32 else {})
        has_cause = errors.jumps or len(narrow) <= _SHALLOW
        is_magnified = max(errors.largest_forward, _ORDINARY) * _JUMP
        forward = (errors.outputs if has_cause else {}) | {
            name: e for name, e in errors.losses.items() if has_cause or e > is_magnified
        }
        if off := self._unexcused(forward):
            return off
        gradients = {name: e for name, e in errors.gradients.items() if e > TOLERATED}
        if (worst := max(gradients.values(), default=0)) <= 2 * self.harmless:
            return {}
        if not errors.jumps and worst < sampling.NOT_FINITE:
            gradients = {name: e for name, e in gradients.items() if has_cause or e > is_magnified}
            gradients = self._proportional(narrow, gradients)
            if gradients and worst < _MILD and not has_cause:
                gradients = self._concentrated(list(narrow), gradients)
        if not (off := self._unexcused(gradients)):
            self.harmless = worst
        return off

    def _proportional(
        self, narrow: Collection[ProductId], errors: dict[str, float]
    ) -> dict[str, float]:
        """Those errors of gradients that stay the same, to scale, when the rounding is lessened."""
        enlarged = []
        for share in _SHARES:
            if not errors:
                return {}
            run = product_runs.enlarged(self._run(narrow, True, share=share), self.exact, 1 / share)
            found = Errors.worst(self.gather(self._errors_of(run, True))).gradients
            errors = {name: e for name, e in errors.items() if TOLERATED < found[name] < 3 * e}
            enlarged.append(run)
        apart = self._by_name(product_runs.gradient_errors(enlarged[0], enlarged[1]))
        largest = _largest(self.gather(apart))
        return {name: e for name, e in errors.items() if largest[name] < found[name] / 2}

    def _concentrated(self, narrow: list[ProductId], errors: dict[str, float]) -> dict[str, float]:
        """`errors`, if a quarter of the products cause most of the largest. Otherwise none."""
        name, found = max(errors, key=errors.__getitem__), []
        for start, end in itertools.pairwise(len(narrow) * i // 4 for i in range(5)):
            found.append(self.errors(narrow[start:end], True).of([name]))
            if math.hypot(*sorted(found)[:-1]) > errors[name] / 2:
                return {}
        return errors

    def _by_name(self, by_layer: dict[keras.Layer, float]) -> dict[str, float]:
        return {f"the gradient of {self._paths[layer]!r}": e for layer, e in by_layer.items()}

    def _unexcused(self, errors: dict[str, float]) -> dict[str, float]:
        """Less those that noise in the outputs, or the model's own randomness, would also cause."""
        errors = {name: error for name, error in errors.items() if error > TOLERATED}
        if errors and self._excuses is None:
            draws = [self.errors((), self.backward, noise=seed) for seed in range(_NOISE_DRAWS)]
            self._excuses = Errors.worst(draws).all
        excuses = self._excuses or {}
        return {name: e for name, e in errors.items() if min(e, 0.5) > 2 * excuses.get(name, 0.0)}

    def search(self) -> Fault | None:
        """None if there is no fault."""
        progress.stage("comparing with float32")
        if not (as_trained := self.fault(self.products, tf32=True)):
            return None
        fault = self.fault(self.products)
        kept = self._cure(fault) if fault else []
        what = max(first := fault or as_trained, key=first.__getitem__)
        if kept is None:
            return Fault(what, first[what], {}, first[what])
        rest = [product for product in self.products if product not in kept]
        remaining = self.errors(rest, self.backward).of([what])
        with_tf32 = max(self.fault(rest, tf32=True).values(), default=0.0)
        products = {product: op for product, op in self.products.items() if product in kept}
        return Fault(what, first[what], products, remaining, with_tf32)

    def _cure(self, fault: dict[str, float]) -> list[ProductId] | None:
        """Products that remove the fault, and then any other. None if it takes more than a few."""
        kept: list[ProductId] = []
        enough, most = None, max(len(self.products) // 2, _SHALLOW)
        while fault and (more := self._blame(fault, kept, most - len(kept))):
            kept = kept + more
            rest = [product for product in self.products if product not in kept]
            if not (following := self.fault(rest)):
                # Go on while that is cheap, since an error near the limit would soon be back.
                enough, errors = kept, self.errors(rest, self.backward)
                forward = errors.outputs | errors.losses
                following = {name: e for name, e in forward.items() if name in fault and e > _CURED}
            fault = following
        return enough

    def _blame(self, fault: dict[str, float], kept: list[ProductId], most: int) -> list[ProductId]:
        """Those that cause most of the error that is left. Empty if they are too many."""
        backward = self.backward and any(name.startswith("the gradient") for name in fault)
        everything = list(self.products)
        target = max(_CURED, min(*fault.values(), 1.0) / 4) * 0.8
        found: list[ProductId] = []
        groups = [(-math.inf, 0, len(everything))]
        while groups and math.hypot(*(error for error, *_ in groups)) > target:
            _, start, end = heapq.heappop(groups)
            if end - start == 1:
                found += [] if everything[start] in kept else [everything[start]]
                if len(found) > most:
                    return []
                continue
            for half in itertools.pairwise((start, (start + end) // 2, end)):
                if narrow := [p for p in everything[slice(*half)] if p not in kept]:
                    count = len(kept) + len(found)
                    progress.stage(f"{count} products found to blame, in {len(self._known)} runs")
                    heapq.heappush(groups, (-self.errors(narrow, backward).of(fault), *half))
        return found
