"""Padding of -1e9 that a model masks harms no real step, wherever it first comes."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops

import tf_mixed
from benchmarks.zoo import models
from tests.helpers import marks, tools
from tests.helpers.cases import Custom
from tf_mixed.graph import walk

X, Y = models.normal(32, 8, 8), models.normal(32, 4)


def padded(x, value=-1e9, start=0):
    x = x.copy()
    x[start:, 5:] = value
    return x


def convolved(self, x, is_real):
    return self.part(x)


def attended(self, x, is_real):
    return self.part(x, x, attention_mask=is_real[:, None, :])


def by_hand(self, x, is_real):
    heads = ops.transpose(ops.reshape(x, (-1, 8, 2, 4)), (0, 2, 1, 3))
    scores = ops.matmul(heads, ops.transpose(heads, (0, 1, 3, 2)))
    scores = ops.where(is_real[:, None, None, :] & is_real[:, None, :, None], scores, -1e9)
    mixed = ops.transpose(ops.matmul(ops.softmax(scores), heads), (0, 2, 1, 3))
    return self.part(ops.reshape(mixed, (-1, 8, 8)))


def running_sum(self, x, is_real):
    return self.part(ops.matmul(np.tril(np.ones((8, 8), "float32")), x))


MIXERS = {
    "convolution": (convolved, lambda: layers.Conv1D(8, 3, padding="causal")),
    "attention": (attended, lambda: layers.MultiHeadAttention(2, 4, use_bias=False)),
    "attention by hand": (by_hand, lambda: layers.Dense(8)),
    "running sum": (running_sum, lambda: layers.Dense(8)),
    "depthwise": (
        lambda self, x, _: self.part(ops.pad(x, [[0, 0], [3, 0], [0, 0]])),
        lambda: layers.DepthwiseConv1D(4),
    ),
}
FIRST_TWO, OTHERS = list(MIXERS)[:2], list(MIXERS)[2:]


def masking(name):
    mix, part = MIXERS[name]

    def masked(self, x):
        is_real = x[..., 0] > -1e3
        return ops.sum(ops.where(is_real[..., None], mix(self, x, is_real), 0.0), 1)

    keras.utils.set_random_seed(0)
    return keras.Sequential([keras.Input((8, 8)), Custom(masked, part=part()), layers.Dense(4)])


@pytest.mark.parametrize(
    ("name", "xla"),
    [
        ("convolution", True),
        pytest.param("attention", True, marks=pytest.mark.slow),
        *marks.full([(name, False) for name in FIRST_TWO] + [(name, True) for name in OTHERS]),
    ],
)
def test_the_fourth_batch_is_the_first_with_padding(name, xla):
    def results(model):
        model.compile(tools.Recorder(), "mse", jit_compile=xla)
        x = padded(X, start=24)
        loss = model.fit(x, Y, 8, shuffle=False, verbose=0).history["loss"]
        found = [model.evaluate(x, Y, 8, verbose=0), model.predict(x, 8, verbose=0)[24:]]
        return [loss, *found, model(x[24:]), *model.optimizer.gradients()]

    model = tf_mixed.autocast(masking(name))
    assert 0 < tools.worst_error(results(model), results(masking(name))) < 0.005
    assert "rounding does harm" not in tf_mixed.autocast_summary(model)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "mode"),
    [
        *((name, "eager") for name in MIXERS),
        *((name, mode) for name in FIRST_TWO for mode in ("graph", "xla")),
        *marks.full([(name, mode) for name in OTHERS for mode in ("graph", "xla")]),
    ],
)
def test_a_loop_of_one_s_own(name, mode):
    def answers(x):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum((y := model(x)) ** 2)
        return [y, *tape.gradient(loss, model.trainable_weights)]

    model = masking(name)
    batches = [tf.constant(padded(X[:4], value, 1)) for value in (0, -1e5, -1e7, -1e9, -1e15)]
    exact = list(map(answers, batches))
    tf_mixed.autocast(model)
    errors = list(map(tools.worst_error, map(tools.in_mode(mode, answers), batches), exact))
    assert errors[0] > 0 and max(errors) < 0.01


@pytest.mark.full
@pytest.mark.parametrize("name", FIRST_TWO)
def test_padding_in_every_batch_is_retaken_once(name):
    def gradients(model):
        model.compile(tools.Recorder(), "mse", jit_compile=True)
        model.fit(padded(X), Y, 8, shuffle=False, verbose=0, callbacks=callbacks)
        return model.optimizer.gradients()

    callbacks = []
    exact = gradients(masking(name))
    callbacks.append(tf_mixed.LossScaleMonitor())
    assert tools.worst_error(gradients(model := tf_mixed.autocast(masking(name))), exact) < 0.01
    assert model.history.history["retaken_steps"] == [1]


@pytest.mark.parametrize("mode", ["eager", "graph", "xla"])
def test_inputs_near_float32_s_largest_number(mode):
    layer = layers.Dense(8, kernel_initializer=keras.initializers.RandomUniform(9e-5, 1e-4))
    x = tf.constant(np.float32([[3e38], [-3e38], [1]]) * np.ones(256, "float32"))
    exact = layer(x)
    found = tools.in_mode(mode, tf_mixed.autocast(layer))(x)
    assert 0 < tools.worst_error(list(found), list(exact)) < 0.005


def masked_norm(_, x):
    return x / ops.sqrt(ops.mean(ops.where(x > -1e3, x, 0.0) ** 2, (1, 2), keepdims=True))


def branches_in(function, *arguments):
    graph = tf.function(function).get_concrete_function(*arguments).graph
    return sum(op.type == "StatelessIf" for op in walk.nested_ops(graph.get_operations()))


@pytest.mark.parametrize(
    ("before", "training", "count"),
    [
        (layers.ReLU, True, 1),
        (layers.BatchNormalization, False, 1),
        (layers.BatchNormalization, True, 0),
        (layers.LayerNormalization, False, 0),
        (layers.RMSNormalization, False, 0),
        (lambda: Custom(masked_norm), False, 1),
        (lambda: Custom(lambda _, x: ops.cast(ops.cast(x, "int32"), "float32")), False, 1),
        (lambda: layers.GroupNormalization(2), False, 0),
        (lambda: layers.Activation("tanh"), False, 0),
        (lambda: Custom(lambda _, x: ops.where(x > 0, ops.tanh(x), -1e9)), False, 1),
        (lambda: Custom(lambda s, x: x + s.norm(x), norm=layers.LayerNormalization()), False, 1),
        (lambda: Custom(lambda s, x: x * s.norm(x), norm=layers.LayerNormalization()), False, 1),
    ],
)
def test_a_graph_branches_only_where_padding_can_reach(before, training, count):
    parts = [keras.Input((8, 8)), before(), layers.Dense(8), layers.Conv1D(8, 3)]
    model = tf_mixed.autocast(keras.Sequential(parts))
    assert branches_in(lambda x: model(x, training=training), X) == count


@pytest.mark.slow
def test_a_batch_that_predict_takes_again_moves_the_state_once():
    def results(convert):
        keras.utils.set_random_seed(0)
        parts = [Custom(cut_short, part=layers.Conv1D(8, 3, padding="causal"))]
        parts.append(layers.SimpleRNN(4, stateful=True))
        model = convert(keras.Sequential([keras.Input((8, 8), batch_size=8), *parts]))
        model.compile(loss="mse", metrics=["mae"], steps_per_execution=3)
        x = np.concatenate([X[:8], padded(X[8:16]), X[16:]])
        return [model.predict(x, 8, verbose=0), model.evaluate(x, Y, 8, verbose=0)]

    def cut_short(self, x):
        return self.part(x)[:, :5]

    assert 0 < tools.worst_error(results(tf_mixed.autocast), results(lambda model: model)) < 0.005


def test_predict_under_a_strategy_of_one_device():
    x, exact = padded(X[:8]), masking("convolution")
    with tf.distribute.MirroredStrategy(["CPU:0"]).scope():
        found = tf_mixed.autocast(masking("convolution"), check=False).predict(x, verbose=0)
    assert tools.worst_error([found], [exact(x)]) < 0.005
