"""Keeps frozen weights in 16 bits, in a model that computes in float32.

While a layer runs under `autocast`, such a weight reads as a float32 tensor. That tensor knows its
16-bit form, so `stored_products.py` can multiply by that instead, and a graph never computes it.

A weight that trains or is moved is *promoted*: its Keras variable gets a float32 one of
TensorFlow's. That must wait until training begins, since a user may still freeze the model.
"""

from __future__ import annotations

import contextlib
import contextvars
import functools
import math
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from tf_mixed import floats, scopes, transactions
from tf_mixed.autocasting.fusion import clusters
from tf_mixed.compare import modes
from tf_mixed.compat import keras_layers, patches, tf_graphs, tf_tapes, tf_traces
from tf_mixed.graph import self_scaled

DTYPES = ("float16", "bfloat16")
_FEW_ENTRIES = 2**24
_NEAR, _NEAR_IN_16_BITS = 2.0**-1, 2.0**-8  # of a weight's norm: a step, and no replacement
_NARROW = "_tf_mixed_narrow"  # the attribute of a widened tensor
# What the running layer has read, so that eager code widens each weight once. None outside a layer.
_READS = contextvars.ContextVar[dict[Hashable, tf.Tensor] | None]("reads", default=None)

# While a file is loaded, the ids of the weights that keep all the digits which it gives them.
_LOADED = contextvars.ContextVar[set[int] | None]("loaded", default=None)
_WAS_STORED = "_tf_mixed_was_stored"  # the attribute of a variable


class _NarrowForm(NamedTuple):
    dtype: str
    make: Callable[[], tf.Tensor]


class StoredVariable(keras.Variable):
    """A 16-bit weight. Outside the layers of its model, it is a plain variable."""

    @property
    def value(self) -> Any:
        value, reads = super().value, _READS.get()
        if reads is None:
            return value
        if not isinstance(value, tf.Variable):  # a stateless scope has replaced it
            return tf.cast(value, tf.float32)
        if (key := (id(self), tf_graphs.current_graph())) not in reads:
            reads[key] = _widened(value.value)
        return reads[key]

    @property
    def dtype(self) -> str:
        return str(super().dtype) if _READS.get() is None else "float32"

    @property
    def handle(self) -> tf.Tensor:
        return self._value.handle

    def sparse_read(self, indices: Any, name: str | None = None) -> tf.Tensor:
        """`tf.gather` calls this, so that an embedding widens only the rows that it looks up."""
        if _READS.get() is None or not isinstance(variable := super().value, tf.Variable):
            return tf.gather(self.value, indices, name=name)
        return _widened(lambda: variable.sparse_read(indices), is_weight=False)

    def assign(self, value: Any) -> Any:
        """Rounding would stall a moving average, so a weight that the program moves is promoted."""
        if not modes.is_dry_run() and self._is_moved_by(value):
            promote([self])
        return keras.Variable.assign(self, value)

    def _is_moved_by(self, value: Any) -> bool:
        """Eager code may also replace it, as by other pretrained weights. Those lie far away."""
        if (eligible := _LOADED.get()) is not None and id(self) not in eligible:
            return False
        if _READS.get() is not None or not tf.executing_eagerly():
            return True
        if eligible is not None:
            return self.would_round(value)
        new, old = (tf.cast(floats.backend_value(x), tf.float32) for x in (value, self))
        most = _NEAR if self.would_round(value) else _NEAR_IN_16_BITS
        return bool(new.shape == old.shape and 0 < tf.norm(new - old) < most * tf.norm(old))

    def would_round(self, value: Any) -> bool:
        new = tf.cast(floats.backend_value(value), tf.float32)
        return bool(tf.reduce_any(new != tf.cast(tf.cast(new, self.dtype), tf.float32)))


def _widened(read: Callable[[], tf.Tensor], is_weight: bool = True) -> tf.Tensor:
    # Unrecorded, or a tape would keep the float32 tensor for a gradient that nobody wants.
    with tf_tapes.not_recorded(), tf.name_scope(self_scaled.SELF_SCALED):
        wide = tf.cast(narrow := tf.stop_gradient(read()), tf.float32)
    if is_weight:
        setattr(wide, _NARROW, _NarrowForm(narrow.dtype.name, lambda: narrow))
    return wide


def stored_dtype(tensor: Any) -> str:
    """Empty unless it is a stored weight, perhaps reshaped or transposed."""
    return str(getattr(tensor, _NARROW).dtype) if hasattr(tensor, _NARROW) else ""


def narrow_form(tensor: tf.Tensor) -> tf.Tensor:
    with tf.name_scope(self_scaled.SELF_SCALED):
        return getattr(tensor, _NARROW).make()


def converted_after(data: tf.Tensor) -> contextlib.AbstractContextManager[None]:
    """A plain graph would convert all weights as it starts, and hold the copies."""
    is_plain = modes.current().is_isolated or not clusters.will_be_fused()
    is_graph = tf.is_symbolic_tensor(data)
    return tf.control_dependencies([data]) if is_plain and is_graph else contextlib.nullcontext()


def store(variable: keras.Variable) -> None:
    _install()
    _set_class(variable, StoredVariable)
    transactions.assign(vars(variable), _WAS_STORED, True)


def history_of(variable: keras.Variable) -> str:
    """Its type if it is stored in 16 bits, or was until it was promoted. Otherwise empty."""
    return str(variable.dtype) if _WAS_STORED in vars(variable) else ""


