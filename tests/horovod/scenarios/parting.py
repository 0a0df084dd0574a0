"""Scenarios in which ranks could silently part, or wait for each other for ever."""

import contextlib
import warnings

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import tf_mixed
import tf_mixed.horovod as hvd
from tests.helpers import tools
from tests.helpers.horovod.common import (
    SHARD,
    assert_identical,
    assert_like_one_process,
    data,
    fit,
    make,
    scenario,
    sgd,
)
from tf_mixed.fit import hooks


def compiled(kind="functional", seed=None, **how):
    model = make(kind, "float32", seed)
    model.compile(hvd.DistributedOptimizer(sgd()), "mse", **{"jit_compile": False, **how})
    return model


def batches(steps, is_length_known=True):
    dataset = tf.data.Dataset.from_tensor_slices(data(hvd.rank(), steps=16)).batch(SHARD)
    return dataset.take(steps) if is_length_known else dataset.take(steps).filter(lambda *_: True)


def fit_batches(model, dataset, *callbacks, **arguments):
    callbacks = [*callbacks, hvd.callbacks.BroadcastGlobalVariablesCallback(0)]
    return model.fit(dataset, shuffle=False, verbose=0, callbacks=callbacks, **arguments)


def warns_on(ranks, match):
    return (
        pytest.warns(UserWarning, match=match) if hvd.rank() in ranks else contextlib.nullcontext()
    )


@scenario
def early_stopping_restores_one_epoch_for_all(folder):
    model = compiled()
    for having, best_epochs in (([0], [0, 0]), ([1], [0, 0]), ([0, 1], [1, 0])):
        best = best_epochs[min(hvd.rank(), 1)]
        score = keras.callbacks.LambdaCallback(
            on_epoch_end=lambda epoch, logs, best=best: logs.update(score=abs(epoch - best))
        )
        stop = keras.callbacks.EarlyStopping("score", 0, 2, mode="min", restore_best_weights=True)
        callbacks = [hvd.callbacks.BroadcastGlobalVariablesCallback(0), score]
        callbacks += [stop] * (hvd.rank() in having)
        with pytest.warns(UserWarning, match=f"all have taken those of rank {having[0]}"):
            model.fit(*data(hvd.rank()), SHARD, 9, 0, callbacks)
        tools.assert_same(model.get_weights(), hvd.broadcast_object(stop.best_weights, having[0]))


@scenario
def an_empty_shard_is_named(folder):
    model, last = compiled(), hvd.size() - 1
    for dataset in (batches(0 if hvd.rank() == last else 2, known) for known in (True, False)):
        with pytest.raises(ValueError, match=rf"no batch to train on for ranks \[{last}\]"):
            fit_batches(model, dataset)
    fit_batches(model, batches(2))
    assert_identical(model)


@scenario
def a_fit_without_steps_still_broadcasts(folder):
    model = compiled()
    if hvd.rank() == 0:
        model.optimizer.build(model.trainable_variables)
        model.optimizer.iterations.assign(7)
    fit(model, *data(hvd.rank()), epochs=0, initial_epoch=1)
    assert_identical(model)


@scenario
def dropout_masks_stay_different(folder):
    keras.utils.set_random_seed(hvd.rank())
    model = keras.Sequential([keras.Input((3,)), layers.Dense(64), layers.Dropout(0.5)])
    hvd.broadcast_variables(model.variables, 0)
    hvd.assert_in_sync(model.weights)
    masks = hvd.allgather(tf.cast(model(tf.ones((1, 3)), training=True) == 0, tf.int32)).numpy()
    assert len(np.unique(masks, axis=0)) == hvd.size()


