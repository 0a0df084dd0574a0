"""`autocast` finds the products whose rounding does harm, and raises no false alarm."""

import re
import warnings

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops

import tf_mixed
from benchmarks.zoo import models
from tests.helpers import delicate, marks, tools
from tests.helpers.cases import Custom, dense
from tests.helpers.checking import MOVED, kept, warned
from tf_mixed import devices, progress
from tf_mixed.autocasting import marking
from tf_mixed.autocasting.products import calls, switches

X = delicate.X


def results(model, x):
    found = [model(x, training=False), model(x, training=True), *model.losses]
    return [np.float64(value) for value in found]


def targets(model, x):
    return models.normal(*model(x).shape)


@pytest.mark.parametrize(
    "builder",
    [
        *(delicate.waves, delicate.ssim, delicate.distance),
        *(delicate.hard_examples_last, delicate.ids),
    ],
)
def test_a_sample_finds_the_culprit_alone(builder):
    model, x = builder()
    exact = results(model, x)
    control = results(tf_mixed.autocast(model), x)
    assert tools.worst_error(control, exact) > (0.02 if builder is not delicate.ids else 0)
    message = warned(tf_mixed.autocast, model, x)
    assert "culprit" in message and MOVED in message
    assert kept(model) == ["culprit", "part"][: 1 + (builder is delicate.ssim)]
    assert tools.worst_error(results(model, x), exact) <= 0.01 * (builder is not delicate.ids)
    assert "its rounding does harm" in tf_mixed.autocast_summary(model)


@pytest.mark.parametrize(
    ("builder", "wrap", "xla"),
    [
        (delicate.waves, lambda inner: inner, False),
        pytest.param(delicate.ssim, tools.Adaptive, True, marks=pytest.mark.slow),
        *marks.full([(delicate.years, tools.Adaptive, True)]),
    ],
)
def test_the_first_update_of_fit_is_float32_s(builder, wrap, xla):
    def gradients(convert, wrap):
        model, x = tools.build(builder, "float32")
        convert(model).compile(wrap(recorder := tools.Recorder()), "mse", jit_compile=xla)
        model.fit(x, targets(model, x), len(x), shuffle=False, verbose=0)
        return [np.concatenate([gradient.ravel() for gradient in recorder.gradients()])]

    exact = gradients(lambda model: model, lambda inner: inner)
    if builder is delicate.waves:
        unchecked = gradients(lambda model: tf_mixed.autocast(model, check=False), wrap)
        assert tools.worst_error(unchecked, exact) > 0.02
    with pytest.warns(UserWarning, match=f"culprit.*{MOVED}"):
        assert tools.worst_error(gradients(tf_mixed.autocast, wrap), exact) < 0.02


@pytest.mark.parametrize("mode", ["eager", "graph"])
@pytest.mark.parametrize("is_nested", [False, True])
def test_one_product_of_several_in_a_layer(mode, is_nested):
    kernel = models.normal(16, 16)

    def function(_, x):
        calm = tf.tanh(x @ kernel / 4)
        if is_nested:
            calm = tf.cond(x[0, 0] > 1e9, lambda: calm @ kernel @ kernel, lambda: calm)
        return (calm + tf.sin(x @ (200 * kernel))) @ kernel

    exact = (layer := Custom(function))(X)
    assert ("(MatMul 2 and those after it)" if is_nested else "(MatMul 2)") in warned(
        tf_mixed.autocast, layer, X
    )
    assert 0 < tools.worst_error([tools.in_mode(mode, layer)(X)], [exact]) < 0.005
    assert ("1 of" if is_nested else "2 of 3") in tf_mixed.autocast_summary(layer)


def test_one_nan_in_the_sample_hides_nothing():
    model, x = delicate.years()
    x[2, 3] = np.nan
    assert MOVED in warned(tf_mixed.autocast, model, x) and kept(model) == ["culprit"]


