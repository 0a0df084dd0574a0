"""Marks each layer with the type of its products, and applies that while the layer is called."""

from __future__ import annotations

import contextlib
import contextvars
import functools
import itertools
import weakref
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from tf_mixed import floats, internals, scopes
from tf_mixed.casting import calls, clusters, payoff, pooling, products, remembered, slices, summary
from tf_mixed.casting.summary import ProductRow
from tf_mixed.graph.call import Call

_SUSPENDED = contextvars.ContextVar("suspended", default=False)
_MODELS: weakref.WeakSet[keras.Layer] = weakref.WeakSet()  # all that `set_dtype` was given
_KEYS = itertools.count()
_ATTRIBUTE = "_tf_mixed_autocast"  # the attribute of a layer
_METHODS = ("call", "quantized_call")  # Keras runs one or the other
_FUNCTIONS = ("train_function", "test_function", "predict_function")


class Product(NamedTuple):
    layer: keras.Layer
    number: int  # how many come before it in a call of that layer


# Runs a product. Unless it must stay in float32, the last argument would run it in float16.
Trial = Callable[[Product, Call, Callable[[], tf.Tensor] | None], tf.Tensor]
_TRIAL = contextvars.ContextVar[tuple[Trial, int] | None]("trial", default=None)


class _Position:
    """Numbers the products in one call of a layer.

    A graph holds a loop's body once, and both branches of a conditional. So from the first product
    in such a body or in a traced function on, the numbers are only lower bounds of the eager ones.
    """

    def __init__(self) -> None:
        self._graph, self._count, self.is_exact = internals.current_graph(), 0, True

    def take(self) -> int:
        self.is_exact &= internals.current_graph() is self._graph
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
    def applied(self) -> Iterator[None]:
        if _SUSPENDED.get():
            yield
            return
        key = (self.key, AutocastCall.latest_key, (trial := _TRIAL.get()) and trial[1])
        position = _Position()
        handler = calls.Handler(
            functools.partial(self._multiply, position),
            self._note,
            functools.partial(self._note_function, position),
        )
        with (
            calls.handled_by(handler, key),
            pooling.fused(self.dtype != "float32"),
            summary.within_call(),
        ):
            yield

    def _multiply(self, position: _Position, call: Call) -> tf.Tensor:
        caller = internals.caller()
        # A product that was left in float32 stays so when a layer differentiates or vectorizes it.
        if caller.is_transformation:
            return calls.run(call)
        reason, call = self.reason, products.with_known_width(call)
        if not reason and caller.is_numerical_routine:
            reason = "it is a step of a solver, or of an image or signal function"
        reason = reason or products.reason_for_float32(
            call, bool(internals.own_statistics(self.layer))
        )
        if position.may_be(place := position.take(), self.kept):
            reason = reason or "its rounding does harm"
        if trial := _TRIAL.get():
            has_choice = self.dtype == "float16" and not reason
            narrow = functools.partial(self._multiply_as_in_a_step, call) if has_choice else None
            return trial[0](Product(self.layer, place), call, narrow)
        reason = reason or payoff.reason_for_float32(
            call, clusters.could_fuse(call, self._marked_shapes), self.size
        )
        ledger = remembered.current() if self.dtype == "float16" else None
        number = ledger.next_number() if ledger else None
        if reason:
            result = calls.run(call)
        else:
            clusters.fuse_if_possible(call, self._marked_shapes)
            result = products.multiply(tf.as_dtype(self.dtype), call, number=number)
        dtype = backward = "float32" if reason else self.dtype
        if not reason and products.has_wide_gradient(call):
            backward = f"{dtype} and float32"
        shapes = summary.shapes(call.op_type, call.operands)
        op_type = "MatMul" if not reason and products.is_flattened(call) else call.op_type
        self._add(ProductRow(op_type, shapes, dtype, backward, reason), caller)
        return result

    def _multiply_as_in_a_step(self, call: Call) -> tf.Tensor:
        with slices.as_if_compiled([w.shape for w in internals.own_weights(self.layer)]):
            return products.multiply(tf.float16, call)

    def _note(self, op_type: str, operands: Sequence[tf.Tensor]) -> None:
        if _TRIAL.get() or (caller := internals.caller()).is_transformation:
            return
        self._add(_unchanged_product(op_type, operands, self.reason), caller)

    def _note_function(self, position: _Position, graph: tf.Graph, is_frozen: bool) -> None:
        position.is_exact = False
        if _TRIAL.get():
            return
        caller = internals.caller()
        if summary.add_traced(graph, caller.place_in_loop) or not is_frozen:
            return
        reason = self.reason or "it is in a function that was loaded or traced before"
        for number, (op_type, operands) in enumerate(calls.products_in(graph)):
            place = caller.place_in_loop and (caller.place_in_loop, number)
            self._add(
                _unchanged_product(op_type, operands, reason), caller._replace(place_in_loop=place)
            )

    def _add(self, product: ProductRow, caller: internals.Caller) -> None:
        if caller.has_custom_gradient:
            product = product._replace(backward="custom, not autocast")
        self.log.add(product, caller.place_in_loop)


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


