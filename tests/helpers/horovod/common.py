"""What the scenarios share. All of it runs on a rank."""

import keras
import numpy as np
from keras import layers

import tf_mixed.horovod as hvd
from benchmarks.zoo import models
from tests.helpers import tools

SHARD, STEPS = 4, 4


class Unbuilt(keras.Model):
    def __init__(self):
        super().__init__()
        self.hidden, self.head = layers.Dense(4, "tanh"), layers.Dense(1)

    def call(self, x):
        return self.head(self.hidden(x))


def make(kind="functional", policy="mixed_float16", seed=None):
    """A model whose weights differ from rank to rank."""
    keras.utils.set_random_seed(hvd.rank() if seed is None else seed)
    keras.mixed_precision.set_global_policy(policy)
    model = inputs = Unbuilt() if kind == "unbuilt" else keras.Input((3,))
    if kind != "unbuilt":
        hidden = layers.Dense(4, "tanh", use_bias=False)(inputs)
        if kind == "sparse":
            hidden = layers.Flatten()(layers.Embedding(9, 2)(keras.ops.abs(inputs)))
        elif kind == "batch norm":
            hidden = hvd.SyncBatchNormalization(momentum=0.5)(hidden)
        elif kind == "plain batch norm":
            hidden = layers.BatchNormalization(momentum=0.5)(hidden)
        model = keras.Model(inputs, layers.Dense(1)(hidden))
    keras.mixed_precision.set_global_policy("float32")
    return model


def data(rank=None, bad_step=None, steps=STEPS):
    """One rank's shard, or with no `rank` the joined batches. The last rank has the bad step."""
    x = models.normal(steps, hvd.size(), SHARD, 3)
    y = x.sum(-1, keepdims=True) / 4
    if bad_step is not None:
        y[bad_step, -1, 0] = np.nan
    shard = slice(None) if rank is None else rank
    return x[:, shard].reshape(-1, 3), y[:, shard].reshape(-1, 1)


def fit(model, x, y, callbacks=(), **arguments):
    callbacks = [*callbacks, hvd.callbacks.BroadcastGlobalVariablesCallback(0)]
    return model.fit(x, y, SHARD, shuffle=False, verbose=0, callbacks=callbacks, **arguments)


def assert_identical(model):
    state = tools.values([*model.weights, *model.optimizer.variables])
    tools.assert_same(state, hvd.broadcast_object(state, 0))
    assert model.optimizer.iterations.numpy() > 0  # the broadcast alone makes untrained ranks equal


def assert_like_one_process(model, kind, optimizer, joined, batch_size=None, tolerance=4e-3):
    assert_identical(model)
    if hvd.rank() == 0:
        alone = make(kind, "float32")
        alone.compile(optimizer, "mse", run_eagerly=True)
        alone.fit(*joined, batch_size or SHARD * hvd.size(), shuffle=False, verbose=0)
        for ours, expected in zip(model.get_weights(), alone.get_weights(), strict=True):
            tools.assert_close(ours, expected, atol=tolerance)


def sgd():
    return keras.optimizers.SGD(0.1, momentum=0.5)


def without(joined, *steps):
    """The joined batches, less some steps."""
    size = SHARD * hvd.size()
    return [
        np.delete(a.reshape(-1, size, a.shape[-1]), steps, 0).reshape(-1, a.shape[-1])
        for a in joined
    ]


SCENARIOS = {}


def scenario(function):
    SCENARIOS[function.__name__] = function
    return function


def trained(kind, optimizer, bad_step=None, callbacks=(), policy="mixed_float16", **how):
    model = make(kind, policy)
    model.compile(optimizer, "mse", **how)
    assert model.optimizer is optimizer
    fit(model, *data(hvd.rank(), bad_step), callbacks)
    return model
