"""`autocast` finds the products whose rounding does harm, and raises no false alarm."""

import random
import re
import warnings

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops

import tf_mixed
from benchmarks.zoo import models, workloads
from tests.helpers import cases, delicate, marks, tools
from tests.helpers.cases import Custom, chain, dense
from tf_mixed import progress
from tf_mixed.autocasting import marking
from tf_mixed.autocasting.check import product_check, product_runs, schedule
from tf_mixed.autocasting.products import calls

X = delicate.X
MOVED = "in float32 from now on"


def kept(model):
    return sorted({product.layer.name for product in marking.kept_products(model)})


def results(model, x):
    found = [model(x, training=False), model(x, training=True), *model.losses]
    return [np.float64(value) for value in found]


def targets(model, x):
    return models.normal(*model(x).shape)


def warned(function, *arguments, **keywords):
    """The one warning that it gives."""
    with pytest.warns(UserWarning, match="autocast") as caught:
        function(*arguments, **keywords)
    (message,) = (str(w.message) for w in caught if w.category is UserWarning)
    return message


@pytest.mark.parametrize(
    "builder",
    [
        *(delicate.waves, delicate.ssim, delicate.distance, delicate.hard_examples_last),
        *(delicate.ids, delicate.padded_convolution),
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
        *marks.full(
            (builder, tools.Adaptive, True)
            for builder in (delicate.years, delicate.padded_convolution, delicate.padded_attention)
        ),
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


@pytest.mark.slow
@pytest.mark.parametrize("wrap", [lambda inner: inner, *marks.full([tools.Adaptive])])
def test_weights_that_are_loaded_during_fit(wrap, monkeypatch):
    monkeypatch.setattr(schedule, "_FIRST_STEPS", (0, 4))
    model, x = delicate.attention()
    y = targets(model, x)
    tf_mixed.autocast(model, x).compile(
        wrap(recorder := tools.Recorder()), "mse", steps_per_execution=2
    )

    def load(epoch, logs):
        if epoch == 1:
            delicate.load_large_biases(model)

    callbacks = [keras.callbacks.LambdaCallback(on_epoch_begin=load)]
    data = np.tile(x, (2, 1, 1)), np.tile(y, (2, 1, 1))
    assert MOVED in warned(model.fit, *data, 8, 4, 0, callbacks, shuffle=False)
    assert "attend" in kept(model) and not {"attention_output", "head"} & set(kept(model))
    found, output = recorder.gradients(), model.predict(x, verbose=0)
    tf_mixed.autocast(model, dtype="float32").compile(recorder := tools.Recorder(), "mse")
    model.train_on_batch(x, y)
    assert tools.worst_error([output, found[-2]], [model(x), recorder.gradients()[-2]]) < 0.02


def test_the_schedule_and_short_runs(monkeypatch):
    seen = []
    model = tf_mixed.autocast(chain(X)[0])
    checks = schedule.Schedule.of(model)
    monkeypatch.setattr(product_check.Checker, "check", lambda *_: seen.append(checks.steps) or [])
    monkeypatch.setattr(marking, "wants_check", lambda _: True)
    for _ in range(9000):
        tf_mixed.autocast_check(model, model, X)
    assert seen == [0, 64, 512, 2048, 4096, 8192]

    seen.clear()
    model.compile("sgd", "mse", jit_compile=False)
    for run in range(8):
        model.fit(X, X[:, :4], verbose=0)
        if run == 5:
            model.set_weights([weight + 9 for weight in model.get_weights()])
    assert seen == [9000, 9001, 9002, 9006]


class Eventful(keras.Sequential):
    """Its step draws from every kind of generator, and writes every kind of state."""

    def __init__(self):
        parts = [dense("a"), layers.BatchNormalization(), layers.Dropout(0.5), layers.Dense(4)]
        super().__init__([keras.Input((16,)), *parts])
        self.steps, self.generator = tf.Variable(0), tf.random.Generator.from_seed(0)

    def train_step(self, data):
        self.steps.assign_add(1)
        noise = self.generator.normal([]) + np.random.normal() + random.random()
        return super().train_step((data[0] + noise, data[1]))


@pytest.mark.slow
def test_the_check_changes_nothing_and_takes_no_batch(monkeypatch):
    def trained():
        keras.utils.set_random_seed(0)
        model = tf_mixed.autocast(Eventful())
        model.compile("adam", "mse", metrics=["mae"], jit_compile=False)
        batches = ((X + i, X[:, :4]) for i in range(9))
        logs = model.fit(batches, steps_per_epoch=5, shuffle=False, verbose=0).history
        state = [*model.variables, *model.optimizer.variables, model.steps, model.generator.state]
        return [*tools.values(state), *logs.values(), np.random.normal()]

    checked = trained()
    monkeypatch.setattr(schedule.Schedule, "check_if_due", lambda *_: None)
    tools.assert_same(checked, trained())


def test_a_custom_loop_whose_step_has_run_already():
    model, x = delicate.waves()
    exact = model(x)
    step = tf.function(tf_mixed.autocast(model), autograph=False)
    assert tools.worst_error([step(x)], [exact]) > 0.02

    def compute_loss(x, y):
        return ops.mean((model(x) - y) ** 2)

    assert MOVED in warned(tf_mixed.autocast_check, model, compute_loss, x, X[:, :4])
    assert 0 < tools.worst_error([step(x)], [exact]) < 0.005
    with pytest.raises(ValueError, match="Call it outside"):
        tf.function(lambda: tf_mixed.autocast_check(model, compute_loss), autograph=False)()
    with pytest.raises(TypeError, match="a function of the batch"):
        tf_mixed.autocast_check(model, x)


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
    assert "(MatMul 2)" in warned(tf_mixed.autocast, layer, X)
    assert 0 < tools.worst_error([tools.in_mode(mode, layer)(X)], [exact]) < 0.005
    assert (is_nested and mode == "graph") or "2 of 3" in tf_mixed.autocast_summary(layer)


@pytest.mark.slow
def test_where_no_few_products_are_to_blame_it_warns_once():
    model, x = delicate.many_waves()
    tf_mixed.autocast(model).compile(tools.Recorder(), "mse", jit_compile=False)
    assert "no few products" in warned(model.fit, x, X[:, :4], verbose=0)
    model.fit(x, X[:, :4], verbose=0)
    assert not kept(model)


@pytest.mark.parametrize(
    "builder", [models.mlp, *marks.full([*models.ORDINARY.values(), *models.WIDE_RANGE.values()])]
)
def test_ordinary_models_raise_no_alarm(builder):
    for seed in range(3):
        keras.utils.set_random_seed(seed)
        model, x, y, settings = builder()
        model.compile("sgd", **settings)
        assert not kept(tf_mixed.autocast(model, (x, y)))


def test_a_loss_and_gradients_that_are_nearly_zero_raise_no_alarm():
    model, x = chain(X, dense("first", "tanh"), dense("second", "tanh"))
    y = model(x) + 1e-4 * X[:, :4]
    model.compile("sgd", "mse")
    exact = model.evaluate(x, y, verbose=0)
    assert tf_mixed.autocast(model, (x, y)).evaluate(x, y, verbose=0) > 2 * exact
    assert not kept(model)


def test_a_fault_in_the_backward_pass_alone():
    model, x = delicate.loud_gradient()
    model.compile("sgd", "mse")
    message = warned(tf_mixed.autocast, model, (x, X[:, :4]))
    assert "The gradient of 'before'" in message and kept(model) == ["culprit"]


@pytest.mark.slow
def test_the_kinks_of_relus_and_of_max_pooling_raise_no_alarm():
    model, x, y = workloads.convnet(large=False)
    model.compile("sgd", **models.CLASSIFY)
    tf_mixed.autocast_check(
        tf_mixed.autocast(model), lambda x, y: model.loss(y, model(x, training=True)), x, y
    )
    assert schedule.Schedule.of(model).checker._harmless > 0.02 and not kept(model)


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


def test_a_large_batch_is_cut_and_a_lack_of_memory_is_survived(monkeypatch):
    sizes, run = [], product_runs.run

    def short_of_memory(model, objective, batch, narrow, backward, **how):
        sizes.append(batch.size)
        if backward:
            raise tf.errors.ResourceExhaustedError(None, None, "OOM")
        return run(model, objective, batch, narrow, **how)

    monkeypatch.setattr(product_runs, "run", short_of_memory)
    monkeypatch.setattr(product_check, "_MOST_BYTES", 1000)
    model = tf_mixed.autocast(delicate.waves()[0])
    assert MOVED in warned(tf_mixed.autocast_check, model, model, models.normal(64, 16))
    assert set(sizes) == {8}


def test_a_model_that_cannot_run_eagerly_trains_with_a_warning():
    model, x = chain(X, Custom(lambda _, x: x if x.op else 0))
    tf_mixed.autocast(model).compile("sgd", "mse", jit_compile=False)
    assert "check=False" in warned(model.fit, x, X[:, :4], verbose=0)
    assert model.optimizer.iterations.numpy() == 1


@pytest.fixture
def tf32(monkeypatch):
    """Float32 products round their operands as an A100's do, while TensorFlow's switch is on."""
    originals = dict(calls._originals())

    def rounded(x):
        if x.dtype != tf.float32 or not tf.config.experimental.tensor_float_32_execution_enabled():
            return x
        bits = (tf.bitcast(x, tf.int32) + 2**12) & -(2**13)
        return x + tf.stop_gradient(tf.bitcast(bits, tf.float32) - x)

    def matmul(a, b, **keywords):
        return originals["MatMul"](rounded(a), rounded(b), **keywords)

    monkeypatch.setattr(calls, "_originals", lambda: originals | {"MatMul": matmul})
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


@pytest.mark.slow
def test_under_a_strategy_and_with_two_optimizers(mirrored):
    with mirrored.scope():
        model, x = delicate.waves()
        tf_mixed.autocast(model).compile("sgd", "mse")
    assert MOVED in warned(model.fit, x, X[:, :4], verbose=0)

    gan = tf_mixed.autocast(cases.Gan(lambda _, x: tf.sin(x @ (200 * models.normal(16, 16)))))
    gan.compile(tools.Recorder(), tools.Recorder())
    assert "culprit" in warned(gan.fit, X, verbose=0)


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
    assert re.fullmatch(r"(autocast: .+ \(\d+ s\)\n)+", capsys.readouterr().err)
