"""Decides how each product of a marked layer runs, and notes that for the summary."""

from __future__ import annotations

import contextlib
import contextvars
import functools
import itertools
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from tf_mixed import scopes
from tf_mixed.autocasting import payoff, summary
from tf_mixed.autocasting.delayed import tracking
from tf_mixed.autocasting.fusion import clusters, pooling
from tf_mixed.autocasting.products import callers, calls, multiplying, slices, stored_products
from tf_mixed.autocasting.summary import ProductRow
from tf_mixed.autocasting.weights import quantized, storage
from tf_mixed.compat import keras_layers, tf_graphs, tf_tapes, tf_traces
from tf_mixed.graph.call import Call

_SUSPENDED = contextvars.ContextVar("suspended", default=False)
_KEYS = itertools.count()
QUANTIZED = ("int8", "int4")  # Keras gives such layers a gradient of their own


class Product(NamedTuple):
    layer: keras.Layer
    number: int  # how many come before it in a call of that layer


Way = Callable[[], tf.Tensor]
# Runs a product in one of two ways: in float32, or, unless it must stay so, in float16.
Trial = Callable[[Product, Call, Way, Way | None], tf.Tensor]
_TRIAL = contextvars.ContextVar[tuple[Trial, int] | None]("trial", default=None)


class _Position:
    """Numbers the products in one call of a layer.

    A graph holds a loop's body once, and both branches of a conditional. So from the first product
    in such a body or in a traced function on, the numbers are only lower bounds of the eager ones.
    """

    def __init__(self) -> None:
        self._graph, self._count, self.is_exact = tf_graphs.current_graph(), 0, True

    def take(self) -> int:
        self.is_exact &= tf_graphs.current_graph() is self._graph
        number, self._count = self._count, self._count + self.is_exact
        return number

    def may_be(self, number: int, others: Iterable[int]) -> bool:
        return any(other == number or (other > number and not self.is_exact) for other in others)


