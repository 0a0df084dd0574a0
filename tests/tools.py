"""Helpers that many tests share."""

import contextlib
import functools
import os
import shutil
import signal
import subprocess
import sys
import warnings
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
from tensorflow.python.eager import context

import tf_mixed

ROOT = Path(__file__).parent.parent
Adaptive, Dynamic = tf_mixed.AdaptiveLossScaleOptimizer, tf_mixed.DynamicLossScaleOptimizer
Stock = keras.optimizers.LossScaleOptimizer


def Fixed(inner, initial_scale=2.0**15, dynamic_growth_steps=None):
    return tf_mixed.FixedLossScaleOptimizer(inner, initial_scale)


WRAPPERS = {"adaptive": Adaptive, "dynamic": Dynamic, "fixed": Fixed}


class Recorder(keras.Optimizer):
    """Keeps the gradients that it is given, and leaves the weights alone."""

    def __init__(self, **kwargs):
        super().__init__(learning_rate=1.0)

    def build(self, variables):
        super().build(variables)
        self.seen = [self.add_variable_from_reference(v) for v in variables]

    def update_step(self, gradient, variable, learning_rate):
        self.assign(self.seen[self._get_variable_index(variable)], tf.convert_to_tensor(gradient))

    def gradients(self):
        return [v.numpy().astype("float64") for v in self.seen]


def build(builder, policy="mixed_float16"):
    keras.utils.set_random_seed(0)
    keras.mixed_precision.set_global_policy(policy)
    return builder()


def fitted_gradients(builder, wrap=None, steps=3, policy="mixed_float16", **compile_arguments):
    """The gradients of the last of some `fit` steps. Without `wrap`, those of float32."""
    model, x, y, settings = build(builder, policy if wrap else "float32")
    recorder = Recorder()
    model.compile(wrap(recorder) if wrap else recorder, **settings, **compile_arguments)
    model.fit(x, y, batch_size=len(x), epochs=steps, shuffle=False, verbose=0)
    assert int(recorder.iterations.numpy()) > 0
    return recorder.gradients()


def worst_error(gradients, reference):
    """The largest relative error. It is inf for a NaN, and for all but zero in place of zero."""

    def error(gradient, exact):
        if not np.isfinite(gradient).all():
            return np.inf
        if not exact.any():
            return np.inf if gradient.any() else 0.0
        return np.linalg.norm(gradient - exact) / np.linalg.norm(exact)

    return max(error(*pair) for pair in _with_reference(gradients, reference))


def flushed_share(gradients, reference):
    """The share of entries that are zero, but not in `reference`. NaN if one is not finite."""
    pairs = _with_reference(gradients, reference)
    if not all(np.isfinite(g).all() for g, _ in pairs):
        return np.nan  # which is neither below a bound nor above it
    return sum(np.sum((g == 0) & (r != 0)) for g, r in pairs) / sum(r.size for _, r in pairs)


def _with_reference(gradients, reference):
    """Pairs in float64, since the squares in a norm leave the range of narrower formats."""
    pairs = [
        (np.asarray(g).astype("float64"), np.asarray(r).astype("float64"))
        for g, r in zip(gradients, reference, strict=True)
    ]
    assert pairs, "There is nothing to compare."
    for g, r in pairs:
        assert g.shape == r.shape, f"The shape is {g.shape}, and the reference's is {r.shape}."
        assert np.isfinite(r).all(), "The reference is not finite."
    return pairs


def in_mode(mode, function):
    return function if mode == "eager" else tf.function(function, jit_compile=mode == "xla")


def executed_ops(function):
    """The types of the ops in the graphs that TensorFlow makes ready for it, after its passes."""
    context.enable_run_metadata()
    try:
        context.export_run_metadata()  # drops what an earlier use has left
        function()
        graphs = context.export_run_metadata().function_graphs
    finally:
        context.disable_run_metadata()
    return {node.op for found in graphs for graph in found.partition_graphs for node in graph.node}


def values(variables):
    return [variable.numpy().copy() for variable in variables]


def assert_same(first, second):
    """Two lists of arrays are equal, and finite: any two runs that diverge end in equal NaNs."""
    assert len(first) == len(second) > 0
    for a, b in zip(map(np.asarray, first), map(np.asarray, second), strict=True):
        assert a.shape == b.shape, f"The shapes are {a.shape} and {b.shape}."
        np.testing.assert_array_equal(a, b)
        assert a.dtype.kind in "OSU" or np.isfinite(a).all(), f"Both are not finite: {a}"


def assert_close(actual, expected, **tolerances):
    """NumPy's `assert_allclose`, which on its own takes NaN for close to NaN."""
    assert np.size(actual) > 0 and np.isfinite(expected).all(), f"Expected: {expected}"
    np.testing.assert_allclose(actual, expected, **tolerances)


@contextlib.contextmanager
def ignoring(message):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", f".*{message}")
        yield


class Toy:
    """One weight, w = 1, whose true gradient is the argument of `step`."""

    def __init__(self, optimizer, mode="graph", dtype="float32", **variable_arguments):
        self.optimizer = optimizer
        self.variable = keras.Variable([1.0], dtype=dtype, **variable_arguments)
        self._step = in_mode(mode, self._train)

    def _train(self, gradient):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(tf.cast(self.variable, tf.float32) * gradient)
            loss = self.optimizer.scale_loss(loss)
        self.optimizer.apply(tape.gradient(loss, [self.variable]), [self.variable])

    def step(self, *gradients):
        with ignoring("eager execution has no graph"):
            for gradient in gradients:
                self._step(tf.constant(gradient, tf.float32))
        return float(self.variable.numpy()[0])


@functools.cache
def on_loopback():
    """A command prefix that leaves only the loopback interface, where the system allows that.

    TensorFlow's workers and Open MPI listen on every interface, whatever address they are given.
    """
    prefix = ["unshare", "-rn", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    works = shutil.which("unshare") and subprocess.run([*prefix, "true"]).returncode == 0
    return prefix if works else []


def run(command, timeout=240, **environment):
    """Runs a command, and ends all that it started if it outlasts `timeout`."""
    with subprocess.Popen(
        list(map(str, command)),
        env={**os.environ, "PYTHONPATH": f"{ROOT}{os.pathsep}{ROOT}/tests/startup", **environment},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as process:
        try:
            output = process.communicate(timeout=timeout)
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGTERM)
            raise AssertionError(f"Timed out:\n{''.join(process.communicate())}") from None
    return subprocess.CompletedProcess(command, process.returncode, *output)


def run_python(*arguments, **keywords):
    return run([sys.executable, *arguments], **keywords)
