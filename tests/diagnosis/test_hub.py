"""Models that are made as KerasHub's are."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import tf_mixed
from benchmarks.zoo import models
from tests.helpers import hub, tools

X, Y = hub.data()


def test_to_mixed_keeps_a_task_with_its_methods_and_adapters():
    model = hub.Task(hub.Backbone(1, is_tied=False), hub.Preprocessor())
    model.backbone.enable_lora(4)
    copy = tf_mixed.to_mixed(model, hub.TEXTS)
    assert type(copy) is hub.Task and copy.preprocessor is model.preprocessor
    assert copy.backbone.blocks[0].out.compute_dtype == "float16"
    assert copy.preprocessor.compute_dtype == "float32"
    assert 1e-6 < tools.worst_error([copy.generate(X["ids"])], [model(X)]) < 0.005
    tools.assert_same(copy.trainable_weights, model.trainable_weights)
    assert isinstance(copy.optimizer, tools.Stock)


def test_a_model_whose_config_does_not_rebuild_it_is_cloned():
    class Own(keras.Model):
        def __init__(self, activation="relu"):
            self.last, self.first = layers.Dense(2), layers.Dense(8, activation)
            super().__init__(x := keras.Input((16,)), self.last(self.first(x)))

        def get_config(self):
            return {}

    model, x = Own("tanh"), models.normal(4, 16)
    assert 1e-6 < tools.worst_error([tf_mixed.to_mixed(model)(x)], [model(x)]) < 0.005


def test_a_function_that_has_run_follows_each_setting():
    model = hub.task()
    exact = model.generate(X["ids"])
    assert 1e-6 < tools.worst_error([tf_mixed.autocast(model).generate(X["ids"])], [exact]) < 0.005
    tools.assert_same([tf_mixed.autocast(model, dtype="float32").generate(X["ids"])], [exact])


@pytest.mark.parametrize(
    "sample",
    [hub.TEXTS, np.array(hub.TEXTS * 3), tf.data.Dataset.from_tensor_slices(hub.TEXTS).batch(2), X],
)
def test_texts_as_a_sample(sample):
    model = tf_mixed.autocast(hub.Task(hub.Backbone(1), hub.Preprocessor()), sample)
    assert "6 of 6 products run in float16" in tf_mixed.autocast_summary(model)


@pytest.mark.slow
@pytest.mark.parametrize("weights", ["int8", "float16"])
def test_diagnose_judges_small_weights_under_autocast(weights):
    model = hub.Task(
        hub.Backbone(1, "float16" if weights == "float16" else None), hub.Preprocessor()
    )
    if weights == "int8":
        model.backbone.blocks[0].out.quantize("int8")
    before = [model(X), *model.get_weights()]
    report = tf_mixed.diagnose(model, hub.TEXTS)
    assert "Use `tf_mixed.autocast(model)`" in report.verdict and "to_mixed" not in report.verdict
    errors = [layer.error["no_scaling"] for layer in report.layers if layer.error]
    assert len(errors) > 3 and 0 < max(errors) < 0.02
    assert any(layer.name == "out" and layer.activations for layer in report.layers)
    after = [model(X), *model.get_weights()]
    tools.assert_same(after, before)
    assert [x.dtype for x in after] == [x.dtype for x in before]