@scenario
def a_rate_or_an_epoch_set_on_one_rank_is_named(folder):
    model = compiled()
    halve = keras.callbacks.LearningRateScheduler(lambda epoch, _: 0.1 / (1 + epoch))
    with pytest.raises(RuntimeError, match=r"rate is 0\.1 on rank 0 and 0\.05 on rank 1"):
        fit(model, *data(hvd.rank()), [halve] * (hvd.rank() == 1), epochs=2)
    with pytest.raises(ValueError, match=r"0 on rank 0, 2 on rank 1.*`initial_epoch`"):
        fit(model, *data(hvd.rank()), epochs=3, initial_epoch=2 * (hvd.rank() == 1))
    with pytest.warns(UserWarning, match="2 on rank 0, 0 on rank 1.*stop with the first rank"):
        fit(model, *data(hvd.rank()), epochs=3, initial_epoch=2 * (hvd.rank() == 0))
    assert_identical(model)


@scenario
def uneven_data_without_the_callback(folder):
    model = compiled(seed=0)
    with warns_on(range(1, hvd.size()), "ran out of data"):
        model.fit(batches(3 if hvd.rank() else 2), shuffle=False, verbose=0)
    joined = [array[: 2 * SHARD * hvd.size()] for array in data(steps=16)]
    assert_like_one_process(model, "functional", sgd(), joined, tolerance=1e-6)
    model.set_weights([weight + hvd.rank() for weight in model.get_weights()])
    model.fit(batches(2), shuffle=False, verbose=0)
    assert_identical(model)


@scenario
def uneven_data_over_two_epochs(folder):
    for at_once, is_length_known in ((1, False), (4, True)):
        model = compiled(steps_per_execution=at_once, jit_compile=at_once > 1)
        dataset = batches(14 if hvd.rank() else 11, is_length_known)
        with warns_on(range(1, hvd.size()), "ran out of data"):
            fit_batches(model, dataset, epochs=2)
        joined = [np.tile(a[: 11 * SHARD * hvd.size()], (2, 1)) for a in data(steps=16)]
        assert_like_one_process(model, "functional", sgd(), joined, tolerance=1e-5)


@scenario
def a_stop_in_mid_epoch_ends_all_after_that_step(folder):
    for at_once, stopping in ((1, [1]), (2, [0]), (2, range(hvd.size()))):
        keras.utils.set_random_seed(hvd.rank())
        stack = [layers.Dense(4), layers.BatchNormalization(), layers.Dropout(0.5), layers.Dense(1)]
        model = keras.Sequential([keras.Input((3,)), *stack])
        optimizer = hvd.DistributedOptimizer(tf_mixed.DynamicLossScaleOptimizer(sgd()))
        model.compile(optimizer, "mse", jit_compile=at_once == 1, steps_per_execution=at_once)
        seen = []

        def everything(model=model):
            return tools.values(
                [*model.variables, *model.metrics_variables, *model.optimizer.variables]
            )

        def stop(batch, logs, model=model, stopping=stopping, seen=seen):
            seen.append(everything())
            model.stop_training = batch == 3 and hvd.rank() in stopping

        callbacks = [keras.callbacks.LambdaCallback(on_train_batch_end=stop)]
        callbacks += [tf_mixed.OverflowGuard()] * (at_once == 2)
        history = fit_batches(model, batches(9), *callbacks, epochs=2).history
        assert len(history["loss"]) == 1 and len(seen) == 4 // at_once
        assert optimizer.iterations.numpy() == 4
        tools.assert_same(everything(), seen[-1])


@scenario
def data_that_ends_before_steps_per_epoch(folder):
    model = compiled()
    decay = hvd.callbacks.LearningRateScheduleCallback(0.1, 0.5, staircase=False)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*ran out of data")
        fit_batches(model, batches(9 if hvd.rank() else 6), decay, steps_per_epoch=4, epochs=3)
    assert model.optimizer.iterations.numpy() == 4 + 2 + 4
    assert_identical(model)