class _WrappedMethod:
    """Stands in for a method of one layer, and runs it under the layer's current setting."""

    def __init__(self, layer: keras.Layer, method: Callable[..., Any]) -> None:
        functools.update_wrapper(self, method, updated=())
        self.layer, self.method = layer, method

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("method"), name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # Do not add `do_not_convert`: AutoGraph reaches the method through this function.
        with vars(self.layer)[_ATTRIBUTE].applied():
            return self.method(*args, **kwargs)


def _of(layer: keras.Layer) -> AutocastCall | None:
    setting: AutocastCall | None = vars(layer).get(_ATTRIBUTE)
    return setting


def products_of(layer: keras.Layer) -> list[ProductRow]:
    """The products that it ran itself, or through layers that it made since `set_dtype`."""
    return list(setting.log.products) if (setting := _of(layer)) else []


def is_on(model: keras.Layer, dtypes: Container[str] = ("float16", "bfloat16")) -> bool:
    return any(setting.dtype in dtypes for setting in _settings_in(model))


def _settings_in(model: keras.Layer) -> list[AutocastCall]:
    return list(filter(None, map(_of, internals.all_layers(model))))


def wants_check(model: keras.Layer) -> bool:
    return any(setting.check and setting.dtype == "float16" for setting in _settings_in(model))


def latest_key_of(model: keras.Layer) -> int:
    """It changes with each `set_dtype` of the model or of a part."""
    return max((setting.key for setting in _settings_in(model)), default=-1)


def kept_products(model: keras.Layer) -> list[Product]:
    return [Product(s.layer, number) for s in _settings_in(model) for number in sorted(s.kept)]


def keep_in_float32(chosen: Iterable[Product]) -> None:
    """Until the next `set_dtype`. It reaches every `tf.function`, even one that has run."""
    for layer, number in chosen:
        vars(layer)[_ATTRIBUTE].kept |= {number}
        internals.retrace_all_functions()


def any_under_autocast(variables: Iterable[Any]) -> bool:
    """Whether any of `variables` is a weight of a model that runs under `autocast`."""
    known = {id(weight.value) for model in _MODELS if is_on(model) for weight in model.weights}
    return any(id(floats.backend_value(variable)) in known for variable in variables)


def set_dtype(
    model: keras.Layer, dtype: str, kept: Mapping[keras.Layer, str], check: bool = True
) -> None:
    """Sets `model` to `dtype`, but for the layers in `kept`, which maps to the reason."""
    _MODELS.add(model)
    size = payoff.ModelSize(model)
    reasons = {part: why for layer, why in kept.items() for part in internals.all_layers(layer)}
    for layer in internals.all_layers(model):
        reason = "autocast is off" if dtype == "float32" else reasons.get(layer, "")
        vars(layer)[_ATTRIBUTE] = AutocastCall(layer, dtype, reason, size, check)
        for name in _METHODS:
            if not isinstance(method := getattr(layer, name), _WrappedMethod):
                vars(layer)[name] = _WrappedMethod(layer, method)
    for holder in _models_that_run(model):
        for name in _FUNCTIONS:
            setattr(holder, name, None)


def _models_that_run(model: keras.Layer) -> list[keras.Model]:
    """The models inside `model`, and those under `autocast` that share a layer with it."""
    layers = set(internals.all_layers(model))
    holders = (other for other in _MODELS if not layers.isdisjoint(internals.all_layers(other)))
    return [holder for holder in (*layers, *holders) if isinstance(holder, keras.Model)]


@contextlib.contextmanager
def undone(model: keras.Layer, only_on_error: bool = False) -> Iterator[None]:
    """Takes back each `set_dtype` and `keep_in_float32` of `model` in a block."""
    names, was_known = (_ATTRIBUTE, *_METHODS, *_FUNCTIONS), model in _MODELS
    layers = {*internals.all_layers(model), *_models_that_run(model)}
    before = {x: {name: vars(x)[name] for name in names if name in vars(x)} for x in layers}
    kept = {setting: setting.kept for setting in _settings_in(model)}

    def undo() -> None:
        for layer, attributes in before.items():
            for name in names:
                vars(layer).pop(name, None)
            vars(layer).update(attributes)
        for setting, numbers in kept.items():
            setting.kept = numbers
        if not was_known:
            _MODELS.discard(model)

    with contextlib.ExitStack() as stack:
        stack.callback(undo)
        stack.enter_context(contextlib.nullcontext() if only_on_error else internals.traces_kept())
        yield
        if only_on_error:
            stack.pop_all()


@contextlib.contextmanager
def suspended() -> Iterator[None]:
    """Lets every model run as it would without `autocast`, in this thread."""
    with scopes.assigned(_SUSPENDED, True), internals.traced_as("suspended"):
        yield


def on_trial(trial: Trial) -> contextlib.AbstractContextManager[None]:
    """Hands each product of a model under `autocast` to `trial`, in this thread."""
    return scopes.assigned(_TRIAL, (trial, next(_KEYS)))
