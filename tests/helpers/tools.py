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
from packaging.version import Version
from tensorflow.python.eager import context
from tensorflow.python.framework import config

import tf_mixed
from benchmarks.common.measuring import (  # noqa: F401  (tests take them from here)
    Adaptive,
    Recorder,
    Stock,
    build,
    fitted_gradients,
    flushed_share,
    worst_error,
)

IS_OLDER_KERAS = Version(keras.__version__) < Version("3.16")  # as in `make colab-test`
ROOT = Path(__file__).parents[2]
_PYTHON_PATH = f"{ROOT}{os.pathsep}{ROOT}/tests/helpers/startup"
Dynamic = tf_mixed.DynamicLossScaleOptimizer


def Fixed(inner, initial_scale=2.0**15, dynamic_growth_steps=None):
    return tf_mixed.FixedLossScaleOptimizer(inner, initial_scale)


WRAPPERS = {"adaptive": Adaptive, "dynamic": Dynamic, "fixed": Fixed}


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


def pretend_a_gpu_for_cudnn(monkeypatch):
    module = sys.modules["keras.src.backend.tensorflow.rnn"]
    monkeypatch.setattr(module, "_is_gpu_available", lambda: True)


def user_warnings(caught):
    """Their texts. NumPy may warn of deprecations in an older Keras."""
    return [str(warning.message) for warning in caught if warning.category is UserWarning]


@contextlib.contextmanager
def ignoring(message):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", f".*{message}")
        yield


@contextlib.contextmanager
def deterministic():
    config.enable_op_determinism()
    try:
        yield
    finally:
        config.disable_op_determinism()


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
        with ignoring("the step runs eagerly"):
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
        env={**os.environ, "PYTHONPATH": _PYTHON_PATH, **environment},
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
