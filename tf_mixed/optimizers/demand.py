"""Whether a step needs a loss scale. One under `autocast` does not: its products scale themselves.

A scale that is not needed can do harm, since a custom gradient that clips would see it.
"""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Sequence
from typing import Any, final

import keras
import tensorflow as tf

from tf_mixed import floats
from tf_mixed.compat import tf_graphs, tf_tapes
from tf_mixed.graph import self_scaled

# `autocast` enters each model here, with a function that says whether it is still on.
SELF_SCALING = weakref.WeakKeyDictionary[keras.Layer, Callable[[keras.Layer], bool]]()


@final
class Demand:
    """Where it is not presumed, a scale is needed once a step has computed in float16.

    An eager step has no graph to read, so Keras's global policy stands for it. If that is not
    float16, the ops of the first backward pass decide for all later steps.

    Attributes:
        is_needed: By the latest step.
        is_under_autocast: Whether the model that was last fitted is. A custom loop's tape tells.
    """

    def __init__(self, is_presumed: bool) -> None:
        self.is_needed = self._is_presumed = is_presumed
        self.is_under_autocast = self._has_met_float16 = self._has_watched = False
        self._first_backward_pass = contextlib.ExitStack()

    @property
    def is_waived(self) -> bool:
        """Whether a scale that was asked for is left off, for the sake of `autocast`."""
        return self._is_presumed and not self.is_needed

    @property
    def was_misjudged(self) -> bool:
        """Whether it was, and the backward pass then turned out to need it."""
        return self.is_waived and self._has_met_float16

    def note_loss(self) -> None:
        """Call it as a loss is about to be scaled."""
        self.end_step()
        self.is_needed = self._presumes(lambda own: tf_tapes.is_recorded([v.handle for v in own]))
        if self.is_needed:
            return
        self.is_needed = self._has_met_float16 = self._has_met_float16 or computes_in_float16()
        if tf.executing_eagerly() and not (self.is_needed or self._has_watched):
            self._has_watched = True
            self._first_backward_pass.enter_context(tf_tapes.after_each_op(self._look_at))

    def note_unscaled_loss(self, sources: Sequence[Any]) -> None:
        """For gradients with respect to `sources`, if no loss was ever scaled."""
        known = {id(floats.backend_value(source)) for source in sources}
        self.is_needed = self._presumes(lambda own: not known.isdisjoint(map(id, own)))

    def end_step(self) -> None:
        self._first_backward_pass.close()

    def _presumes(self, uses_any: Callable[[list[tf.Variable]], bool]) -> bool:
        if not self._is_presumed or self.is_under_autocast:
            return False
        models = [model for model, is_on in list(SELF_SCALING.items()) if is_on(model)]
        weights = (weight.value for model in models for weight in model.weights)
        return not uses_any([weight for weight in weights if isinstance(weight, tf.Variable)])

    def _look_at(self, op_type: str, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
        if self_scaled.SELF_SCALED not in tf.get_current_name_scope():
            tensors = filter(tf.is_tensor, (*inputs, *outputs))
            self._has_met_float16 |= any(tensor.dtype == tf.float16 for tensor in tensors)


def computes_in_float16() -> bool:
    if (graph := tf_graphs.current_graph()) is not None:
        return self_scaled.computes_in_float16(graph.get_operations())
    return bool(keras.mixed_precision.global_policy().compute_dtype == "float16")
