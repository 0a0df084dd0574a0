"""Runs a user's code as a graph that changes nothing, and gives the same results every time.

The code is traced once, and only the ops that the wanted results need ever run. So most writes to
a metric, a table or a file fall away. Among those that are left:

    a write to a variable   goes to a copy, which each run makes anew
    a random op             is seeded, and begins its sequence anew in each run
    a Horovod collective    returns this rank's own share, so no rank waits for another
    any other effect        raises `EffectError` before anything runs
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple, final

import numpy as np
import tensorflow as tf

from tf_mixed import devices
from tf_mixed.compare import modes
from tf_mixed.compat import tf_functions, tf_graphs, tf_tapes, tf_traces
from tf_mixed.graph import effects, op_types, walk

Later = Callable[[], tf.Tensor]
Results = Mapping[str, Sequence[tf.Tensor]]  # in named groups


class EffectError(RuntimeError):
    """The results need an op that takes or changes something for good."""


class _Part(NamedTuple):
    graph: tf_functions.GraphPart
    places: list[int]  # of its inputs among those of the whole graph
    written: set[object]  # the references of those that it may change
    function: Any  # None if it draws random numbers


@final
class Program:
    """One trace of `function(*arguments)`. With an `earlier` one, lengths that differ may vary."""

    def __init__(
        self, function: Callable[..., Results], *arguments: Any, earlier: Program | None = None
    ) -> None:
        self._parts: dict[frozenset[str], _Part] = {}
        self._signature: list[Any] = _signature(arguments)
        if earlier and len(earlier._signature) == len(self._signature):  # noqa: SLF001
            self._signature = list(map(_relaxed, self._signature, earlier._signature))  # noqa: SLF001

        def traced(*tensors: tf.Tensor) -> None:
            tf_graphs.current_graph().seed = 1
            with tf_functions.outside_strategy(), modes.isolated():
                # Returned tensors would be made to wait for every effect.
                found = function(*_with_tensors(arguments, tensors))
                self._results = {name: list(map(tf.identity, x)) for name, x in found.items()}

        specs = [x for x in self._signature if isinstance(x, tf.TensorSpec)]
        self._trace = tf.function(traced, autograph=False).get_concrete_function(*specs)
        for op in self._trace.graph.get_operations():
            if op.type in op_types.LOOPS:  # its trips would race for the draws
                tf_functions.make_sequential(op)
            elif effects.is_collective(op):
                for given, result in zip(op.inputs, op.outputs, strict=False):
                    tf_functions.reroute(result, given)

    @property
    def is_random(self) -> bool:
        return any(part.function is None for part in self._parts.values())

    def lasting_effect(self) -> str:
        """The type of any op of the trace, needed or not, that changes more than variables."""
        return _lasting(effects.with_effects(self._trace.graph.get_operations()), with_python=True)

    def serves(self, *arguments: Any) -> bool:
        """False for other shapes, and once a layer or a weight has changed its type."""
        given = _signature(arguments)
        fits = len(given) == len(self._signature) and all(
            _relaxed(*pair) == pair[1] for pair in zip(given, self._signature, strict=True)
        )
        return fits and not tf_traces.is_stale(self._trace)

    def run(
        self, names: Collection[str] | None, *arguments: Any, with_python: bool = False
    ) -> dict[str, list[np.ndarray]]:
        """Computes these groups of results, or all. `with_python` lets a `py_function` run."""
        groups = {name: self._results[name] for name in names or self._results}
        if not (outputs := [tensor for group in groups.values() for tensor in group]):
            return {name: [] for name in groups}
        if (key := frozenset(groups)) not in self._parts:
            self._parts[key] = self._part_for(outputs, with_python)
        part = self._parts[key]
        given = [*filter(_is_tensor, _flat(arguments)), *self._trace.captured_inputs]
        with tf_tapes.not_recorded():
            inputs = [
                _copy_of(given[place], inner) if inner.ref() in part.written else given[place]
                for place, inner in zip(part.places, part.graph.inputs, strict=True)
            ]
            function = part.function or part.graph.new_function()
            values = iter(tf_functions.call_unoptimized(function, inputs))
        return {name: [next(values).numpy() for _ in group] for name, group in groups.items()}

    def _part_for(self, outputs: list[tf.Tensor], with_python: bool) -> _Part:
        graph = self._trace.graph
        everything = graph.get_operations()
        needed = walk.ancestors((tensor.op for tensor in outputs), set(everything))
        ops = [op for op in everything if op in needed]
        effectful = effects.with_effects(ops)
        if lasting := _lasting(effectful, with_python):
            raise EffectError(f"its results need the op {lasting}, which may not run twice")
        places = [place for place, tensor in enumerate(graph.inputs) if tensor.op in needed]
        part = tf_functions.GraphPart(ops, [graph.inputs[place] for place in places], outputs)
        function = None if any(map(effects.is_random, effectful)) else part.new_function()
        return _Part(part, places, effects.written_inputs(ops), function)


def _lasting(ops: Sequence[tf.Operation], with_python: bool) -> str:
    types = (str(op.type) for op in ops if effects.is_lasting(op))
    return next((name for name in types if not (with_python and "PyFunc" in name)), "")


def _relaxed(item: Any, other: Any) -> Any:
    are_specs = isinstance(item, tf.TensorSpec) and isinstance(other, tf.TensorSpec)
    return (are_specs and item.most_specific_common_supertype([other])) or item


def _signature(arguments: Any) -> list[Any]:
    """A trace holds all that is no tensor as a constant."""
    return [
        tf.TensorSpec(item.shape, item.dtype) if _is_tensor(item) else repr(item)
        for item in _flat(arguments)
    ]


def kept_for_later(tensor: tf.Tensor, graph: tf.Graph) -> Later:
    """Gives a tensor of a known shape to `graph`, from a loop, conditional or function within it.

    Of a loop it is the last value, and in a branch that is not taken it is zero.
    """
    if tf_graphs.current_graph() is graph:
        return lambda: tensor
    with tf.init_scope():
        handle = tf_graphs.new_variable(tf.zeros(tensor.shape, tensor.dtype))
    tf.raw_ops.AssignVariableOp(resource=handle, value=tensor)
    return lambda: tf.raw_ops.ReadVariableOp(resource=handle, dtype=tensor.dtype)


def _flat(arguments: Any) -> list[Any]:
    return list(tf.nest.flatten(arguments, expand_composites=True))


def _is_tensor(item: Any) -> bool:
    return isinstance(item, tf.Tensor)


def _with_tensors(arguments: Any, tensors: Sequence[tf.Tensor]) -> Any:
    remaining = iter(tensors)
    items = [next(remaining) if _is_tensor(item) else item for item in _flat(arguments)]
    return tf.nest.pack_sequence_as(arguments, items, expand_composites=True)


def _copy_of(handle: tf.Tensor, inner: tf.Tensor) -> tf.Tensor:
    """A variable that shares the other's memory until it is written. A table is only read."""
    if (dtype := tf_graphs.held_dtype(inner)) is None:
        return handle
    with devices.on(handle.device):
        value = tf.raw_ops.ReadVariableOp(resource=handle, dtype=dtype)
        return tf_graphs.new_variable(value)
