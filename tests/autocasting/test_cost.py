"""What keeps `autocast` cheap: clusters without XLA, and float32 where float16 cannot gain."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import tf_mixed
from benchmarks.zoo import models
from tests.helpers import cases, tools
from tf_mixed import devices, finite
from tf_mixed.autocasting.fusion import clusters
from tf_mixed.compare import modes
from tf_mixed.graph import walk

X = models.normal(8, 6, 16)


def small():
    return tf_mixed.autocast(keras.Sequential([layers.Dense(16, "tanh"), layers.Dense(4)]))


def is_marked(model, shape):
    function = tf.function(lambda x: model(x), autograph=False)
    return clusters.marks_for_xla(function.get_concrete_function(tf.TensorSpec(shape)).graph)


def test_a_plain_graph_runs_its_products_in_clusters_unless_xla_is_off(monkeypatch):
    model = small()
    model.build(X.shape)

    def ran():
        return tools.executed_ops(lambda: tf.function(cases.answers)(model, tf.constant(X)))

    assert "_XlaRun" in ran()
    monkeypatch.setenv(devices.NO_XLA, "1")
    assert not any("Xla" in op for op in ran())


def test_lengths_that_keep_changing_are_not_compiled_without_end():
    model = small()
    model.build(X.shape)
    assert not is_marked(model, [None, None, 16])
    marked = [is_marked(model, [rows, 3, 16]) for rows in range(1, 11)]
    assert marked == [True] * 8 + [False] * 2


def test_a_plain_graph_still_refuses_a_label_that_is_out_of_range():
    model = small()
    model.compile("sgd", **models.CLASSIFY, jit_compile=False)
    with pytest.raises(tf.errors.InvalidArgumentError, match="label value of 7"):
        model.train_on_batch(X, np.full((8, 6), 7))


@pytest.mark.parametrize("xla", [False, True])
def test_nothing_is_measured_in_float64(xla):
    model = small()
    model.build(X.shape)
    traced = tf.function(cases.answers, jit_compile=xla).get_concrete_function(model, X)
    types = {t.dtype for op in walk.nested_ops(traced.graph.get_operations()) for t in op.outputs}
    assert tf.float16 in types and tf.float64 not in types


@pytest.mark.parametrize(
    ("shape", "mode", "reason"),
    [
        ((1, 1, 2048), "xla", "too small to gain"),
        ((None, 1, 2048), "xla", "too small to gain"),
        ((1, 256, 2048), "xla", "1 of 1 products"),
        ((1, 256, 2048), "graph", "1 of 1 products"),
        ((1, 256, 2048), "no XLA", "too small to gain without XLA"),
        ((64, 256, 2048), "no XLA", "1 of 1 products"),
    ],
)
def test_on_a_card_a_product_that_cannot_gain_stays_in_float32(shape, mode, reason, monkeypatch):
    monkeypatch.setattr(finite, "on_cpu", lambda: False)
    monkeypatch.setattr(devices, "may_use_xla", lambda: mode != "no XLA")
    layer = tf_mixed.autocast(layers.Dense(2048, kernel_initializer="zeros"))
    layer.build(shape)

    def summary():
        function = tf.function(lambda x: layer(x), jit_compile=mode == "xla", autograph=False)
        function.get_concrete_function(tf.TensorSpec(shape))
        return tf_mixed.autocast_summary(layer)

    assert reason in summary()
    with modes.cost_ignored():
        assert "1 of 1 products" in summary()


@pytest.mark.parametrize(("width", "count"), [(64, 1), (4100, 0)])
def test_on_a_cpu_only_a_large_model_generates_in_float32(width, count):
    layer = tf_mixed.autocast(layers.Dense(width, kernel_initializer="zeros"))
    layer(np.ones((1, 1, width), "float32"))
    assert f"{count} of 1 products" in tf_mixed.autocast_summary(layer)
