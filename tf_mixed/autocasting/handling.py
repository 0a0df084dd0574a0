"""Runs each product in one call of a marked layer, as `decisions.py` has it."""

from __future__ import annotations

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol, final

import keras
import tensorflow as tf

from tf_mixed import finite, scopes
from tf_mixed.autocasting import decisions, occasions, opaque, payoff, summary
from tf_mixed.autocasting.decisions import Decision, LayerSetting, ProductId
from tf_mixed.autocasting.fusion import clusters, pooling
from tf_mixed.autocasting.products import (
    callers,
    calls,
    delayed_scales,
    multiplying,
    stored_products,
    switches,
)
from tf_mixed.autocasting.products.callers import Requester
from tf_mixed.autocasting.products.switches import Precision, Switch
from tf_mixed.autocasting.weights import quantized, storage
from tf_mixed.compare import modes
from tf_mixed.compat import keras_layers, tf_graphs, tf_tapes, tf_traces
from tf_mixed.graph import op_types, walk
from tf_mixed.graph.call import Call


class TrialNotes(Protocol):
    """The check's view of a model while that is traced."""

    def switch_for(self, product: ProductId, call: Call, gains: bool) -> Switch:
        """For a product that may run in float16. `gains` says whether it does, at this size."""

    def product(self, layer: keras.Layer, call: Call, result: tf.Tensor) -> None:
        """Learns of each product of the forward pass."""

    def output(self, structure: Any) -> None:
        """Learns what each of the outermost layers under `autocast` returns."""


_TRIAL = contextvars.ContextVar[TrialNotes | None]("trial", default=None)
_RUNNING = contextvars.ContextVar["_LayerCall | None"]("running", default=None)


@contextlib.contextmanager
def on_trial(trial: TrialNotes) -> Iterator[None]:
    """Hands each product of a model under `autocast` to `trial`, in this thread."""
    with scopes.assigned(_TRIAL, trial), tf_traces.traced_as(tf_traces.Version()):
        yield


def _current_trial() -> TrialNotes | None:
    return None if tf.executing_eagerly() else _TRIAL.get()  # a layer may build itself eagerly


@tf.autograph.experimental.do_not_convert
def after_call(outputs: Any) -> Any:
    if (trial := _current_trial()) and not calls.is_handled():
        trial.output(outputs)
    return outputs


@tf.autograph.experimental.do_not_convert
@contextlib.contextmanager
def around_call(
    layer: keras.Layer,
    setting: LayerSetting,
    log: summary.ProductLog,
    args: Sequence[Any],
    kwargs: dict[str, Any],
) -> Iterator[None]:
    """Goes around a call of the layer with these arguments."""
    if tf_tapes.is_recording() or modes.current().is_training:
        quantized.stop_rounding_inputs(layer)
    if modes.current().is_suspended:
        with (
            storage.read_as_float32(layer),
            calls.handled_by(calls.Handler(lambda call, _: _in_float32(call)), "suspended"),
            quantized.keras_gradients_under(_plain if keras_layers.is_quantized(layer) else None),
            opaque.attributed_to(layer),
        ):
            yield
        return
    tf_traces.depend_on([setting.version])
    own, is_quantized = _LayerCall(layer, setting, log), keras_layers.is_quantized(layer)
    with (
        scopes.assigned(_RUNNING, own),
        storage.read_as_float32(layer),
        calls.handled_by(calls.Handler(own.multiply, own.note, own.note_function), setting.version),
        quantized.keras_gradients_under(own.backward_context if is_quantized else None),
        pooling.fused(setting.dtype != "float32" and not _TRIAL.get()),
        contextlib.nullcontext() if _TRIAL.get() else log.within_call(layer, args, kwargs),
    ):
        yield


def _plain() -> Callable[[], contextlib.AbstractContextManager[None]]:
    """A float32 run needs no context, but its kernels too must be widened one at a time."""
    return contextlib.nullcontext


def bookmark() -> Callable[[], None]:
    """A function that has the running layer number its products from here on again."""
    own = _RUNNING.get()
    return functools.partial(vars(own).update, dict(vars(own))) if own else lambda: None