def test_a_graph_and_a_stateful_model_keep_their_rows():
    def gather(_, inputs):
        nodes, edges = inputs
        return ops.segment_sum(ops.take(nodes, edges[:, 0], axis=0), edges[:, 1], 40)

    inputs = keras.Input((16,)), keras.Input((2,), dtype="int32")
    graph = keras.Model(inputs, Custom(gather)([dense("a")(inputs[0]), inputs[1]]))
    edges = np.random.default_rng(0).integers(0, 40, (120, 2), "int32")
    tf_mixed.autocast(graph, (models.normal(40, 16), edges))
    assert "1 of 1" in tf_mixed.autocast_summary(graph)

    stateful = keras.Sequential([keras.Input((3, 8), batch_size=20), layers.LSTM(8, stateful=True)])
    tf_mixed.autocast(stateful, models.normal(60, 3, 8))
    assert not any(state.numpy().any() for state in stateful.layers[0].states)


class Endless(keras.utils.PyDataset):
    reads = 0

    def __len__(self):
        return 10**6

    def __getitem__(self, index):
        self.reads += 1
        return X, X[:, :4]


def test_a_sample_in_any_form():
    endless = Endless()
    generator = ((X, X[:, :4], np.ones(8)) for _ in range(10**6))
    for sample in (endless, generator, (X, X[:, :4]), tf.constant(X)):
        assert MOVED in warned(tf_mixed.autocast, delicate.waves()[0], sample)
    assert endless.reads == 8


@pytest.fixture
def tf32(monkeypatch):
    """Float32 products round their operands as an A100's do, while TensorFlow's switch is on."""
    originals = dict(calls._originals())

    def rounded(x):
        if x.dtype != tf.float32:
            return x
        is_on = tf.numpy_function(lambda _: devices.uses_tf32(), [x], tf.bool, stateful=False)
        bits = (tf.bitcast(x, tf.int32) + 2**12) & -(2**13)
        change = tf.where(tf.reshape(is_on, []), tf.bitcast(bits, tf.float32) - x, 0.0)
        return x + tf.stop_gradient(change)

    def matmul(a, b, **keywords):
        return originals["MatMul"](rounded(a), rounded(b), **keywords)

    monkeypatch.setattr(calls, "_originals", lambda: originals | {"MatMul": matmul})
    monkeypatch.setattr(devices, "_has_tf32", lambda: True)
    monkeypatch.setattr(switches, "_BRANCHES", {})
    yield
    tf.config.experimental.enable_tensor_float_32_execution(True)


@pytest.mark.parametrize("keep", [(), ["culprit"]])
def test_tf32_neither_hides_a_fault_nor_goes_unmentioned(tf32, keep):
    model, x = delicate.years()
    message = warned(tf_mixed.autocast, model, x, keep_float32=keep)
    assert "enable_tensor_float_32_execution(False)" in message and (MOVED in message) != bool(keep)
    assert tf.config.experimental.tensor_float_32_execution_enabled()
    tf.config.experimental.enable_tensor_float_32_execution(False)
    assert "TF32" not in warned(tf_mixed.autocast, model, x)


@pytest.mark.parametrize(
    ("builder", "is_cast"),
    [
        (delicate.distance, True),
        *marks.full([(delicate.ssim, True), (delicate.ids, True)]),
        *marks.full(
            (builder, False) for builder in (delicate.ssim, delicate.distance, delicate.ids)
        ),
    ],
)
def test_diagnose_names_the_same_culprit_and_moves_nothing(builder, is_cast):
    model, x = builder()
    report = tf_mixed.diagnose(tf_mixed.autocast(model) if is_cast else model, x)
    assert "'culprit'" in report.verdict and "culprit" in report.float32_layers
    assert ("culprit", "rounding") in [(f.layer, f.kind) for f in report.findings]
    assert not kept(model) and marking.is_on(model) == is_cast


def test_only_a_long_task_shows_its_progress(monkeypatch, capsys):
    with progress.shown("quick"):
        pass
    monkeypatch.setattr(progress, "_FIRST_SECONDS", 0.01)
    with warnings.catch_warnings(action="ignore"):
        tf_mixed.autocast(*delicate.waves())
    assert re.fullmatch(r"(autocast: .+ \(\d+ s so far\)\n)+", capsys.readouterr().err)
