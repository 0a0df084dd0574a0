"""Marks each layer with the type of its products, and applies that while the layer is called."""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from typing import Any

import keras

from tf_mixed import floats
from tf_mixed.autocasting import payoff
from tf_mixed.autocasting.handling import AutocastCall, Product
from tf_mixed.autocasting.summary import ProductRow
from tf_mixed.autocasting.weights import adapters
from tf_mixed.compat import keras_layers, tf_traces

_MODELS: weakref.WeakSet[keras.Layer] = weakref.WeakSet()  # all that `set_dtype` was given
_ATTRIBUTE = "_tf_mixed_autocast"  # the attribute of a layer
_METHODS = ("call", "quantized_call")  # Keras runs one or the other
_FUNCTIONS = ("train_function", "test_function", "predict_function")


class _WrappedMethod:
    """Stands in for a method of one layer, and runs it under the layer's current setting."""

    def __init__(self, layer: keras.Layer, method: Callable[..., Any]) -> None:
        functools.update_wrapper(self, method, updated=())
        self.layer, self.method = layer, method

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("method"), name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # Do not add `do_not_convert`: AutoGraph reaches the method through this function.
        with vars(self.layer)[_ATTRIBUTE].applied(args, kwargs):
            if equation := adapters.equation_of(self.layer):
                return adapters.call(self.layer, equation, *args, **kwargs)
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
    return list(filter(None, map(_of, keras_layers.all_layers(model))))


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
        tf_traces.retrace_all_functions()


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
    reasons = {part: why for layer, why in kept.items() for part in keras_layers.all_layers(layer)}
    for layer in keras_layers.all_layers(model):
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
    layers = set(keras_layers.all_layers(model))
    holders = (other for other in _MODELS if not layers.isdisjoint(keras_layers.all_layers(other)))
    return [holder for holder in (*layers, *holders) if isinstance(holder, keras.Model)]


@contextlib.contextmanager
def undone(model: keras.Layer, only_on_error: bool = False) -> Iterator[None]:
    """Takes back each `set_dtype` and `keep_in_float32` of `model` in a block."""
    names, was_known = (_ATTRIBUTE, *_METHODS, *_FUNCTIONS), model in _MODELS
    layers = {*keras_layers.all_layers(model), *_models_that_run(model)}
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
        stack.enter_context(contextlib.nullcontext() if only_on_error else tf_traces.traces_kept())
        yield
        if only_on_error:
            stack.pop_all()
