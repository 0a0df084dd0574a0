"""What keeps `autocast` cheap: clusters without XLA, and float32 where float16 cannot gain."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import tf_mixed
from benchmarks.zoo import models
from tests.helpers import cases, tools
from tf_mixed import devices
from tf_mixed.autocasting.fusion import clusters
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


@pytest.mark.parametrize("products", ["auto", "gpu"])
@pytest.mark.parametrize(("rows", "is_compiled"), [(128, False), (256, True)])
def test_only_a_large_product_is_worth_a_compilation(rows, is_compiled, products):
    model, x = keras.Sequential([layers.Dense(512)]), models.normal(rows, 512)
    tf_mixed.autocast(model, products=products, check=False).compile(
        "sgd", "mse", jit_compile=False
    )
    assert ("_XlaRun" in tools.executed_ops(lambda: model.test_on_batch(x, x))) == is_compiled


def test_deterministic_ops_leave_the_backward_pass_in_its_clusters():
    def ran():
        block = [layers.Conv2D(4, 3, activation="tanh"), layers.MaxPooling2D()]
        model = keras.Sequential([keras.Input((8, 8, 4)), *block, layers.Conv2D(4, 3)])
        tf_mixed.autocast(model)
        return tools.executed_ops(lambda: tf.function(cases.answers)(model, tf.ones([2, 8, 8, 4])))

    with tools.deterministic():
        found = ran()
    assert {"_XlaRun", "MaxPoolGrad"} <= found and "Conv2DBackpropFilter" not in found
    assert "MaxPoolGrad" not in ran()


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
    monkeypatch.setattr(devices, "may_use_xla", lambda: mode != "no XLA")
    layer = tf_mixed.autocast(layers.Dense(2048, kernel_initializer="zeros"), products="gpu")
    layer.build(shape)

    def summary():
        function = tf.function(lambda x: layer(x), jit_compile=mode == "xla", autograph=False)
        function.get_concrete_function(tf.TensorSpec(shape))
        return tf_mixed.autocast_summary(layer)

    assert reason in summary()
    tf_mixed.autocast(layer, products="all")
    assert "1 of 1 products" in summary()


@pytest.mark.parametrize(("width", "count"), [(64, 1), (4100, 0)])
def test_on_a_cpu_only_a_large_model_generates_in_float32(width, count):
    layer = tf_mixed.autocast(layers.Dense(width, kernel_initializer="zeros"))
    layer(np.ones((1, 1, width), "float32"))
    assert f"{count} of 1 products" in tf_mixed.autocast_summary(layer)


def test_the_environment_gives_the_default_choice(monkeypatch):
    def count(**how):
        tf_mixed.autocast(layer := layers.Dense(4), **how)(X)
        return tf_mixed.autocast_summary(layer).splitlines()[-1][:6]

    monkeypatch.setenv("TF_MIXED_PRODUCTS", "gpu")
    assert (count(), count(products="auto")) == ("0 of 1", "1 of 1")
    monkeypatch.setenv("TF_MIXED_PRODUCTS", "T4")
    with pytest.raises(ValueError, match=r"TF_MIXED_PRODUCTS, must be .* Received: 'T4'"):
        count()
