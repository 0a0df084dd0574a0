"""`diagnose` names the cause, and its advice cures the model."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops

import tf_mixed
from benchmarks.zoo import models
from tests.helpers import cases, marks, tools
from tests.helpers.cases import Custom, chain, dense
from tf_mixed.diagnosis.findings import Finding

X = models.normal(8, cases.WIDTH)


def diagnosed(model, x):
    model.compile("sgd", "mse")
    return tf_mixed.diagnose(model, x, models.normal(*model(x).shape))


def mixed_answers(model, x):
    with tf.GradientTape() as tape:
        y = model(x, training=True)
        terms = [tf.reduce_mean((y - models.normal(*y.shape)) ** 2), *model.losses]
        loss = tf.add_n(terms)
    found = tape.gradient(loss, model.trainable_weights, tf.constant(256.0))
    return [y, loss, *(tf.convert_to_tensor(gradient) / 256 for gradient in found)]


@pytest.mark.parametrize(
    "builder",
    marks.others_full(
        # The commonest fault, and those that leave no NaN to warn of them.
        [
            cases.added_mask,
            cases.root_mean_square,
            cases.rotary,
            cases.float_ids,
            cases.small_activations,
        ],
        (b for b in cases.FAULTS if b not in (cases.instance_norm, cases.rotary_by_einsum)),
    ),
)
def test_the_op_is_named_and_both_ways_to_convert_cure_it(builder):
    model, x = builder()
    report = diagnosed(model, x)
    first = report.findings[0]
    assert (first.op, first.kind, first.backward) == (*cases.FAULTS[builder], False)
    assert first.layer.startswith("culprit") and str(first) in report.verdict
    assert "No layer overflows" not in report.verdict and "before" not in report.float32_layers
    exact = cases.answers(model, x)
    for keywords in ({"sample": x}, {"keep_float32": report.float32_layers}):
        # Gradients beside activations of 1e-8 need a scale per layer.
        count = 2 if builder is cases.small_activations else None
        found = mixed_answers(tf_mixed.to_mixed(model, **keywords), x)
        assert tools.worst_error(found[:count], exact[:count]) < 0.02


@pytest.mark.slow
def test_the_advice_for_activity_regularizers_in_a_mixed_model_trains():
    def builder():
        parts = [layers.Dense(8, "relu", activity_regularizer="l2", name=name) for name in "ab"]
        return chain(X, *parts)[0]

    names = diagnosed(tools.build(builder), X).float32_layers
    assert names == ["a", "b"]
    mixed = tf_mixed.to_mixed(tools.build(builder, "float32"))
    mixed.compile("sgd", "mse", jit_compile=False)
    assert np.isfinite(mixed.train_on_batch(X, X[:, :4]))


def test_an_epsilon_that_float16_loses_shows_in_the_backward_pass():
    root = Custom(lambda _, x: ops.sqrt(ops.relu(x) ** 2 + 1e-12), "culprit")
    model, x = chain(X, dense("before"), root, dense("after"))
    report = diagnosed(model, x)
    assert report.findings == [Finding("culprit", "SqrtGrad", "underflow", True)]
    assert tf_mixed.all_finite(mixed_answers(tf_mixed.to_mixed(model, x), x))


def test_a_harmless_underflow_keeps_no_layer():
    def block(x):
        return x + models.Factor(1e-7)(dense("branch")(x))

    model, x = chain(X, dense("before"), block)
    assert diagnosed(model, x).float32_layers == []


def test_noise_is_no_fault():
    noise = Custom(lambda _, x: x + tf.random.normal(tf.shape(x), dtype=x.dtype))
    model, x = chain(X, dense("before"), noise)
    assert tf_mixed.to_mixed(model, x).layers[2].compute_dtype == "float16"


def test_where_no_layer_cures_it_both_say_so():
    class Model(keras.Model):
        def call(self, x):
            return ops.sin(ops.cast(x, self.compute_dtype) * 1000)

    with pytest.warns(UserWarning, match="Rounding at Sin.*autocast"):
        tf_mixed.to_mixed(Model(), X)
    assert "Nor did any choice" in tf_mixed.diagnose(Model(), X).verdict


def test_a_layer_that_writes_its_weights_back_is_named():
    model, x = chain(X, layers.SpectralNormalization(dense("inner"), name="culprit"))
    assert diagnosed(model, x).findings[0] == Finding(
        "culprit", "AssignVariableOp", "rounding", False
    )


def test_recomputation_survives_the_copy():
    calls = []
    with keras.RematScope(mode="full"):
        counted = Custom(lambda _, x: calls.append(1) or ops.tanh(x))
    mixed = tf_mixed.to_mixed(chain(X, dense("before"), counted)[0], X)
    calls.clear()
    mixed_answers(mixed, X)
    assert len(calls) == 2


def test_a_model_without_a_call():
    model = cases.Gan(lambda _, x: ops.sin(x * 500))
    with pytest.raises(ValueError, match="Compile it"):
        tf_mixed.diagnose(model, X)
    model.compile(keras.optimizers.Adam(), tools.Adaptive(keras.optimizers.Adam()))
    before = tools.values(model.weights)
    report = tf_mixed.diagnose(model, X)
    tools.assert_same(tools.values(model.weights), before)
    assert report.findings[0] == Finding("generator/culprit", "Sin", "rounding", False)
    assert [row.name for row in report.layers if row.error] == list("abcd")
    mixed = tf_mixed.to_mixed(model, keep_float32=report.float32_layers)
    assert tools.worst_error([mixed.generator(X)], [model.generator(X)]) < 0.01


def test_one_scale_grows_for_a_tiny_loss():
    model, x = chain(X, dense("first", "tanh"))
    report = tf_mixed.diagnose(model, x, x[:, :4], loss=lambda y, p: 1e-9 * (y - p) ** 2)
    assert report.one_scale == 2.0**32 and "initial_scale=2.0**32" in report.verdict
    assert max(row.error["one_scale"] for row in report.layers) < 0.01


def test_layers_are_named_as_in_layer_scales():
    block = Custom(lambda self, x: self.part(x), "block", part=dense("part"))
    inner = chain(X, dense("deep"))[0]
    model = keras.Sequential([keras.Input((16,)), block, inner, dense("last")], name="whole")
    paths = {row.path for row in diagnosed(model, X).layers if row.error}
    (optimizer := tools.Adaptive(keras.optimizers.SGD())).build(model.trainable_weights)
    assert paths == set(optimizer.layer_scales) and len(paths) == 4
    for name in ("block/part", "whole/block/part"):
        mixed = tf_mixed.to_mixed(model, keep_float32=name)
        assert mixed.get_layer("block").part.compute_dtype == "float32"


def test_a_model_under_autocast_is_judged_as_it_runs():
    model, x = cases.loud_residual()
    report = diagnosed(tf_mixed.autocast(model), x)
    errors = [row.error["no_scaling"] for row in report.layers if row.error]
    assert "needs no loss scale" in report.verdict and 1e-6 < np.max(errors) < 0.01
    assert (report.first_overflow, report.float32_layers) == (None, [])


@pytest.mark.parametrize(
    ("policy", "is_adapted"), [("float32", True), ("mixed_float16", True), ("mixed_float16", False)]
)
def test_a_variance_that_overflows_inside_normalization(policy, is_adapted):
    x = (np.random.default_rng(0).normal(size=(32, 2)) * [900, 1]).astype("float32")
    keras.mixed_precision.set_global_policy(policy)
    given = {} if is_adapted else {"mean": x.mean(0), "variance": x.var(0)}
    normalize = keras.layers.Normalization(name="norm", **given)
    if is_adapted:
        normalize.adapt(x)
    model = keras.Sequential([keras.Input((2,)), normalize, keras.layers.Dense(4)])
    before = normalize(x).numpy()
    assert before[:, 0].any() == (policy == "float32")

    report = tf_mixed.diagnose(model, x)
    path = report.layers[0].path
    assert report.findings == [Finding(path, "Cast", "overflow", False)]
    assert (report.first_overflow, report.float32_layers) == ("norm", [path])
    np.testing.assert_array_equal(normalize(x), before)
    converted = tf_mixed.to_mixed(model).get_layer("norm")
    np.testing.assert_allclose(converted(x), (x - x.mean(0)) / x.std(0), atol=1e-4)
