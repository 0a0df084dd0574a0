"""Under `autocast`, a plain optimizer skips bad steps and stays the user's own."""

import contextlib

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import tf_mixed
from benchmarks.zoo import models
from tests.helpers import cases, marks, tools

X, Y = models.normal(32, 16), models.normal(32, 4)
BAD = np.where(np.arange(32)[:, None] == 9, np.nan, X).astype("float32")
CLEAN = np.r_[:8, 16:32]


class Unscaled(keras.Sequential):
    """Its step has no word of a loss scale."""

    def train_step(self, data):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((self(data[0], training=True) - data[1]) ** 2)
        weights = self.trainable_weights
        self.optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights, strict=True))
        return {"loss": loss}


class ByHand(keras.Sequential):
    """Its step puts the optimizer's factor on the gradients itself."""

    def train_step(self, data):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((self(data[0], training=True) - data[1]) ** 2)
        factor, weights = self.optimizer.loss_scale_factor, self.trainable_weights
        self.optimizer.apply([g * factor for g in tape.gradient(loss, weights)], weights)
        return {"loss": loss}


def new(kind=keras.Sequential):
    keras.utils.set_random_seed(0)
    parts = [layers.Dense(16, use_bias=False), layers.BatchNormalization(), layers.Dense(4)]
    return kind([keras.Input((16,)), *parts])


def sgd(**arguments):
    return keras.optimizers.SGD(0.1, 0.5, **arguments)


WAYS = {
    "xla": (keras.Sequential, sgd, {"jit_compile": True}),
    "eager": (keras.Sequential, lambda: sgd(loss_scale_factor=8.0), {"run_eagerly": True}),
    "own step": (Unscaled, sgd, {"jit_compile": False, "steps_per_execution": 3}),
    "factor by hand": (ByHand, lambda: sgd(loss_scale_factor=8.0), {"run_eagerly": True}),
    "mirrored": (keras.Sequential, sgd, {}),
    "stock wrapper": (keras.Sequential, lambda: tools.Stock(sgd()), {}),
    "accumulating": (keras.Sequential, lambda: sgd(gradient_accumulation_steps=3), {}),
    "averaging": (keras.Sequential, lambda: sgd(use_ema=True, ema_momentum=0.5), {}),
}


@pytest.mark.parametrize("way", [*list(WAYS)[:4], *marks.full(list(WAYS)[4:])])
def test_a_batch_with_a_nan_changes_nothing(way, mirrored):
    def fitted(convert, x, y):
        kind, optimizer, how = WAYS[way]
        with mirrored.scope() if way == "mirrored" else contextlib.nullcontext():
            (model := convert(new(kind))).compile(own := optimizer(), "mse", **how)
        config = own.get_config()
        model.fit(x, y, 8, shuffle=False, verbose=0)
        assert model.optimizer is own and own.get_config() == config and "apply" not in vars(own)
        assert own.built
        return [*model.get_weights(), getattr(own, "inner_optimizer", own).iterations.numpy()]

    exact = fitted(lambda model: model, X[CLEAN], Y[CLEAN])
    assert 0 < tools.worst_error(fitted(tf_mixed.autocast, BAD, Y), exact) < 0.005
    if way == "xla":
        assert not tf_mixed.all_finite(fitted(lambda model: model, BAD, Y))


def test_an_epoch_without_an_update_warns():
    (model := tf_mixed.autocast(new(), check=False)).compile("adam", "mse")
    before = model.get_weights()
    with pytest.warns(UserWarning, match="no update: 4 steps were skipped") as caught:
        model.fit(X, Y * np.nan, 8, verbose=0)
    assert "loss scale" not in str(caught[0].message)
    tools.assert_same(model.get_weights(), before)


@pytest.mark.slow
def test_both_optimizers_of_a_gan_skip():
    (model := tf_mixed.autocast(cases.Gan(), check=False)).compile(sgd(), sgd())
    model.fit(BAD, batch_size=8, shuffle=False, verbose=0)
    assert model.for_critic.iterations.numpy() == model.for_generator.iterations.numpy() == 3
    assert tf_mixed.all_finite(model.weights)


@pytest.mark.slow
def test_the_saved_model_opens_with_its_optimizer_without_tf_mixed(tmp_path):
    (model := tf_mixed.autocast(new())).compile("adam", "mse")
    monitor = tf_mixed.LossScaleMonitor()
    logs = model.fit(BAD, Y, 8, shuffle=False, verbose=0, callbacks=[monitor]).history
    assert logs["loss_scale"] == logs["skipped_steps"] == [1] and "retaken_steps" in logs
    model.save(tmp_path / "a.keras")
    script = (
        "import sys, keras, numpy; sys.modules['tf_mixed'] = None\n"
        "optimizer = keras.saving.load_model(sys.argv[1] + '/a.keras').optimizer\n"
        "assert type(optimizer) is keras.optimizers.Adam\n"
        "numpy.savez(sys.argv[1] + '/a.npz', *optimizer.variables)"
    )
    done = tools.run_python("-c", script, tmp_path)
    assert done.returncode == 0, done.stderr
    tools.assert_same(
        [*np.load(tmp_path / "a.npz").values()], tools.values(model.optimizer.variables)
    )


def test_turning_autocast_off_gives_keras_its_own_step_back():
    (model := tf_mixed.autocast(new(), check=False)).compile(sgd(), "mse", run_eagerly=True)
    model.train_on_batch(BAD, Y)
    assert tf_mixed.all_finite(model.weights)
    tf_mixed.autocast(model, dtype="float32").train_on_batch(BAD, Y)
    assert not tf_mixed.all_finite(model.weights)


@pytest.mark.slow
def test_a_step_that_calls_the_optimizer_of_a_model_inside():
    class Outer(keras.Model):
        def train_step(self, data):
            return self.inner.train_step(data)

    model = Outer()
    model.inner = new(Unscaled)
    model.inner.compile(sgd())
    tf_mixed.autocast(model).compile(optimizer=None)
    model.fit(BAD, Y, 8, shuffle=False, verbose=0)
    assert model.inner.optimizer.iterations.numpy() == 3 and tf_mixed.all_finite(model.weights)
