import contextlib

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import tf_mixed
from benchmarks.zoo import models
from tests.helpers import tools

X, Y = models.normal(32, 8), models.labels(32)


def compiled(middle, wrapper=tools.Dynamic, **how):
    model = tools.build(
        lambda: models.classifier(X, lambda x: middle()(layers.Dense(4, name="first")(x)))
    )[0]
    model.compile(
        wrapper(keras.optimizers.SGD(), 64.0), **models.CLASSIFY, metrics=["accuracy"], **how
    )
    return model


@pytest.mark.parametrize("how", ["graph", "xla", "eager", "mirrored"])
def test_a_skipped_step_leaves_no_trace(how, mirrored):
    def run(x, y, callbacks):
        settings = {
            "xla": {"jit_compile": True, "steps_per_execution": 3},
            "eager": {"run_eagerly": True},
        }
        with mirrored.scope() if how == "mirrored" else contextlib.nullcontext():
            model = compiled(layers.BatchNormalization, tools.Fixed, **settings.get(how, {}))
        history = model.fit(x, y, 8, shuffle=False, verbose=0, callbacks=callbacks).history
        assert model.optimizer.iterations.numpy() == 2
        return [*model.get_weights(), history["loss"], history["accuracy"]]

    bad = X.copy()
    bad[[7, 31], 0] = 1e5
    clean = run(X[8:24], Y[8:24], [])
    for guarded, expected in zip(run(bad, Y, [tf_mixed.OverflowGuard()]), clean, strict=True):
        tools.assert_close(guarded, expected, rtol=1e-3, atol=1e-5)
    *weights, loss, _ = run(bad, Y, [])  # without the guard, only the logs show it
    assert tools.worst_error(weights, clean[:-2]) < 0.001 and not np.isfinite(loss)


def loud():
    return layers.Dense(4, name="loud", kernel_initializer=keras.initializers.Constant(6e4))


def root():
    return layers.Lambda(lambda x: tf.sqrt(x - tf.stop_gradient(x)), name="root")


@pytest.mark.parametrize(
    ("middle", "factor", "message"),
    [
        (layers.ReLU, np.nan, "bad input data: the inputs hold NaN"),
        (layers.ReLU, 1e6, "bad input data: the inputs reach .* layer 'first'"),
        (loud, 9, "forward pass, at the output of layer 'loud'"),
        (root, 1, "backward pass, in layer 'root'"),
    ],
)
def test_skips_that_go_on_are_explained_and_stop_the_run(middle, factor, message):
    model, guard = compiled(middle, tools.Adaptive, jit_compile=True), tf_mixed.OverflowGuard()
    before = model.get_weights()
    with pytest.warns(UserWarning, match=message) as caught:
        model.fit(
            np.tile(X * factor, (60, 1)), np.tile(Y, 60), epochs=5, verbose=0, callbacks=[guard]
        )
    assert [text[:16] for text in tools.user_warnings(caught)] == [
        "The last 20 step",
        "The last 100 ste",
    ]
    assert guard.stopped and model.optimizer.skipped_steps.numpy() == 100
    tools.assert_same(model.get_weights(), before)
    losses = model.history.history["loss"]
    assert losses and np.isnan(losses).all()  # not the 0 of an empty mean


def test_a_custom_step_keeps_its_own_logs_and_its_listed_optimizers_count():
    class Custom(keras.Model):
        def train_step(self, data):
            return {"loss": tf.constant(0.5), "other": tf.constant(1.0)}

    model = Custom()
    model.all_optimizers = [tools.Dynamic(keras.optimizers.SGD())]
    model.compile()
    history = model.fit(X, verbose=0, callbacks=[tf_mixed.OverflowGuard()]).history
    assert history["loss"] == [0.5]


@pytest.mark.parametrize(("guard_is_first", "save_freq"), [(True, "epoch"), (False, 2)])
def test_a_stop_keeps_the_backup_from_before_it(guard_is_first, save_freq, tmp_path):
    model, guard = compiled(layers.ReLU), tf_mixed.OverflowGuard(2, 2)
    backup = keras.callbacks.BackupAndRestore(tmp_path / "backup", save_freq)
    factor, saved = tf.Variable(1.0), {}
    data = tf.data.Dataset.from_tensor_slices((X, Y)).batch(8).map(lambda x, y: (x * factor, y))

    def files():
        return {path.name: path.read_bytes() for path in (tmp_path / "backup").iterdir()}

    def go_bad(epoch, logs):
        if epoch == 1:
            saved.update(files())
            factor.assign(np.nan)

    callbacks = [guard, backup][:: 1 if guard_is_first else -1]
    with pytest.warns(UserWarning, match="Training stops"):
        turn = keras.callbacks.LambdaCallback(on_epoch_begin=go_bad)
        model.fit(data, epochs=3, verbose=0, shuffle=False, callbacks=[*callbacks, turn])
    assert guard.stopped and files() == saved != {}

    factor.assign(1.0)
    history = model.fit(data, epochs=3, verbose=0, shuffle=False, callbacks=[backup])
    assert history.epoch[-2:] == [1, 2] and not (tmp_path / "backup").exists()


def test_a_stop_in_the_first_epoch_leaves_a_backup(tmp_path):
    callbacks = [keras.callbacks.BackupAndRestore(tmp_path / "a"), tf_mixed.OverflowGuard(1, 1)]
    with pytest.warns(UserWarning, match="Training stops"):
        compiled(layers.ReLU).fit(X * np.nan, Y, verbose=0, callbacks=callbacks)
    assert (tmp_path / "a" / "latest.weights.h5").exists()


@pytest.mark.parametrize("is_built", [False, True])
def test_an_eager_model_with_late_spare_and_missing_parts(is_built):
    class Odd(keras.Model):
        def __init__(self):
            super().__init__()
            self.late, self.spare, self.head = (
                layers.BatchNormalization(),
                *map(layers.Dense, (1, 1)),
            )

        def call(self, inputs, training=False):
            x = inputs["a"] + (0 * inputs["a"].numpy() if is_built else 0)
            return self.head(self.late(x, training=True) if training or not is_built else x)

    model = Odd()
    model.compile(tools.Dynamic(keras.optimizers.SGD()), "mse", run_eagerly=True)
    batches = (({"a": X, "b": None}, X[:, :1] * factor) for factor in (np.nan, 1))
    with tools.ignoring("`build\\(\\)` was called|.*ran out of data"):
        if is_built:
            model({"a": tf.constant(X), "b": None})
        model.fit(batches, verbose=0, shuffle=False, callbacks=[tf_mixed.OverflowGuard()])
    assert model.optimizer.skipped_steps.numpy() == model.optimizer.iterations.numpy() == 1
    assert model.late.moving_variance.numpy().min() > 0.9
