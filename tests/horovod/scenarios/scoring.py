"""Scenarios of a job whose shards are unlike: its scores, its model and its resume must be true."""

import gc

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops

import tf_mixed.horovod as hvd
from benchmarks.zoo import models
from tests.helpers import tools
from tests.helpers.horovod.common import SHARD, assert_identical, data, fit, make, scenario, sgd
from tf_mixed.compare import probe
from tf_mixed.sync_batch_norm import collective_name


class Largest(keras.Metric):
    """Its result would not change if its state were doubled, as that of a ratio of sums."""

    def __init__(self):
        super().__init__(name="largest")
        self.value, self.unit = self.add_variable((), "zeros"), self.add_variable((), "zeros")

    def update_state(self, y, prediction, sample_weight=None):
        self.value.assign(ops.maximum(self.value, ops.max(y)))
        self.unit.assign(ops.maximum(self.unit, 1))

    def result(self):
        return ops.divide_no_nan(self.value, self.unit)


class Renaming(keras.Sequential):
    def test_step(self, data):
        return {f"my_{name}": value for name, value in super().test_step(data).items()}


class Bias(keras.Metric):
    def __init__(self):
        super().__init__(name="bias")
        self.sums = self.add_variable((2,), "zeros")

    def update_state(self, y, prediction, sample_weight=None):
        self.sums.assign_add(ops.stack([ops.sum(prediction), ops.sum(y)]))

    def result(self):
        return self.sums[0] / self.sums[1]


def scored(*metrics, wrap=hvd.DistributedOptimizer):
    model = make(policy="float32", seed=0)
    metrics = metrics or (keras.metrics.RootMeanSquaredError(), keras.metrics.R2Score(), Bias())
    model.compile(wrap(keras.optimizers.SGD(0.0)), "mse", metrics=list(metrics), run_eagerly=True)
    return model


def distributed(*stack):
    model = keras.Sequential([keras.Input((3,)), *stack, layers.Dense(1)])
    model.compile(hvd.DistributedOptimizer(sgd()), "mse", jit_compile=False)
    return model


@scenario
def scores_are_those_of_all_the_data(folder):
    x, y = models.normal(4 + 12 * hvd.size(), 3), np.arange(4.0 + 12 * hvd.size())[:, None]
    ends = np.cumsum([0, 4, *[12] * (hvd.size() - 1)])
    own, used = slice(*ends[hvd.rank() :][:2]), slice(ends[-1])
    train = slice(SHARD * hvd.rank(), SHARD * (hvd.rank() + 1))
    alone, model = scored(wrap=lambda o: o), scored()
    exact, of_training = (
        alone.evaluate(x[rows], y[rows], verbose=0, return_dict=True)
        for rows in (used, slice(SHARD * hvd.size()))
    )
    callbacks = [hvd.callbacks.MetricAverageCallback()]
    history = fit(model, x[train], y[train], callbacks, validation_data=(x[own], y[own])).history
    expected = of_training | {f"val_{name}": value for name, value in exact.items()}
    assert {name: values[0] for name, values in history.items()} == pytest.approx(expected, 1e-4)
    found = model.evaluate(x[own], y[own], 5, 0, callbacks=callbacks, return_dict=True)
    assert found == pytest.approx(exact, 1e-4)
    assert model.evaluate(x[own], y[own], verbose=0)[0] != pytest.approx(exact["loss"], 0.01)
    renaming = Renaming([model])
    renaming.compile(loss="mse", metrics=["root_mean_squared_error"], run_eagerly=True)
    listed = keras.callbacks.CallbackList([hvd.callbacks.MetricAverageCallback()], model=renaming)
    found = renaming.evaluate(x[own], y[own], callbacks=listed, return_dict=True)
    assert len(found) == 2 and found == pytest.approx({n: exact[n[3:]] for n in found}, 1e-4)

    with pytest.warns(UserWarning, match="'largest' cannot be combined"):
        loss, largest = scored(Largest()).evaluate(x[own], y[own], verbose=0, callbacks=callbacks)
    assert (loss, largest) == pytest.approx((exact["loss"], np.mean(ends[1:] - 1)), 1e-4)


@scenario
def each_rank_adapts_to_its_own_shard(folder):
    x, y = data(hvd.rank())
    for share in (
        lambda: fit(model, x, y),
        lambda: hvd.broadcast_variables(model.variables, 0),
        tf.function(lambda: hvd.broadcast_variables(model.variables, 0), autograph=False),
    ):
        (norm := layers.Normalization()).adapt(x + hvd.rank())
        predict = tf.function(model := distributed(norm))
        predict(tf.ones((1, 3)))
        share()
        answers = hvd.allgather(predict(tf.ones((1, 3)))).numpy()
        tools.assert_same(answers, answers[[0] * hvd.size()])


@scenario
def a_broadcast_of_statistics_retraces_only_their_users(folder):
    (norm := layers.Normalization()).adapt(np.float32([[0], [2]]))
    normalize, unrelated = tf.function(norm), tf.function(lambda: tf.random.normal([], seed=1))
    gc.freeze()
    for shift in (0, 4):  # the first broadcast changes nothing
        before = normalize(tf.ones((1, 1))), unrelated()
        with probe.in_float32(norm):  # as `diagnose` does
            norm(tf.ones((1, 1)))
        if shift and hvd.rank() == 0:
            norm.adapt_mean.assign_add([shift])
        hvd.broadcast_variables(norm.variables, 0)
        assert normalize(tf.ones((1, 1))) == -shift and unrelated() != before[1]
    assert unrelated.experimental_get_tracing_count() == 1 and gc.get_freeze_count()


