"""Tells cheaply whether a model's weights were replaced, by whatever means."""

from __future__ import annotations

import math
from typing import final

import keras
import numpy as np
import tensorflow as tf

from tf_mixed.compare import isolated
from tf_mixed.compat import keras_layers

_ENTRIES = 64  # of each weight
_LEAST_SIZE = 0.02  # so that a layer which starts at zero does not change with each step
_LARGEST_TABLE = 2**20


@final
class Fingerprint:
    """Some entries of each layer's weights, as they were at the latest `take`."""

    def __init__(self, model: keras.Layer) -> None:
        self._model = model
        self._layers: list[list[keras.Variable]] = []
        self._program: isolated.Program | None = None
        self._values = np.zeros(0)

    def take(self) -> None:
        layers = [own for x in keras_layers.all_layers(self._model) if (own := _weights_of(x))]
        is_alike = list(map(len, layers)) == list(map(len, self._layers))
        if not (self._program and is_alike and self._program.serves()):
            self._layers = layers
            counts = [sum(min(math.prod(w.shape), _ENTRIES) for w in own) for own in layers]
            self._counts, self._program = np.array(counts, int), isolated.Program(self._entries)
        self._values = _read(self._program)

    def change(self) -> float:
        """The largest in any layer since then, as a share of that layer's root mean square."""
        if not (self._program and self._program.serves()):
            return math.inf
        change, size = map(self._norms, (_read(self._program) - self._values, self._values))
        least = _LEAST_SIZE * np.sqrt(np.maximum(self._counts, 1))
        return float(np.max(change / np.maximum(size, least), initial=0))

    def _entries(self) -> isolated.Results:
        flat = [tf.reshape(weight.value, [-1]) for own in self._layers for weight in own]
        parts = [tf.cast(values[:_ENTRIES], tf.float32) for values in flat]
        return {"entries": [tf.concat([tf.zeros(0), *parts], 0)]}

    def _norms(self, values: np.ndarray) -> np.ndarray:
        owners = np.repeat(np.arange(len(self._counts)), self._counts)
        norms: np.ndarray = np.sqrt(np.bincount(owners, np.square(values), len(self._counts)))
        return norms


def _read(program: isolated.Program) -> np.ndarray:
    values: np.ndarray = np.nan_to_num(program.run(None)["entries"][0])
    return values.astype("float64")


def _weights_of(layer: keras.Layer) -> list[keras.Variable]:
    """Once rows of a table have been looked up, TensorFlow copies all of it for any other read."""
    is_table = isinstance(layer, keras.layers.Embedding)
    own = [w for w in keras_layers.own_weights(layer) if tf.as_dtype(w.dtype).is_numeric]
    return [w for w in own if not (is_table and math.prod(w.shape) > _LARGEST_TABLE)]
