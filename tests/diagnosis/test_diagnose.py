import dataclasses
import json

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import tf_mixed
from benchmarks.zoo import models, tasks
from tests.helpers import tools
from tf_mixed.cli.demo import images

X, Y = models.normal(32, 8), models.labels(32)


def diagnosed(builder, policy="mixed_float16"):
    model, x, y, settings = tools.build(builder, policy)
    model.compile("adam", **settings)
    return tf_mixed.diagnose(model, x, y)


def test_a_deep_sigmoid_net_needs_per_layer_scales(tmp_path):
    report = diagnosed(lambda: models.deep_sigmoid(18), "float32")
    first = report.layers[0]
    assert (report.optimizer, report.first_overflow) == ("AdaptiveLossScaleOptimizer", None)
    assert first.underflow["no_scaling"] == first.underflow["one_scale"] == 1
    assert first.underflow["per_layer"] == 0 and first.error["per_layer"] < 0.01
    (warning,) = report.warnings
    assert "epsilon" in warning and "'dense_0'" in warning
    figure = report.plot(tmp_path / "plot.png")
    assert len(figure.axes[0].get_yticklabels()) == 19 and (tmp_path / "plot.png").exists()

    # The picture agrees with the table: what is flushed lies in the zone that says so.
    zero, _, fits, _, *rows = figure.axes[0].patches
    assert (zero.get_label(), fits.get_label()) == ("becomes zero", "fits")
    assert rows[0].get_data().edges[0] < zero.get_bbox().x1 < rows[-1].get_data().edges[0]
    assert fits.get_bbox().x1 == np.log2(2**16 / report.one_scale) >= rows[-1].get_data().edges[-1]
    groups, header = str(report).splitlines()[:2]
    assert groups.index("-") == header.index("no scale") and len(groups) == len(header)


class Nested(keras.Model):
    def __init__(self):
        super().__init__()
        parts = [layers.Dense(8, name="a>b"), layers.BatchNormalization(), layers.Dropout(0.5)]
        self.block, self.head = keras.Sequential(parts, name="block"), layers.Dense(4, name="head")
        self.recurrent = layers.SimpleRNN(4, dropout=0.5, name="rnn")

    def call(self, x):
        return self.head(self.recurrent(keras.ops.reshape(self.block(x), (-1, 2, 4))))


def test_a_nested_model_on_a_dataset_is_measured_and_left_as_it_was(tmp_path):
    keras.mixed_precision.set_global_policy("mixed_float16")
    model = Nested()
    model.compile("adam", **models.CLASSIFY)
    model.evaluate(X, Y, verbose=0)
    predictions = model(X)
    before = tools.values(model.variables + model.metrics_variables), predictions
    report = tf_mixed.diagnose(model, tf.data.Dataset.from_tensor_slices((X, Y)).batch(16))
    tools.assert_same(tools.values(model.variables + model.metrics_variables), before[0])
    assert model(X).dtype == tf.float16 and np.array_equal(model(X), before[1])

    assert "One scale is enough" in report.verdict and not report.warnings
    errors = [x.error["one_scale"] for x in report.layers if x.error]
    assert report.examples == 32 and len(errors) == 4 and all(error < 0.02 for error in errors)
    first = report.layers[0]
    outputs = np.abs(X @ model.block.layers[0].get_weights()[0])
    assert first.activations == pytest.approx((outputs.min(), outputs.max()), rel=1e-3)
    assert first.headroom == pytest.approx(np.log2(65504 / outputs.max()), rel=1e-3)
    assert sum(first.exponents.values()) == 32 * 8
    assert max(first.exponents) == np.floor(np.log2(first.gradients[1]))

    assert json.loads(report.to_json())["layers"][0]["path"] == "nested/block/a>b"
    report.layers[0] = dataclasses.replace(first, path="<b>$x^$")
    assert "<b>$x^$" in str(report) and "<b>" not in report._repr_html_()
    report.plot(tmp_path / "plot.png")