@scenario
def other_state_outside_variables_is_named(folder):
    x, y = data(hvd.rank())
    own = np.float32(1 + hvd.rank() / 50)
    for layer in (
        layers.Rescaling(float(own), name="own"),
        layers.Normalization(mean=own, variance=1.0, name="own"),
        layers.Lambda(lambda x: x * own, name="own"),
        layers.Lambda(lambda x: x * 1e3 + (1e5 + 20 * hvd.rank()), name="own"),
    ):
        with pytest.raises(ValueError, match=r"differs between them, in '\w*/?own'"):
            fit(distributed(layers.Dense(3), layer), x, y)
    noisy = layers.Lambda(lambda x: x + tf.random.normal(tf.shape(x)))
    with pytest.raises(ValueError, match=r"differs between them, in '\w*/?own'"):
        zero = layers.Dense(3, kernel_initializer="zeros")
        fit(distributed(noisy, zero, layers.Lambda(lambda x: x * own, name="own")), x, y)
    assert not zero.kernel.numpy().any()


@scenario
def ranks_may_differ_in_noise_in_state_and_after_a_collective(folder):
    (x, y), draws = data(hvd.rank(), steps=1), np.random.default_rng(hvd.rank())
    for function in (
        lambda x: x + tf.random.normal(tf.shape(x)),
        lambda x: x + tf.cast(tf.random.categorical(x, 3), "float32"),
        lambda x: x * draws.random(),
        lambda x: hvd.allgather(x)[hvd.rank() :: hvd.size()],
    ):
        model = distributed(layers.Dropout(0.5, seed=hvd.rank()), layers.Lambda(function, (3,)))
        fit(model, x, y)
        assert_identical(model)
    inputs = keras.Input(batch_shape=(SHARD, 3, 1))
    model = keras.Model(inputs, layers.SimpleRNN(1, stateful=True)(inputs))
    model.compile(hvd.DistributedOptimizer(sgd()), "mse", run_eagerly=True)
    model(x[..., None])
    fit(model, x[..., None], y)
    assert_identical(model)


@scenario
def a_backup_resumes_on_all_ranks(folder):
    def run(place, ranks, fails=False):
        model = make(policy="float32")
        model.compile(hvd.DistributedOptimizer(sgd()), "mse", jit_compile=False)
        callbacks = [hvd.callbacks.LearningRateWarmupCallback(0.1, 4)]
        if hvd.rank() in ranks:
            callbacks += [keras.callbacks.BackupAndRestore(folder / place)]
            best = folder / f"{place}.weights.h5"
            callbacks += [keras.callbacks.ModelCheckpoint(best, save_weights_only=True)]
        callbacks += [keras.callbacks.LambdaCallback(lambda epoch, _: 1 / (epoch - 2))] * fails
        return model, fit(model, *data(hvd.rank()), callbacks, epochs=3).epoch

    whole, _ = run("whole", [])
    for place, ranks in (("one", [0]), ("all", range(hvd.size()))):
        with pytest.raises(ZeroDivisionError):
            run(place, ranks, fails=True)
        hvd.allgather_object(None)
        model, epochs = run(place, ranks)
        assert epochs == [2]
        tools.assert_close(model.get_weights()[0], whole.get_weights()[0], atol=1e-6)
        assert_identical(model)
        assert not (folder / place).exists() and not list(folder.glob(".tf_mixed*"))
    with pytest.raises(ZeroDivisionError):
        run("other", [1], fails=True)
    with pytest.raises(ValueError, match=r"Rank 1 has restored.*root_rank=1"):
        run("other", [1])


@scenario
def a_function_gives_the_learning_rate(folder):
    model = make(policy="float32")
    optimizer = hvd.DistributedOptimizer(keras.optimizers.SGD(lambda: 0.1))
    model.compile(optimizer, "mse", run_eagerly=True)
    fit(model, *data(hvd.rank(), steps=1))
    assert_identical(model)


@scenario
def a_synchronized_norm_is_loaded_again_on_one_rank(folder):
    model, (x, y) = make("batch norm", "float32"), data(hvd.rank())
    model.compile(hvd.DistributedOptimizer(sgd()), "mse", jit_compile=False)
    fit(model, x, y)
    if hvd.rank() == 0:
        model.save(folder / "again.keras")
        model = hvd.load_model(folder / "again.keras")
    fit(model, x, y)
    assert_identical(model)
    if hvd.rank() == 0:
        model = keras.saving.load_model(folder / "again.keras", compile=False)
    model(x, training=True)
    if hvd.rank() == 0:
        model = make("batch norm", "float32")
    hvd.broadcast_variables(model.trainable_variables, 0)
    tools.assert_same(*hvd.allgather_object(model(data(0)[0], training=True).numpy())[:2])


@scenario
def synchronized_norms_of_two_models_keep_names_of_their_own(folder):
    first, second = (distributed(hvd.SyncBatchNormalization()) for _ in range(2))
    for model in (first, second):
        hvd.broadcast_variables(model.variables, 0)
    names = [collective_name(model.layers[0]) for model in (first, second)]
    both = distributed(first, layers.Dense(3), second)
    fit(both, *data(hvd.rank(), steps=1))
    both.make_train_function()
    assert names == [collective_name(model.layers[0]) for model in (first, second)]
    assert names[0] != names[1]
