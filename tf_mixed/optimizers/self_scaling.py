"""The models whose products scale their own gradients, and so need no loss scale."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable
from typing import Any

import keras

from tf_mixed import floats

# `autocast` enters each model here, with a function that says whether it is still on.
MODELS = weakref.WeakKeyDictionary[keras.Layer, Callable[[keras.Layer], bool]]()


def owns_any(variables: Iterable[Any]) -> bool:
    """Whether any of `variables` is a weight of such a model."""
    models = [model for model, is_on in list(MODELS.items()) if is_on(model)]
    known = {id(weight.value) for model in models for weight in model.weights}
    return any(id(floats.backend_value(variable)) in known for variable in variables)
