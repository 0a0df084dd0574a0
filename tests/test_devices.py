"""The paths that only a machine with a GPU takes, as far as they can be traced without one."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import tf_mixed
from benchmarks.zoo import models
from tests.helpers import tools
from tf_mixed import devices
from tf_mixed.graph import walk
from tf_mixed.optimizers.per_layer.backward import trace


def test_no_name_leaves_the_device_open():
    with tf.device("CPU:1"), devices.on(""):
        assert tf.ones(1).device.endswith("CPU:1")
    with devices.on("CPU:1"):
        assert tf.ones(1).device.endswith("CPU:1")
    # With a GPU, eager ops go there only while no device is named.
    context = tf.__internal__.eager_context
    assert context.get_device_name() == ""
    with devices.on(""):
        assert context.get_device_name() == ""
    with tf.device(tf.DeviceSpec()):
        assert "CPU" in context.get_device_name()


def guarded_ops(model, x, y):
    """All ops of a step under `OverflowGuard`."""
    guard = keras.callbacks.CallbackList([tf_mixed.OverflowGuard()], True, model=model)
    model.make_train_function()
    guard.on_train_begin()
    step = tf.function(lambda: next(model.train_function._attempts())((x, y)), autograph=False)
    return walk.nested_ops(step.get_concrete_function().graph.get_operations())


@pytest.mark.parametrize("is_off", [False, True])
def test_on_a_gpu_a_guarded_step_has_no_branch_and_xla_can_be_turned_off(is_off, monkeypatch):
    monkeypatch.setattr(tf_mixed.finite, "on_cpu", lambda: False)
    monkeypatch.setenv("TF_MIXED_NO_XLA", str(int(is_off)))
    x = models.normal(8, 4)
    model, x, y, settings = tools.build(lambda: models.classifier(x, layers.BatchNormalization()))
    model.compile(tools.Dynamic(keras.optimizers.SGD(), 8.0), **settings, jit_compile=False)
    ops = guarded_ops(model, tf.constant(x), tf.constant(y))
    check = tf.function(tf_mixed.all_finite).get_concrete_function(tf.ones(2))
    for found in (ops, check.graph.get_operations()):
        assert any(map(trace.must_compile, found)) != is_off
    # Without XLA, the update has the one conditional that stock's has.
    assert sum(op.type.endswith(("If", "While")) for op in ops) == is_off


def test_the_guard_stops_at_the_exact_step_wherever_a_run_of_skips_begins():
    model, x = keras.Sequential([layers.Dense(1)]), np.ones((100, 1), "float32")
    model.compile(tools.Dynamic(keras.optimizers.SGD()), "mse")
    for start in (1, 6, 7, 8, 9):
        model.fit(x[:1], x[:1], verbose=0)
        bad, before = (
            np.where(np.arange(100)[:, None] < start, x, np.nan),
            model.optimizer.skipped_steps.numpy(),
        )
        with pytest.warns(UserWarning, match="The last 8 steps"):
            model.fit(bad, x, 1, verbose=0, shuffle=False, callbacks=[tf_mixed.OverflowGuard(8, 8)])
        assert model.optimizer.skipped_steps.numpy() == before + 8


@pytest.mark.parametrize("recurrent", [layers.LSTM, layers.GRU])
def test_cudnn_s_op_runs_once_and_the_warning_says_what_is_true(recurrent, monkeypatch):
    def body(x):
        return recurrent(8, use_cudnn=True)(layers.Dense(8, name="before")(x))

    model, x, y, settings = tools.build(lambda: models.classifier(models.normal(4, 3, 2), body))
    model.compile(tools.Adaptive(keras.optimizers.SGD()), **settings, jit_compile=False)
    tools.pretend_a_gpu_for_cudnn(monkeypatch)
    with pytest.warns(UserWarning, match="cuDNN's recurrent op.*use_cudnn=False"):
        step = tf.function(model.train_step, autograph=False).get_concrete_function((x, y))
    ops = step.graph.get_operations()
    assert [op.type for op in ops].count("CudnnRNNBackpropV3") == 1
    copied = [op.name for op in ops if op.name.endswith("_scaled") and "MatMul" in op.type]
    owners = [name.split("/")[3] for name in copied]
    if tools.IS_OLDER_KERAS:
        owners = [owner.removesuffix("_1") for owner in owners]
    assert owners == ["head", "before"]  # their kernels' gradients