def test_the_first_overflow_is_named_with_the_layers_to_keep():
    def body(x):
        x = layers.Dense(8, name="loud", kernel_initializer=keras.initializers.Constant(2e4))(x)
        return layers.Dense(8, name="calm")(layers.LayerNormalization(name="norm")(x))

    report = diagnosed(lambda: models.classifier(X, body), "float32")
    assert (report.first_overflow, report.float32_layers) == ("loud", ["loud", "norm"])
    assert report.layers[0].headroom < 0 and "to_mixed" in report.verdict
    assert json.loads(report.to_json())["layers"][0]["error"]["one_scale"] == "inf"


def test_a_gradient_that_is_not_linear_and_ops_that_fall_back_are_named():
    clip = tf.custom_gradient(lambda x: (x + 0, lambda g: tf.clip_by_value(g, -1, 1)))

    def body(x):
        return layers.Lambda(clip, (16,), name="clip")(models.stack(x, 1, "tanh"))

    not_linear, fall_back = diagnosed(lambda: models.classifier(X, body)).warnings
    assert "between layer 'dense_0' and the output of 'clip' is not linear" in not_linear
    assert "get no per-layer scale" in fall_back and "Minimum" in fall_back


def test_a_side_effect_that_ends_per_layer_scaling_is_named():
    checked = tf.custom_gradient(lambda x: (x + 0, lambda g: tf.debugging.check_numerics(g, "g")))

    def body(x):
        return layers.Lambda(checked, (16,))(models.stack(x, 1, "tanh"))

    said = str(diagnosed(lambda: models.classifier(X, body)).warnings)
    assert "no per-layer scales" in said and "CheckNumerics" in said


def test_bad_data_is_not_blamed_on_float16_and_a_guessed_loss_is_said():
    model = tools.build(lambda: models.deep_sigmoid(1))[0]
    report = tf_mixed.diagnose(model, X * np.nan, Y)
    assert "in float32 too" in report.verdict
    assert "sparse categorical cross-entropy was used" in report.warnings[-1]


@pytest.mark.parametrize(
    ("x", "y", "message"),
    [
        (X[:, :3], Y, r"shape \(8,\).*shape \(3,\)"),
        (X, Y[:5], "different numbers"),
        (X[:0], Y[:0], "empty"),
    ],
)
def test_data_that_does_not_fit_is_named(x, y, message):
    with pytest.raises(ValueError, match=message):
        tf_mixed.diagnose(tools.build(models.mlp)[0], x, y)


def test_an_overflow_after_the_last_layer_and_targets_by_name():
    inputs = keras.Input((8,))
    model = keras.Model(inputs, layers.Dense(1, name="last")(inputs) * 1e6)
    assert tf_mixed.diagnose(model, X).first_overflow == "last"

    model = keras.Model(inputs, [layers.Dense(1, name=name)(inputs) for name in "za"])
    report = tf_mixed.diagnose(model, X, dict(zip("za", model(X), strict=True)), loss="mse")
    assert len(report.layers) == 2
    assert all(x.gradients is None or x.gradients[1] < 1e-6 for x in report.layers)


def test_a_loss_for_each_output():
    inputs = keras.Input((8,))
    model = keras.Model(inputs, [layers.Dense(1, name=name)(inputs) for name in "za"])
    y = [np.ones((len(X), 1))] * 2

    def gradients(**keywords):
        return [row.gradients for row in tf_mixed.diagnose(model, X, y, **keywords).layers]

    model.compile("sgd", ["mae", "mse"])
    compiled = gradients()
    assert gradients(loss=["mae", "mse"]) == gradients(loss={"a": "mse", "z": "mae"}) == compiled
    assert np.isfinite(compiled).all() and compiled[0] != compiled[1]
    for loss, message in ((["mse"], "`loss` has 1"), ({"a": "mse"}, "for the output 'z'")):
        with pytest.raises(ValueError, match=message):
            gradients(loss=loss)


def test_a_model_that_one_scale_will_fail_is_told_so_before_it_trains():
    task = tasks.two_heads(images.digits())
    model = tools.build(task.build)
    report = tf_mixed.diagnose(model, task.x, task.y, loss=task.loss, batch_size=256, steps=2)
    assert report.optimizer == "AdaptiveLossScaleOptimizer" and "no room" in report.verdict
