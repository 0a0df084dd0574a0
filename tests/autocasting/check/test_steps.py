"""The check sees through custom steps, and never ends in a wrong result."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_mixed
from benchmarks.zoo import models
from tests.helpers import cases, checking, delicate, marks, tools
from tests.helpers.cases import Custom, chain
from tests.helpers.checking import GAVE_UP, MOVED, TARGETS, YEARS, kept, plain_step, warned
from tf_mixed.autocasting import marking
from tf_mixed.autocasting.check import checker, trial

X = delicate.X


def reads_logs(model, data, keras_step):
    logs = keras_step(data)
    return {**logs, "root": logs["loss"] ** 0.5}


def mixed_up(x):
    first, second = (tf.random.gamma(tf.shape(x)[:1], 0.4)[:, None] for _ in range(2))
    share = first / (first + second)
    return share * x + (1 - share) * x[::-1] + 2000


# These make years of their data themselves, so that `call` on the batch would show nothing.
def mixup(model, data, _):
    return plain_step(model, mixed_up(data[0]), data[1])


def mixup_in_a_branch(model, data, _):
    x = tf.cond(tf.random.uniform([]) < 2, lambda: mixed_up(data[0]), lambda: data[0])
    return plain_step(model, x, data[1])


def in_a_function(model, data, _, **how):
    return tf.function(lambda x, y: plain_step(model, x + 2000, y), autograph=False, **how)(*data)


def compiled_by_itself(model, data, _):
    return in_a_function(model, data, _, jit_compile=True)


def with_its_own_update(model, data, _):
    """No optimizer of the model is shown a gradient."""
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean((model(data[0] + 2000, training=True) - data[1]) ** 2)
    for seen, gradient in zip(
        model.optimizer.seen, tape.gradient(loss, model.trainable_weights), strict=True
    ):
        seen.assign(gradient)
    return {"loss": loss}


@pytest.mark.parametrize(
    ("step", "x"),
    [
        (reads_logs, YEARS),
        *((step, YEARS - 2000) for step in (mixup, in_a_function)),
        *marks.full((step, YEARS - 2000) for step in (mixup_in_a_branch, compiled_by_itself)),
    ],
)
def test_the_update_of_a_custom_step_is_float32_s(step, x):
    def build():
        built.append(checking.years(checking.with_step(step)))
        return built[-1]

    built = []
    with pytest.warns(UserWarning, match=MOVED):
        assert checking.update_error(build, x) < 0.02
    assert kept(built[-1]) == ["culprit"]


def test_a_function_inside_the_step_still_creates_the_optimizer_s_variables():
    def step(model, data, _):
        return update(*data)

    model = tf_mixed.autocast(checking.years(checking.with_step(step)))
    update = tf.function(lambda x, y: plain_step(model, x, y), autograph=False)
    model.compile("adam", jit_compile=False)
    assert MOVED in warned(model.fit, YEARS, TARGETS, verbose=0)
    assert model.optimizer.iterations.numpy() == 1


def test_draws_in_a_loop_raise_no_alarm():
    noisy = Custom(lambda _, x: tf.map_fn(lambda row: row + tf.random.normal([16]), x))
    model, x = chain(models.normal(64, 16), cases.dense("a", "tanh"), noisy)
    for _ in range(4):
        tf_mixed.autocast_check(tf_mixed.autocast(model), model, x)
        assert marking.is_on(model) and not kept(model)


def test_an_update_in_a_branch_that_is_not_taken():
    def step(model, data, _):
        is_due = model.optimizer.iterations % 4 == 3
        return tf.cond(is_due, lambda: plain_step(model, *data), lambda: {"loss": 0.0})

    inner, x = delicate.loud_gradient(300)
    model = tf_mixed.autocast(checking.with_step(step)([keras.Input((16,)), inner]))
    model.compile("sgd", "mse", jit_compile=False)
    model.optimizer.build(model.trainable_weights)
    assert MOVED in warned(model.fit, x, X[:, :4], verbose=0) and kept(model) == ["culprit"]


def test_a_cut_batch_keeps_enough_rows_for_its_statistics(monkeypatch):
    monkeypatch.setattr(checker, "_MOST_BYTES", 1)
    model = tf_mixed.autocast(checking.years())
    loss = lambda x: model(x, training=True) ** 3  # noqa: E731
    assert MOVED in warned(tf_mixed.autocast_check, model, loss, YEARS[:8])


def test_without_the_check_it_is_not():
    assert checking.update_error(checking.years, check=False) > 0.1


def test_a_step_that_updates_its_weights_itself():
    model = tf_mixed.autocast(checking.years(checking.with_step(with_its_own_update)))
    model.compile(tools.Recorder(), "mse", jit_compile=False)
    model.optimizer.build(model.trainable_weights)
    assert MOVED in warned(model.fit, YEARS - 2000, TARGETS, verbose=0)
    assert kept(model) == ["culprit"]


@pytest.mark.parametrize("method", ["fit", "predict"])
def test_a_call_that_raised_for_a_wrong_shape_has_not_counted(method):
    model = tf_mixed.autocast(checking.years())
    model.compile("sgd", "mse", jit_compile=False)
    with pytest.raises(ValueError, match="shape"):
        getattr(model, method)(*(YEARS[:, :5], TARGETS)[: 1 + (method == "fit")], verbose=0)
    assert MOVED in warned(model.fit, YEARS, TARGETS, verbose=0)
    assert "1 of 2" in tf_mixed.autocast_summary(model)


def test_a_loss_with_an_if_on_a_tensor():
    def compute_loss(x):
        if tf.reduce_max(x) > 0:
            x = x + 2000
        return model(x, training=True)

    model = tf_mixed.autocast(checking.years())
    assert MOVED in warned(tf_mixed.autocast_check, model, compute_loss, YEARS - 2000)


def test_a_model_that_only_runs_eagerly_trains_in_float32():
    eager = keras.layers.Lambda(lambda x: tf.constant(x.numpy()), (8,))
    model = tf_mixed.autocast(keras.Sequential([keras.Input((8,)), eager, checking.years()]))
    model.compile("sgd", "mse", run_eagerly=True)
    assert GAVE_UP in warned(model.fit, YEARS, TARGETS, verbose=0)
    assert "0 of 2" in tf_mixed.autocast_summary(model) and model.optimizer.iterations.numpy() == 1


def test_a_model_that_disagrees_with_itself_in_float32_runs_in_float32():
    model, x = chain(
        X, Custom(lambda _, x: x + tf.cast(tf.sin(tf.timestamp() * 1e6 * np.arange(16)), "float32"))
    )
    assert "two runs in float32" in warned(tf_mixed.autocast, model, x)
    assert "0 of 1" in tf_mixed.autocast_summary(model)


def test_several_losses_take_one_backward_pass():
    passes = []

    @tf.custom_gradient
    def like_cudnn(x):
        count = passes.append([]) or passes[-1]
        return x, lambda gradient: count.append(1) or gradient

    model, x = chain(X, cases.dense("a"), Custom(lambda _, x: like_cudnn(x)))
    tf_mixed.autocast_check(tf_mixed.autocast(model), lambda x: [y := model(x), y**2], x)
    assert max(map(len, passes)) == 1


def test_a_large_batch_is_cut_and_a_lack_of_memory_is_survived(monkeypatch):
    sizes, run = [], trial.Trial.run

    def short_of_memory(self, batch, narrow, shares):
        sizes.append(batch.size)
        if shares.backward:
            raise tf.errors.ResourceExhaustedError(None, None, "OOM")
        return run(self, batch, narrow, shares)

    monkeypatch.setattr(trial.Trial, "run", short_of_memory)
    monkeypatch.setattr(checker, "_MOST_BYTES", 1000)
    model = tf_mixed.autocast(delicate.waves()[0])
    assert MOVED in warned(tf_mixed.autocast_check, model, model, models.normal(64, 16))
    assert set(sizes) == {8}


def test_a_recurrent_layer_and_a_jacobian_in_the_loss():
    model = keras.Sequential([keras.Input((3, 8)), keras.layers.SimpleRNN(8), cases.dense("a")])

    def penalty(x):
        with tf.GradientTape() as tape:
            tape.watch(hidden := model.layers[0](x))
            outputs = tf.tanh(model.layers[1](hidden))
        return tf.reduce_sum(tape.batch_jacobian(outputs, hidden) ** 2)

    tf_mixed.autocast_check(tf_mixed.autocast(model), penalty, x := models.normal(8, 3, 8))
    model.layers[0].cell.kernel.assign(300 * model.layers[0].cell.kernel)
    assert "simple_rnn_cell" in warned(
        tf_mixed.autocast_check, tf_mixed.autocast(model), penalty, x
    )


@pytest.mark.slow
def test_under_a_strategy_and_with_two_optimizers(mirrored):
    with mirrored.scope():
        model, x = delicate.years()
        tf_mixed.autocast(model).compile("sgd", "mse")
        assert MOVED in warned(model.fit, x, np.zeros((32, 4)), verbose=0)
        assert kept(model) == ["culprit"]
        unbuilt = keras.Sequential([keras.layers.Dense(16), keras.layers.BatchNormalization()])
        tf_mixed.autocast(unbuilt)
        loss = lambda x: unbuilt(x, training=True) ** 3  # noqa: E731
        assert MOVED in warned(tf_mixed.autocast_check, unbuilt, loss, YEARS)
        assert isinstance(unbuilt.weights[0].value, tf.distribute.DistributedValues)
    with mirrored.scope():
        exact = (model := checking.years())(YEARS)
    assert MOVED in warned(tf_mixed.autocast(model).predict, YEARS, verbose=0)
    assert tools.worst_error([model.predict(YEARS, verbose=0)], [exact]) < 0.02

    gan = tf_mixed.autocast(cases.Gan(lambda _, x: tf.sin(x @ (200 * models.normal(16, 16)))))
    gan.compile(tools.Recorder(), tools.Recorder())
    assert "culprit" in warned(gan.fit, X, verbose=0)
