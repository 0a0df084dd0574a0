"""All batches of a call run alike, the user is told how, and no request waits for XLA."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import tf_mixed
from benchmarks.zoo import models
from tests.helpers import tools


def compiled(xla, width=32, products="gpu", **how):
    inputs = keras.Input((width,))
    model = keras.Sequential([inputs, layers.Dense(width, "tanh"), layers.Dense(width)])
    tf_mixed.autocast(model, products=products, check=False)
    model.compile("sgd", "mse", jit_compile=xla, **how)
    return model


def exact(model, x):
    first, first_bias, second, second_bias = map(np.float64, model.get_weights())
    return np.tanh(x @ first + first_bias) @ second + second_bias


def are_rounded(model, x, y):
    """For each row, whether it shows float16's rounding."""
    return np.abs(y - exact(model, x)).max(axis=1) > 2e-5


def count_of(model):
    return tf_mixed.autocast_summary(model).splitlines()[-1][:6]


@pytest.mark.parametrize("steps_per_execution", [1, 3])
@pytest.mark.parametrize("is_dataset", [False, True])
@pytest.mark.parametrize(("batch_size", "is_narrow"), [(32, False), (128, True)])
def test_a_short_last_batch_runs_as_the_full_ones(
    batch_size, is_narrow, is_dataset, steps_per_execution
):
    model = compiled(True, steps_per_execution=steps_per_execution)
    x = models.normal(3 * batch_size + 4, 32)
    data = tf.data.Dataset.from_tensor_slices(x).batch(batch_size) if is_dataset else x
    y = model.predict(data, batch_size, verbose=0)
    assert set(are_rounded(model, x, y)) == {is_narrow}
    assert count_of(model) == f"{2 * is_narrow} of 2"


@pytest.mark.slow
@pytest.mark.parametrize("steps_per_execution", [1, 3])
@pytest.mark.parametrize(("batch_size", "count"), [(16, 0), (64, 2)])
@pytest.mark.parametrize("method", ["fit", "evaluate"])
def test_so_does_one_in_training_or_evaluation(method, batch_size, count, steps_per_execution):
    model = compiled(True, steps_per_execution=steps_per_execution)
    size = batch_size * (1 if method == "fit" else 2)
    x = models.normal(4 * size + 2, 32)
    getattr(model, method)(x, x, size, verbose=0)
    assert count_of(model) == f"{count} of 2"


@pytest.mark.slow
def test_the_summary_follows_calls_that_are_not_traced_again():
    model, x = compiled(True), models.normal(260, 32)
    for batch_size, count in [(128, 2), (32, 0)] * 2:
        y = model.predict(x, batch_size, verbose=0)
        assert set(are_rounded(model, x, y)) == {bool(count)} and count_of(model) == f"{count} of 2"
    model.fit(x, x, 64, validation_data=(x, x), validation_batch_size=16, verbose=0)
    assert count_of(model) == "2 of 2"


def test_without_xla_a_request_of_a_new_size_is_not_compiled():
    model = compiled(False, products="all")

    def is_compiled(size):
        x = models.normal(size, 32)
        ops = tools.executed_ops(lambda: [model.predict_on_batch(x) for _ in range(2)])
        assert are_rounded(model, x, model.predict_on_batch(x)).all()
        return "_XlaRun" in ops

    assert [is_compiled(size) for size in (8, 3, 5, 20)] == [True, False, False, False]


@pytest.mark.parametrize(
    ("xla", "batch_size", "line"),
    [
        (True, 64, "autocast: 2 of 2 products run in float16.\n"),
        (True, 8, "gain in training on batches of 8. Try larger batches"),
        (False, 64, "Try `jit_compile=True`, larger batches"),
    ],
)
def test_a_verbose_fit_says_what_runs_in_float16(xla, batch_size, line, capsys):
    model, x = compiled(xla), models.normal(64, 32)
    model.fit(x, x, batch_size, verbose=0)
    assert not capsys.readouterr().out
    model.fit(x, x, batch_size, epochs=2, verbose=2)
    printed = capsys.readouterr().out
    assert line in printed and printed.count("autocast: ") == 1


@pytest.mark.parametrize(
    ("products", "has_callbacks", "reads"), [("all", False, 1), ("all", True, 1), ("gpu", False, 0)]
)
def test_a_step_s_verdict_and_counters_are_one_read(products, has_callbacks, reads, monkeypatch):
    """Each is a copy from the device. Keras reads the loss in another way."""
    model, x = compiled(False, products=products), models.normal(8, 32)
    callbacks = [tf_mixed.LossScaleMonitor(), tf_mixed.OverflowGuard()] * has_callbacks
    tensor, found, counts = type(tf.constant(0)), [], []
    read = tensor._numpy
    monkeypatch.setattr(tensor, "_numpy", lambda self: found.append(self) or read(self))
    note = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda *_, **__: counts.append(len(found))
    )
    data = tf.data.Dataset.from_tensors((x, x)).repeat(8)
    model.fit(data, shuffle=False, callbacks=[*callbacks, note], verbose=0)
    assert set(np.diff(counts)[3:]) == {reads}


def test_products_of_like_shapes_keep_their_own_choices():
    few, many = keras.Input((16,)), keras.Input((20, 16))
    shared, flat = layers.Dense(16), keras.ops.reshape(many, (-1, 16))
    y = shared(few) + keras.ops.mean(keras.ops.reshape(shared(flat), (-1, 20, 16)), 1)
    model = tf_mixed.autocast(keras.Model([few, many], y), products="gpu", check=False)
    model.compile("sgd", "mse", jit_compile=True)
    model.predict([models.normal(20, 16), models.normal(20, 20, 16)], 8, verbose=0)
    assert count_of(model) == "1 of 2"


def test_following_the_advice_changes_the_choice():
    model, x = compiled(False), models.normal(126, 32)
    for xla, batch_size, count in [(False, 63, 0), (True, 32, 0), (True, 63, 2)]:
        if xla != model.jit_compile:
            model.compile("sgd", "mse", jit_compile=xla)
        model.fit(x, x, batch_size, verbose=0)
        assert count_of(model) == f"{count} of 2"


def test_saying_so_does_not_run_the_model_s_code_again():
    def calls(verbose):
        seen = []
        model = keras.Sequential([layers.Dense(4), layers.Lambda(lambda x: seen.append(1) or x)])
        tf_mixed.autocast(model).compile("sgd", "mse")
        model.fit(np.eye(4), np.eye(4), verbose=verbose)
        return len(seen)

    assert calls(2) == calls(0)
