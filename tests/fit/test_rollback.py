"""A skipped step leaves the model's state as it was, and only what a step writes is kept."""

import keras
import numpy as np
import tensorflow as tf
from keras import layers

from benchmarks.zoo import models
from tests.helpers import tools
from tf_mixed.fit import rollback
from tf_mixed.graph import effects
from tf_mixed.optimizers.base import skips_of

X, Y = models.normal(8, 16), models.normal(8, 16)


class Centre(layers.Layer):
    """It keeps running means in a frozen weight, and in a variable that Keras does not track."""

    def __init__(self):
        super().__init__(trainable=False)
        self.tracked = self.add_weight((), "zeros")
        self.untracked = tf.Variable(0.0, trainable=False)

    def call(self, x):
        for variable in (self.tracked, self.untracked):
            variable.assign_add(tf.cast(tf.reduce_mean(x), tf.float32))
        return x


def test_a_layer_s_own_state():
    model = keras.Sequential([keras.Input((16,)), layers.Dense(16), centre := Centre()])
    model.compile(tools.Dynamic(keras.optimizers.SGD()), "mse")
    model.train_on_batch(X, Y)
    before = tools.values([centre.tracked, centre.untracked])
    assert all(before) and np.isnan(model.train_on_batch(X * np.nan, Y))
    tools.assert_same(tools.values([centre.tracked, centre.untracked]), before)


def test_a_frozen_int8_kernel_is_not_rewritten():
    frozen, norm = layers.Dense(16), layers.BatchNormalization()
    model = keras.Sequential([keras.Input((16,)), frozen, norm])
    frozen.quantize("int8")
    model.compile(optimizer := tools.Dynamic(keras.optimizers.SGD()), "mse")
    step = tf.function(rollback.around(model.train_step, model, skips_of([optimizer])))
    graph = step.get_concrete_function((X, Y)).graph
    written = [handle for handle, _ in effects.written_variables(graph, rollback.REFUSES_ITSELF)]
    names = [w.name for w in model.weights if any(w.handle is handle for handle in written)]
    assert names == ["moving_mean", "moving_variance"]


def test_several_steps_with_a_none_and_state_and_logs_of_changing_shapes():
    class Remembering(keras.Sequential):
        def train_step(self, data):
            self.latest.assign(data[0][:, 0])
            return super().train_step(data) | {"each": data[0][:, 0]}

    model = Remembering([keras.Input((16,)), layers.Dense(16)])
    model.latest = tf.Variable([0.0], shape=[None], trainable=False)
    optimizer = tools.Dynamic(keras.optimizers.SGD())
    model.compile(optimizer, "mse", jit_compile=False, steps_per_execution=4)
    x = np.concatenate([X[:6], X[6:] * np.nan])
    batches = tf.data.Dataset.from_tensor_slices((x, Y)).batch(3).map(lambda x, y: (x, y, None))
    model.fit(batches, verbose=0, shuffle=False)
    tools.assert_same([model.latest.numpy()], [X[3:6, 0]])