class AutocastCall:
    """Handles one layer's products. Each `set_dtype` makes a new one, which Keras never saves."""

    latest_key = -1  # a `tf.function` inside a model is traced anew after each change

    def __init__(
        self, layer: keras.Layer, dtype: str, reason: str, size: payoff.ModelSize, check: bool
    ) -> None:
        self.layer, self.reason, self.size, self.check = layer, reason, size, check
        self.kept = frozenset[int]()  # the numbers of the products that rounding harms
        self._marked_shapes: set[str] = set()
        self.dtype = "float32" if reason else dtype
        self.log = summary.Log()
        # Traces are kept by a number, so that a long-lived function keeps no layer alive.
        self.key = AutocastCall.latest_key = next(_KEYS)

    @tf.autograph.experimental.do_not_convert
    @contextlib.contextmanager
    def applied(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Iterator[None]:
        """Goes around a call of the layer with these arguments."""
        if _SUSPENDED.get():
            handler = calls.Handler(_in_float32)
            with (
                storage.read_as_float32(self.layer),
                calls.handled_by(handler, "suspended"),
                quantized.keras_gradients_under(None),
            ):
                yield
            return
        key = (self.key, AutocastCall.latest_key, (trial := _TRIAL.get()) and trial[1])
        position = _Position()
        handler = calls.Handler(
            functools.partial(self._multiply, position),
            self._note,
            functools.partial(self._note_function, position),
        )
        is_lossy = kwargs.get("reverse") and keras_layers.rounds_inputs_of_logits(self.layer)
        if is_lossy and not keras_layers.in_stateless_scope() and tf_tapes.is_recorded(args):
            warnings.warn(lost_gradient_message(self.layer), stacklevel=2)
        backward = functools.partial(self._backward_context, position, key)
        with (
            storage.read_as_float32(self.layer),
            calls.handled_by(handler, key),
            quantized.keras_gradients_under(backward if self._is_quantized else None),
            pooling.fused(self.dtype != "float32"),
            summary.within_call(),
        ):
            yield

    @property
    def _is_quantized(self) -> bool:
        return self.layer.quantization_mode in QUANTIZED

    def _multiply(self, position: _Position, call: Call) -> tf.Tensor:
        caller = callers.caller()
        # A product that was left in float32 stays so when a layer differentiates or vectorizes it.
        if caller.is_transformation:
            return calls.run(call)
        reason, call = self.reason, multiplying.with_known_width(call)
        if not reason and caller.is_numerical_routine:
            reason = "it is a step of a solver, or of an image or signal function"
        has_state = bool(keras_layers.own_statistics(self.layer)) and not self._is_quantized
        reason = reason or multiplying.reason_for_float32(call, has_state)
        if position.may_be(place := position.take(), self.kept):
            reason = reason or "its rounding does harm"
        if _TRIAL.get():
            return self._on_trial(place, call, bool(reason))
        stored = [storage.stored_dtype(x) for x in call.operands if "Conv" not in call.op_type]
        reason = reason or payoff.reason_for_float32(
            call,
            clusters.could_fuse(call, self._marked_shapes),
            self.size,
            is_stored_narrow=self.dtype in stored,
        )
        ledger = tracking.current() if self.dtype == "float16" else None
        number = ledger.next_number() if ledger else None
        if reason:
            result = _in_float32(call)
        else:
            clusters.fuse_if_possible(call, self._marked_shapes)
            result = _narrow(tf.as_dtype(self.dtype), call, number)
        dtype = backward = "float32" if reason else self.dtype
        if not reason and multiplying.has_wide_gradient(call):
            backward = f"{dtype} and float32"
        shapes = summary.shapes(call.op_type, call.operands)
        op_type = "MatMul" if not reason and multiplying.is_flattened(call) else call.op_type
        self._add(ProductRow(op_type, shapes, dtype, backward, reason), caller)
        return result

    def _on_trial(self, place: int, call: Call, must_be_wide: bool) -> tf.Tensor:
        def as_in_a_step() -> tf.Tensor:
            with slices.as_if_compiled([w.shape for w in keras_layers.own_weights(self.layer)]):
                return _narrow(tf.float16, call)

        trial, wide = _TRIAL.get(), functools.partial(_in_float32, call)
        assert trial is not None
        has_choice = self.dtype == "float16" and not must_be_wide
        return trial[0](
            Product(self.layer, place), call, wide, as_in_a_step if has_choice else None
        )

    def _backward_context(
        self, position: _Position, key: Any
    ) -> Callable[[], contextlib.AbstractContextManager[None]]:
        """For the gradient of a quantized layer. Its product takes a place in the forward pass."""
        place = position.take()
        is_kept = self.dtype == "float32" or position.may_be(place, self.kept)

        def multiply(call: Call) -> tf.Tensor:
            is_wide = is_kept or bool(multiplying.reason_for_float32(call, has_state=False))
            if _TRIAL.get():
                return self._on_trial(place, call, is_wide)
            is_fused = clusters.could_fuse(call, self._marked_shapes)
            if is_wide or payoff.reason_for_float32(call, is_fused, self.size, is_gradient=True):
                return calls.run(call)
            clusters.fuse_if_possible(call, self._marked_shapes)
            return multiplying.multiply(tf.as_dtype(self.dtype), call)

        return lambda: calls.handled_by(calls.Handler(multiply), key)

    def _note(self, op_type: str, operands: Sequence[tf.Tensor]) -> None:
        if _TRIAL.get() or (caller := callers.caller()).is_transformation:
            return
        self._add(_unchanged_product(op_type, operands, self.reason), caller)

    def _note_function(self, position: _Position, graph: tf.Graph, is_frozen: bool) -> None:
        position.is_exact = False
        if _TRIAL.get():
            return
        caller = callers.caller()
        if summary.add_traced(graph, caller.place_in_loop) or not is_frozen:
            return
        reason = self.reason or "it is in a function that was loaded or traced before"
        for number, (op_type, operands) in enumerate(calls.products_in(graph)):
            place = caller.place_in_loop and (caller.place_in_loop, number)
            self._add(
                _unchanged_product(op_type, operands, reason), caller._replace(place_in_loop=place)
            )

    def _add(self, product: ProductRow, caller: callers.Caller) -> None:
        if caller.has_custom_gradient and self._is_quantized:
            is_integer = tf.as_dtype(product.dtype).is_integer and not self.kept
            product = product._replace(backward=self.dtype if is_integer else product.dtype)
        elif caller.has_custom_gradient:
            product = product._replace(backward="custom, not autocast")
        self.log.add(product, caller.place_in_loop)


def _in_float32(call: Call) -> tf.Tensor:
    if tf.executing_eagerly() and not tf_tapes.is_recorded(call.operands):
        return calls.run(call)  # a stored weight has been widened already, and no tape keeps that
    stored = stored_products.as_einsum(call)
    return stored_products.multiply(tf.float32, stored) if stored else calls.run(call)


def _narrow(dtype: tf.DType, call: Call, number: int | None = None) -> tf.Tensor:
    if stored := stored_products.as_einsum(call):
        return stored_products.multiply(dtype, stored, number)
    return multiplying.multiply(dtype, call, number=number)


def lost_gradient_message(layer: keras.Layer) -> str:
    return (
        f"The embedding {layer.name!r} is quantized, and rounds the inputs of its logits. "
        "Keras gives that rounding no gradient, so all the layers before it would learn from a "
        "wrong one, with `autocast` or without. Leave it out: "
        f"`model.quantize(mode, filters=lambda layer: layer.name != {layer.name!r})`."
    )


def _unchanged_product(op_type: str, operands: Sequence[tf.Tensor], reason: str) -> ProductRow:
    """A product that `autocast` cannot change. Without a `reason`, its op or its type is why."""
    dtype = next((t.dtype for t in operands if t.dtype != tf.variant), tf.float32)
    cause = "its operands are not float32"
    if op_type.startswith("CudnnRNN"):
        cause = "it is cuDNN's fused op, which `use_cudnn=False` avoids"
    elif dtype == tf.float32:
        cause = "it is a fused or sparse op"
    backward = "none" if dtype.is_integer else dtype.name
    return ProductRow(
        op_type, summary.shapes(op_type, operands), dtype.name, backward, reason or cause
    )


@contextlib.contextmanager
def suspended() -> Iterator[None]:
    """Lets every model run as it would without `autocast`, in this thread."""
    with scopes.assigned(_SUSPENDED, True), tf_traces.traced_as("suspended"):
        yield


def on_trial(trial: Trial) -> contextlib.AbstractContextManager[None]:
    """Hands each product of a model under `autocast` to `trial`, in this thread."""
    return scopes.assigned(_TRIAL, (trial, next(_KEYS)))