@scenario
def a_callback_that_trains_on_a_batch_of_its_own(folder):
    model, (x, y) = compiled(steps_per_execution=2), data(hvd.rank(), steps=16)

    def train(batch, logs):
        if batch == 1:
            model.train_on_batch(x[-SHARD:], y[-SHARD:])

    fit_batches(model, batches(4), keras.callbacks.LambdaCallback(on_train_batch_end=train))
    steps = [a.reshape(16, -1, a.shape[-1])[[0, 1, 15, 2, 3]] for a in data(steps=16)]
    joined = [a.reshape(-1, a.shape[-1]) for a in steps]
    assert_like_one_process(model, "functional", sgd(), joined, tolerance=1e-6)


@scenario
def a_fit_that_cannot_be_hooked_says_so(folder):
    model, keras_fit = compiled(seed=0), keras.Model.fit.__wrapped__  # as a subclass's copy of it
    with pytest.warns(UserWarning, match="could not attach.*will hang.*BroadcastGlobalVariables"):
        keras_fit(model, batches(2), shuffle=False, verbose=0)

    # Its advice holds.
    model, callbacks = compiled(), [hvd.callbacks.BroadcastGlobalVariablesCallback(0)]
    with warns_on(range(1, hvd.size()), "ran out of data"):
        keras_fit(model, batches(2 + hvd.rank()), shuffle=False, verbose=0, callbacks=callbacks)
    assert_identical(model)


@scenario
def loops_of_the_user_s_own(folder):
    model, (x, y) = compiled(seed=0), data(hvd.rank(), steps=1)
    logging = keras.callbacks.CallbackList([], True, model=model)  # one rank's list holds no vote
    if hvd.rank() == 0:
        logging.on_train_begin()
    model.train_on_batch(x, y)
    if hvd.rank() == 0:
        logging.on_train_end()

    (callback := hvd.callbacks.BroadcastGlobalVariablesCallback(0)).set_model(model)
    callback.on_train_begin()
    callback.on_epoch_begin(0)
    model.train_on_batch(x, y)
    callback.on_epoch_end(0)
    callback.on_train_end()
    model.train_on_batch(x, y)

    failing = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        model.fit(batches(1), shuffle=False, verbose=0, callbacks=[failing])
    model.train_on_batch(x, y)
    assert model.optimizer.iterations.numpy() == 5
    assert_identical(model)


@scenario
def the_vote_outlives_a_compile_on_one_rank(folder):
    model = compiled()

    def recompile(epoch, logs):
        model.compile(model.optimizer, "mse", jit_compile=False)
        model.make_train_function()

    callbacks = [keras.callbacks.LambdaCallback(on_epoch_end=recompile)] * (hvd.rank() == 0)
    broadcast = keras.callbacks.CallbackList([hvd.callbacks.BroadcastGlobalVariablesCallback(0)])
    with warns_on(range(1, hvd.size()), "ran out of data"):
        dataset = batches(2 + hvd.rank())
        model.fit(dataset, epochs=2, shuffle=False, verbose=0, callbacks=[broadcast, *callbacks])
    assert model.optimizer.iterations.numpy() == 4
    assert_identical(model)


@scenario
def a_tape_s_second_fit_is_like_its_first(folder):
    class Taped(keras.Sequential):
        def train_step(self, batch):
            with hvd.DistributedGradientTape(tf.GradientTape()) as tape:
                loss = self.optimizer.scale_loss(self.compute_loss(*batch, self(batch[0])))
            weights = self.trainable_weights
            self.optimizer.apply(tape.gradient(loss, weights), weights)
            return {}

    model = Taped([keras.Input((3,)), layers.Dense(1, kernel_initializer="ones")])
    model.compile(tools.Dynamic(sgd(), 8.0), "mse", jit_compile=False)
    model.fit(batches(1), shuffle=False, verbose=0)
    clients = []  # a rank that joins later would have no voter, and the others must not wait for it
    asking = keras.callbacks.LambdaCallback(lambda *_: clients.extend(hooks.clients_of(model)))
    model.fit(batches(1), shuffle=False, verbose=0, callbacks=[asking])
    assert not clients
    assert_identical(model)
