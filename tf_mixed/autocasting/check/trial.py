"""One graph of a model under `autocast`, in which each run chooses the products in float16."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Collection
from typing import Any, NamedTuple, final

import keras
import numpy as np
import tensorflow as tf

from tf_mixed import floats
from tf_mixed.autocasting import handling
from tf_mixed.autocasting.check.subjects import Subject
from tf_mixed.autocasting.decisions import ProductId
from tf_mixed.autocasting.products import switches
from tf_mixed.compare import isolated, leaks, sampling
from tf_mixed.compare.batches import Batch
from tf_mixed.compat import keras_layers, tf_graphs, tf_tapes, tf_xla
from tf_mixed.graph import axes as labelling
from tf_mixed.graph import walk
from tf_mixed.graph.call import Call
from tf_mixed.optimizers.gradients import values_of

_OF_PRODUCT, _OF_GRADIENT, _OF_OUTPUT = 2**10, 2**12, 2**16  # the entries that are compared
_MOST_PRODUCTS = 2**14
_FORWARD = ("path", "outputs", "losses")


class Shares(NamedTuple):
    """How much of a product's rounding error a run leaves in, in each of the two passes."""

    forward: float
    backward: float | None  # None leaves that pass out


class Run(NamedTuple):
    """Samples of what one run has computed."""

    path: list[np.ndarray]  # the first operand and the result of each forward product, in order
    outputs: list[np.ndarray]
    losses: dict[str, np.ndarray]
    gradients: dict[keras.Layer, np.ndarray]


@final
class SubjectTrace:
    """What a subject does while it is traced. It serves as `Notes` and as `TrialNotes`.

    Attributes:
        products: Those that may run in float16, with their ops, in the order of their switches.
        gaining: Those of them that do so at these shapes. The others are too small.
        layers_on_path: The layer of each sample in a run's `path`.
        result_bytes: Of all products.
        terms: That they sum.
    """

    def __init__(self, model: keras.Layer) -> None:
        self.products: dict[ProductId, str] = {}
        self.gaining: set[ProductId] = set()
        self.layers_on_path: list[keras.Layer] = []
        self.loss_names: list[str] = []
        self.gradient_sources: list[tuple[Any, int]] = []  # each weight, and its number of entries
        self.result_bytes = self.terms = 0
        self._model, self._graph = model, tf_graphs.current_graph()
        self._numbers: dict[ProductId, int] = {}
        self._outputs: list[tf.Tensor] = []
        self._groups: dict[str, list[isolated.Later]] = {x: [] for x in (*_FORWARD, "gradients")}

    def switch_for(self, product: ProductId, call: Call, gains: bool) -> switches.Switch:
        self.products[product] = call.op_type
        if gains:
            self.gaining.add(product)
        return switches.Switch(2 * self._numbers.setdefault(product, len(self._numbers)))

    def product(self, layer: keras.Layer, call: Call, result: tf.Tensor) -> None:
        for tensor in (call.operands[0], result):
            self._keep("path", tensor, _OF_PRODUCT)
            self.layers_on_path.append(layer)
        entries, axes = walk.estimated_size(result), labelling.of(call)
        self.result_bytes += entries * result.dtype.size
        self.terms += entries * ((axes and labelling.terms(call, axes)) or 1)

    def output(self, structure: Any) -> None:
        for item in tf.nest.flatten(structure, expand_composites=True):
            is_numbers = isinstance(item, tf.Tensor) and (
                item.dtype.is_numeric or item.dtype.is_bool
            )
            if is_numbers and not any(item is other for other in self._outputs):
                self._outputs.append(item)
                self._keep("outputs", item, _OF_OUTPUT)

    def loss(self, name: str, value: Any) -> None:
        if isinstance(value, tf.Tensor) and value.dtype.is_floating:
            self.loss_names.append(name)
            self._keep("losses", value, _OF_OUTPUT)

    def gradient(self, weight: Any, value: Any) -> None:
        if value is not None:
            values = tf.convert_to_tensor(values_of(value))
            self.gradient_sources.append((weight, walk.estimated_size(values)))
            self._keep("gradients", values, _OF_GRADIENT)

    def _keep(self, group: str, tensor: tf.Tensor, most: int) -> None:
        with tf_tapes.not_recorded():
            sample = floats.widened(sampling.sample(tensor, most))
            self._groups[group].append(isolated.kept_for_later(sample, self._graph))

    def finish(self) -> isolated.Results:
        return {name: [later() for later in group] for name, group in self._groups.items()}

    def by_layer(self, samples: list[np.ndarray]) -> dict[keras.Layer, np.ndarray]:
        """A layer's weights go together: a bias alone may rightly have next to no gradient."""
        layers = keras_layers.all_layers(self._model)
        owners = {id(w.value): x for x in layers for w in keras_layers.own_weights(x)}
        parts: dict[keras.Layer, list[tuple[np.ndarray, int]]] = {}
        for (weight, size), sample in zip(self.gradient_sources, samples, strict=False):
            owner = owners.get(id(floats.backend_value(weight)), self._model)
            parts.setdefault(owner, []).append((sample, max(size, 1)))
        return {layer: _joined(pairs) for layer, pairs in parts.items()}


def _joined(parts: list[tuple[np.ndarray, int]]) -> np.ndarray:
    """The samples of tensors of these sizes, with the root mean square of all their entries."""
    density = sum(len(sample) for sample, _ in parts) / sum(size for _, size in parts)
    return np.concatenate([x * math.sqrt(density * size / max(len(x), 1)) for x, size in parts])


@final
class Trial:
    """`is_compiled` says that XLA gets the real step, whose types and scales depend on that."""

    def __init__(
        self, model: keras.Layer, subject: Subject, batch: Batch, is_compiled: bool
    ) -> None:
        def traced(batch: Batch, shares: tf.Tensor) -> isolated.Results:
            self.trace = SubjectTrace(model)
            with (
                handling.on_trial(self.trace),
                switches.set_by(shares),
                tf_xla.compiled_later() if is_compiled else contextlib.nullcontext(),
            ):
                subject.run(batch, self.trace)
            return self.trace.finish()

        self.model = model
        with leaks.taken_back(model):
            self._program = isolated.Program(traced, batch, tf.zeros(2 * _MOST_PRODUCTS))

    def serves(self, batch: Batch) -> bool:
        return self._program.serves(batch, tf.zeros(2 * _MOST_PRODUCTS))

    def run(self, batch: Batch, narrow: Collection[ProductId], shares: Shares) -> Run:
        """With the rounding of the products in `narrow`."""
        trace, vector = self.trace, np.zeros((_MOST_PRODUCTS, 2), "float32")
        chosen = [number for number, product in enumerate(trace.products) if product in narrow]
        vector[chosen] = shares.forward, shares.backward or 0.0
        names = _FORWARD if shares.backward is None else [*_FORWARD, "gradients"]
        found = self._program.run(names, batch, tf.constant(vector.ravel()))
        path, outputs, losses, gradients = (
            list(map(sampling.as_compared, found.get(name, ())))
            for name in (*_FORWARD, "gradients")
        )
        named = dict(zip(trace.loss_names, losses, strict=True))
        return Run(path, outputs, named, trace.by_layer(gradients))