@final
class _LayerCall:
    """Numbers the products in one call of a layer, runs them, and logs them.

    A graph holds a loop's body once, and both branches of a conditional. So from the first product
    in such a body or in a traced function on, the numbers are only lower bounds of the eager ones.
    """

    def __init__(self, layer: keras.Layer, setting: LayerSetting, log: summary.ProductLog) -> None:
        self._layer, self._setting, self._log = layer, setting, log
        self._graph, self._count, self._is_exact = tf_graphs.current_graph(), 0, True

    def multiply(self, call: Call, requester: Requester) -> tf.Tensor:
        # A product that was left in float32 stays so when a layer differentiates or vectorizes it.
        if requester is Requester.TRANSFORMATION:
            return calls.run(call)
        call, (product, is_kept) = multiplying.with_known_width(call), self._next_product()
        place = (self._log.next_place(), product.number)  # a log lags behind in a function
        decision = decisions.of_forward(self._layer, self._setting, call, place, requester, is_kept)
        if trial := _current_trial():
            result = self._run_on_trial(trial, product, call, decision, is_kept)
            trial.product(self._layer, call, result)
            return result
        delayed = delayed_scales.current() if self._setting.dtype == "float16" else None
        result = self._run(call, decision, delayed.next_number() if delayed else None)
        self._add(decision, callers.place_in_loop())
        return result

    def backward_context(self) -> Callable[[], contextlib.AbstractContextManager[None]]:
        """For the gradient of a quantized layer. Its product takes a place in the forward pass."""
        (product, is_kept), place = self._next_product(), self._log.next_place()

        def multiply(call: Call, _: Requester) -> tf.Tensor:
            decision = decisions.of_quantized_gradient(self._setting, call, place, is_kept)
            if trial := _current_trial():
                return self._run_on_trial(trial, product, call, decision, is_kept)
            return self._run(call, decision)

        return lambda: calls.handled_by(calls.Handler(multiply), self._setting.version)

    def note(self, op_type: str, operands: Sequence[tf.Tensor]) -> None:
        decision = decisions.unchanged(op_type, operands, self._setting.reason)
        self._add(decision, callers.place_in_loop())

    def note_function(self, graph: tf.Graph, is_frozen: bool) -> None:
        self._is_exact, place = False, callers.place_in_loop()
        if summary.add_traced(graph, place) or not is_frozen:
            return
        reason = self._setting.reason or "it is in a function that was loaded or traced before"
        for number, op in enumerate(walk.nested_ops(graph.get_operations())):
            if op.type in op_types.PRODUCTS and len(op.inputs) > 1:
                decision = decisions.unchanged(op.type, Call.of(op).operands, reason)
                self._add(decision, place and (place, number))

    def _next_product(self) -> tuple[ProductId, bool]:
        """Also whether it may be one that the check has moved."""
        self._is_exact &= tf_graphs.current_graph() is self._graph
        number, self._count = self._count, self._count + self._is_exact
        product = ProductId(self._layer, number, and_later=not self._is_exact)
        return product, any(product.may_be(*other) for other in self._setting.kept)

    def _run_on_trial(
        self, trial: TrialNotes, product: ProductId, call: Call, decision: Decision, is_kept: bool
    ) -> tf.Tensor:
        could_gain = not decision.reason or decision.reason.startswith(payoff.TOO_SMALL)
        if is_kept or not could_gain or self._setting.dtype != "float16":
            return _in_float32(call)
        return _narrow(trial.switch_for(product, call, gains=not decision.reason), call)

    def _run(self, call: Call, decision: Decision, number: int | None = None) -> tf.Tensor:
        if decision.reason:
            return _in_float32(call)
        if decision.is_worth_compiling:
            clusters.fuse_if_possible(call, self._setting.marked_shapes)
        if decision.dtype == "float16" and _is_only_tried_out():
            return _narrow(switches.ALWAYS_NARROW, call)
        return _narrow(tf.as_dtype(decision.dtype), call, number)

    def _add(self, decision: Decision, place_in_loop: Any) -> None:
        if callers.has_custom_gradient():
            backward = "custom, not autocast"
            if keras_layers.is_quantized(self._layer):
                is_integer = tf.as_dtype(decision.dtype).is_integer and not self._setting.kept
                backward = self._setting.dtype if is_integer else decision.dtype
            decision = decision._replace(backward=backward)
        self._log.add(decision, place_in_loop)


def _is_only_tried_out() -> bool:
    """Whether a CPU will measure it in a plain graph of Keras's own, which is never exported."""
    if tf.executing_eagerly() or clusters.will_be_fused() or not finite.on_cpu():
        return False
    is_judged = (delayed := delayed_scales.current()) and delayed.can_refuse
    return bool(occasions.current()) and not is_judged


def _in_float32(call: Call) -> tf.Tensor:
    if tf.executing_eagerly() and not tf_tapes.is_recorded(call.operands):
        return calls.run(call)  # a stored weight has been widened already, and no tape keeps that
    stored = stored_products.as_einsum(call)
    return stored_products.multiply(tf.float32, stored) if stored else calls.run(call)


def _narrow(dtype: Precision, call: Call, number: int | None = None) -> tf.Tensor:
    if stored := stored_products.as_einsum(call):
        return stored_products.multiply(dtype, stored, number)
    return multiplying.multiply(dtype, call, number=number)