def store_as(variable: keras.Variable, dtype: str) -> None:
    """Gives a float32 weight that history."""
    if dtype in DTYPES:
        _convert(variable, dtype)
        store(variable)
    vars(variable)[_WAS_STORED] = True


def loaded(model: Any) -> contextlib.AbstractContextManager[None]:
    """Goes around a load. A file may not say what was trained, but that is cheap to presume."""
    is_cheap = isinstance(model, keras.Layer) and is_cheap_to_promote(model)
    return scopes.assigned(_LOADED, set(map(id, model.trainable_weights if is_cheap else ())))


def _set_class(variable: keras.Variable, kind: type) -> None:
    transactions.on_undo(_set_class, variable, type(variable))
    variable.__class__ = kind


@contextlib.contextmanager
def read_as_float32(layer: keras.Layer) -> Iterator[None]:
    """Goes around a layer's call. Under a gradient tape, training has begun."""
    is_training = tf_tapes.is_recording() or modes.current().is_training
    if _READS.get() is None and is_training and not modes.is_dry_run():
        promote_trained(layer)
    with scopes.assigned(_READS, {}):
        yield


def stored_weights(model: keras.Layer) -> list[keras.Variable]:
    weights = model.weights if _install.cache_info().currsize else []  # spares most programs a walk
    return [weight for weight in weights if isinstance(weight, StoredVariable)]


def promote_trained(model: keras.Layer) -> None:
    """Promotes the trainable weights, and the statistics that trainable layers keep."""
    if stored_weights(model):
        promote(model.trainable_weights)
        for layer in keras_layers.all_layers(model):
            if layer.trainable and not layer.quantization_mode:
                promote(w for w in keras_layers.own_statistics(layer) if len(w.shape) <= 1)


def is_cheap_to_promote(model: keras.Layer) -> bool:
    """Whether the trainable weights are few, or no more than the frozen ones."""
    trainable, frozen = (
        sum(math.prod(w.shape) for w in stored_weights(model) if w.trainable == wanted)
        for wanted in (True, False)
    )
    return trainable <= max(frozen, _FEW_ENTRIES)


def promote(variables: Iterable[Any]) -> None:
    for variable in variables:
        if isinstance(variable, StoredVariable):
            _set_class(variable, keras.Variable)
            _convert(variable, "float32")


def _convert(variable: keras.Variable, dtype: str) -> None:
    """Gives it another variable of TensorFlow's in place of its own, even during a trace."""
    old = variable._value  # noqa: SLF001
    if graph := tf_graphs.function_graph():  # the trace may have read it
        graph.add_to_collection("tf_mixed_replaced", old)
    transactions.on_undo(variable.__dict__.update, dict(variable.__dict__))
    strategy = None if tf.distribute.has_strategy() else getattr(old, "distribute_strategy", None)
    scope = strategy.scope() if strategy else contextlib.nullcontext()
    with tf.init_scope(), tf_tapes.not_recorded(), tf_traces.without_retracing(), scope:
        variable._dtype = dtype  # noqa: SLF001
        variable._initialize(tf.cast(getattr(old, "values", [old])[0], dtype))  # noqa: SLF001
    tf_traces.note_replacement(old, variable._value)  # noqa: SLF001


@functools.cache
def _install() -> None:
    for op_type in ("Reshape", "Transpose"):
        patches.install(op_type, _passing_narrow_form)
    patches.install(patches.OPTIMIZER_BUILD, _promoting_first)
    patches.install(patches.SET_WEIGHTS, _keeping_digits)
    for target in patches.LEGACY_LOADS:
        patches.install(target, _as_load)


def _as_load(load: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(load)
    def load_digits(group: Any, model: keras.Model, *args: Any, **kwargs: Any) -> None:
        with loaded(model):
            load(group, model, *args, **kwargs)

    return load_digits


def _keeping_digits(set_weights: Callable[..., None]) -> Callable[..., None]:
    """A single layer is left out, since a large model may be filled one layer at a time."""

    @functools.wraps(set_weights)
    def set_digits(layer: keras.Layer, weights: Any) -> None:
        if isinstance(layer, keras.Model) and is_cheap_to_promote(layer):
            for own, value in zip(layer.weights, weights, strict=False):
                if isinstance(own, StoredVariable) and own.trainable and own.would_round(value):
                    promote([own])
        set_weights(layer, weights)

    return set_digits


def _promoting_first(build: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(build)
    def build_for_float32(optimizer: keras.Optimizer, variables: Any) -> Any:
        promote(variables)
        return build(optimizer, variables)

    return build_for_float32


def _passing_narrow_form(function: Callable[..., tf.Tensor]) -> Callable[..., tf.Tensor]:
    @tf.autograph.experimental.do_not_convert
    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> tf.Tensor:
        if _READS.get() is None or not args:
            return function(*args, **kwargs)
        first = args[0].value if isinstance(args[0], StoredVariable) else args[0]
        result = function(first, *args[1:], **kwargs)
        if dtype := stored_dtype(first):
            unnamed = {key: value for key, value in kwargs.items() if key != "name"}
            # The new form must not hold on to `args`, which has the float32 tensor.
            make, second = getattr(first, _NARROW).make, args[1:2]
            setattr(
                result, _NARROW, _NarrowForm(dtype, lambda: function(make(), *second, **unnamed))
            )
        return result

    return wrapper
