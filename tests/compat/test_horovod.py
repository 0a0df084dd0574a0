"""The adapters that only `tf_mixed.horovod` needs still have their effects."""

import keras
import numpy as np
import tensorflow as tf
from keras import layers

from tf_mixed.compat import keras_models
from tf_mixed.horovod import collectives, layer_state, scores, sharing
from tf_mixed.horovod import optimizer as distributing
from tf_mixed.horovod.callbacks import learning_rate, resuming

X = np.ones((2, 3), "float32")


def test_the_velocities_of_an_optimizer():
    for optimizer in (keras.optimizers.SGD(momentum=0.5), keras.optimizers.RMSprop(momentum=0.5)):
        optimizer.apply([tf.constant(1.0)], [variable := keras.Variable(0.0)])
        (velocity,) = learning_rate.velocities_of(optimizer)
        assert abs(velocity.numpy()) == abs(variable.numpy()) > 0
    assert learning_rate.velocities_of(keras.optimizers.Adam()) == []


def test_what_an_optimizer_keeps_for_a_variable():
    variables = [keras.Variable(np.ones(size, "float32")) for size in (1, 2)]
    optimizer = keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(1.0, 9), use_ema=True)
    optimizer.build(variables)
    assert [slot.shape for slot in sharing.slots_of(optimizer, variables[1])] == [(2,)] * 3
    assert distributing.has_schedule(optimizer) and not distributing.has_schedule(
        keras.optimizers.SGD()
    )
    others = [keras.optimizers.SGD(rate) for rate in (lambda: 0.1, 0.1)]
    assert list(map(resuming.has_settable_rate, [optimizer, *others])) == [False, False, True]


def test_seeds():
    (seed,) = layers.Dropout(0.5).variables
    assert collectives.is_seed(seed) and collectives.is_seed(seed.value)
    assert not collectives.is_seed(keras.Variable(1.0))


def test_what_a_model_knows_of_its_scores_and_its_epoch():
    model, metric = keras.Sequential([layers.Dense(1)]), keras.metrics.MeanAbsoluteError()
    model.compile("sgd", "mse", metrics=[metric], run_eagerly=True)
    model.evaluate(X, X, verbose=0)
    assert scores.single_metrics(model)[1:] == [metric]
    assert keras_models.restored_epoch(model) is None
    keras_models.set_restored_epoch(model, 2)
    assert model.fit(X, X, epochs=3, verbose=0).epoch == [2]
    assert layer_state.vocabulary_of(layers.StringLookup(vocabulary=["a"]))[1:] == ["a"]
