"""Sets a model under `autocast` beside float32 on one batch, and puts the fault into words."""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import final

import keras
import numpy as np
import tensorflow as tf

from tf_mixed import transactions
from tf_mixed.autocasting import marking
from tf_mixed.autocasting.check import product_search
from tf_mixed.autocasting.check.product_runs import Run
from tf_mixed.autocasting.check.product_search import Comparison, Fault, Gather
from tf_mixed.autocasting.decisions import ProductId
from tf_mixed.autocasting.weights import widening
from tf_mixed.compare import batches, layer_names, objectives, probe, sampling
from tf_mixed.compare.batches import Batch
from tf_mixed.compare.objectives import Objective
from tf_mixed.compat import keras_layers

# An eager float32 pass holds several times the memory of a compiled float16 step. So a batch is cut
# if its products' results pass these bytes, and for a search also if they sum so many terms.
_MOST_BYTES, _MOST_TERMS, _CUT = 2**27, 2 * 10**10, 8
_STATISTICS_FIT = 4.0  # how much larger the values may be in inference than in training
_MOST_NAMES = 8


@final
class Checker:
    """Checks one model, any number of times."""

    def __init__(self, model: keras.Layer) -> None:
        self.model = model
        self.gather: Gather = product_search.alone
        self._harmless, self._draws = 0.0, np.random.default_rng(0)
        self.latest: Run | None = None  # in float32, and in training
        self.examples = 0  # in that run

    def check(
        self, objective: Objective, batch: Batch, backward: bool, with_inference: bool
    ) -> list[Fault]:
        """Keeps the products that are to blame in float32."""
        batch = self._small_enough(objective, batch)
        training = self._comparison(objective, batch, backward)
        if any(self.gather(_lacks_values(training.exact))):
            training = self._comparison(objective, batch := batches.filled(batch), backward)
        self.latest, self.examples = training.exact, batch.size
        faults = self._search(training)
        if with_inference and (inference := self._inference(batch, training.exact)):
            faults += self._search(inference)
        return faults

    def check_all(
        self, objective: Objective, data: Iterable[Batch], backward: float, with_inference: bool
    ) -> list[Fault]:
        """The first `backward` batches with gradients. It ends at a fault that has no cure."""
        faults: list[Fault] = []
        for number, batch in enumerate(data):
            faults += self.check(objective, batch, number < backward, with_inference)
            if faults and not faults[-1].products:
                break
        return faults

    def _comparison(
        self, objective: Objective, batch: Batch, backward: bool, label: str = ""
    ) -> Comparison:
        return Comparison(self.model, objective, batch, backward, self.gather, label)

    def _small_enough(self, objective: Objective, batch: Batch) -> Batch:
        if not all(self.gather(batches.can_be_cut(self.model, batch))):
            return batch
        rows = np.sort(self._draws.permutation(batch.size)[: max(batch.size // _CUT, 1)])
        part = batches.rows_of(batch, rows)
        # A model may tie its rows together in ways that only show when it runs.
        with _unless_it_fails():
            size = self._comparison(objective, part, False).exact.result_bytes
            if any(self.gather(size * batch.size / part.size > _MOST_BYTES)):
                return part
        return batch

    def _inference(self, batch: Batch, training: Run) -> Comparison | None:
        objective = objectives.through_call(self.model, None, training=False)
        with _unless_it_fails():  # a model need not run outside its step
            found = self._comparison(objective, batch, False, " in inference")
            # Statistics that have not been learned yet blow the values up, in float32 too.
            sizes = [max(map(sampling.rms, r.path), default=0) for r in (found.exact, training)]
            has_statistics = any(
                map(keras_layers.own_statistics, keras_layers.all_layers(self.model))
            )
            is_untrained = has_statistics and sizes[0] > _STATISTICS_FIT * sizes[1]
            return None if any(self.gather(is_untrained)) else found
        return None

    def _search(self, whole: Comparison) -> list[Fault]:
        whole.harmless, faults = self._harmless, []
        is_slow = whole.exact.terms > _MOST_TERMS and batches.can_be_cut(self.model, whole.batch)
        if all(self.gather(is_slow)) and whole.fault(whole.products):
            first = batches.rows_of(whole.batch, np.arange(max(whole.batch.size // _CUT, 1)))
            arguments = (whole.objective, first, whole.backward, whole.label)
            with _unless_it_fails():
                if (found := self._comparison(*arguments).search()) and found.products:
                    marking.keep_in_float32(found.products)
                    faults.append(found._replace(with_tf32=0.0))
                    whole = self._comparison(arguments[0], whole.batch, *arguments[2:])
        if found := whole.search():
            marking.keep_in_float32(found.products)
            faults.append(found)
        self._harmless = max(self._harmless, whole.harmless)
        return faults


def _unless_it_fails() -> contextlib.AbstractContextManager[None]:
    kinds = (ValueError, TypeError, IndexError, AssertionError, RuntimeError, tf.errors.OpError)
    return contextlib.suppress(*kinds)


def _lacks_values(run: Run) -> bool:
    values = [*run.outputs, *run.losses, *run.gradients.values()]
    return any(np.isnan(array).any() for array in values if array.dtype.kind == "f")


@contextlib.contextmanager
def as_under_autocast(model: keras.Layer) -> Iterator[None]:
    """Whatever its policies. Products that are moved to float32 meanwhile go back afterwards."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(transactions.undone())
        if not marking.is_on(model):
            widening.widen(model)
            stack.enter_context(probe.under_float32_policies(model))
            raw = keras_layers.preprocessing_layers(model)
            marking.set_dtype(model, "float16", dict.fromkeys(raw, "it preprocesses"))
        yield


def names(model: keras.Layer, products: dict[ProductId, str]) -> str:
    paths = layer_names.paths_with_model(model)
    by_layer: dict[keras.Layer, list[str]] = collections.defaultdict(list)
    for (layer, number), op in products.items():
        by_layer[layer].append(f"{op} {number + 1}" if number else op)
    texts = [f"{paths[layer]!r} ({', '.join(ops)})" for layer, ops in by_layer.items()]
    more = len(texts) - _MOST_NAMES
    return ", ".join(texts[:_MOST_NAMES]) + (f" and {more} more layers" if more > 0 else "")


def cause(model: keras.Layer, fault: Fault) -> str:
    """A sentence about the fault."""
    what = fault.what[0].upper() + fault.what[1:]
    if fault.error < sampling.NOT_FINITE:
        text = f"{what} is {fault.error:.1%} off float32's"
    else:
        text = f"{what} is not finite, unlike float32's"
    if fault.products:
        return f"{text}, because of the rounding in {names(model, fault.products)}."
    return f"{text}, and no few products are to blame." if not fault.with_tf32 else f"{text}."


def about_tf32(fault: Fault) -> str:
    if not fault.with_tf32:
        return ""
    return (
        "This card runs float32 products in TF32, which has no more digits than float16, and that "
        f"leaves an error of {fault.with_tf32:.1%}. Turn it off before the model first runs, "
        "with `tf.config.experimental.enable_tensor_float_32_execution(False)`."
    )


def message(model: keras.Layer, faults: Sequence[Fault]) -> str:
    """What `autocast` tells the user of them."""
    sentences: list[str] = []
    for fault in faults:
        sentences.append(cause(model, fault))
        if count := len(fault.products):
            subject = "That product runs" if count == 1 else f"Those {count} products run"
            sentences.append(
                f"{subject} in float32 from now on, which leaves {fault.remaining:.2%}."
            )
        elif not fault.with_tf32:
            sentences.append(
                "The results may be wrong. Name the delicate layers in `keep_float32`, or turn "
                '`autocast` off with `dtype="float32"`.'
            )
    sentences.append(next(filter(None, map(about_tf32, faults)), ""))
    return "`autocast` has compared the model with float32. " + " ".join(sentences).strip()
