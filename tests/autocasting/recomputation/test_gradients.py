"""A recomputed block gives what it gives without recomputation, and its effects happen once."""

import functools
import random

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops

import tf_mixed
from benchmarks.zoo import models
from tests.helpers import marks, tools
from tf_mixed.graph import op_types, walk

X = models.normal(8, 4, 16)


class Block(layers.Layer):
    """It has masks of two generators, statistics, two kinds of added loss, a metric and a count."""

    def __init__(self, extra=lambda block, x: x, wrap=lambda function: function, **kwargs):
        super().__init__(**kwargs)
        self.up = layers.Dense(32, "gelu", activity_regularizer=keras.regularizers.L2(0.01))
        self.norm, self.dropout = layers.BatchNormalization(), layers.Dropout(0.3)
        self.down, self.mean = layers.Dense(16), keras.metrics.Mean(name=f"{self.name}_mean")
        self.calls = tf.Variable(0.0, trainable=False)
        self.extra, self.body = extra, wrap(self.branch)

    def build(self, shape):
        for layer, width in ((self.up, 16), (self.norm, 32), (self.down, 32)):
            layer.build((*shape[:-1], width))

    def compute_output_shape(self, shape):
        return shape

    def branch(self, x):
        hidden = self.dropout(self.norm(self.up(x)))
        self.add_loss(ops.mean(hidden**2))
        self.mean.update_state(hidden)
        self.calls.assign_add(1.0)
        return self.down(self.extra(self, hidden))

    def call(self, x):
        return x + self.body(x)


def stack(**how):
    keras.utils.set_random_seed(0)
    blocks = [Block(**how, name=f"block{i}") for i in range(2)]
    model = keras.Sequential([keras.Input((4, 16)), layers.Dense(16), *blocks])
    model.compile("sgd", "mse")
    return model


def step_of(model, call=None):
    def step(x):
        with tf.GradientTape() as tape:
            y = call(x) if call else model(x, training=True)
            loss = tf.add_n([tf.reduce_mean(y**2), *model.losses])
        return [
            loss,
            *tape.gradient(loss, [w for w in model.trainable_weights if w.name != "bias"]),
        ]

    return step


def outcome(model, mode, call=None):
    """Two steps' losses and gradients, and all that they have changed."""
    step = tools.in_mode(mode, step_of(model, call))
    found = [*step(tf.constant(X)), *step(tf.constant(X))]
    state = [*model.variables, *model.metrics_variables, *(x.calls for x in model.layers[1:])]
    return [*found, *(np.float64(variable.numpy()) for variable in state)]


def products_in(model):
    graph = tf.function(step_of(model)).get_concrete_function(X).graph
    return sum(op.type in op_types.PRODUCTS for op in walk.nested_ops(graph.get_operations()))


SLOW = functools.partial(pytest.param, marks=pytest.mark.slow)
MODES = ["eager", SLOW("xla"), *marks.full(["graph"])]  # `test_fit.py` has a plain graph


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("way", ["argument", "remat", SLOW("scope")])
def test_gradients_and_effects_are_those_without_it(way, mode):
    expected = outcome(tf_mixed.autocast(stack()), mode)
    with keras.RematScope("full" if way == "scope" else None):
        model = stack(wrap=keras.remat) if way == "remat" else stack()
    tf_mixed.autocast(model, recompute=way == "argument")
    assert tools.worst_error(outcome(model, mode), expected) < 1e-3
    assert len(model.losses) == 4


def test_keras_alone_draws_other_masks():
    def gradients(wrap):
        keras.utils.set_random_seed(0)
        model = keras.Sequential([keras.Input((4, 16)), layers.Dense(16), layers.Dropout(0.3)])
        return step_of(model, wrap(lambda x: model(x, training=True)))(tf.constant(X))

    assert tools.worst_error(gradients(keras.remat), gradients(lambda f: f)) > 0.1


def test_the_backward_pass_runs_the_products_again():
    plain = products_in(tf_mixed.autocast(stack()))
    assert products_in(tf_mixed.autocast(stack(), recompute=True)) > plain
    assert products_in(tf_mixed.autocast(stack(wrap=keras.remat))) > plain


def kept_in_attribute(block, x):
    vars(block)["hidden"] = tf.tanh(x)
    return x


@pytest.mark.parametrize("mode", ["eager", "graph"])
def test_a_draw_of_tensorflow_is_made_once(mode):
    """With one draw, the gradient at 1 is the result."""
    inner = layers.Lambda(lambda x: x * tf.random.uniform(tf.shape(x)), (4, 16), name="noise")
    model = tf_mixed.autocast(keras.Sequential([keras.Input((4, 16)), inner]), recompute="noise")

    def step(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = model(x)
        return y, tape.gradient(y, x)

    with tools.ignoring("RandomUniform, which cannot be repeated"):
        y, gradient = tools.in_mode(mode, step)(tf.ones_like(X))
    tools.assert_same([y], [gradient])


@pytest.mark.parametrize("mode", ["eager", SLOW("graph")])
def test_a_tensor_that_is_left_in_an_attribute_has_its_gradient(mode):
    def found(recompute):
        model = tf_mixed.autocast(stack(extra=kept_in_attribute), recompute=recompute)
        with tools.ignoring("leaves a tensor behind"):
            return outcome(model, mode, lambda x: model(x, training=True) * 0 + used(model))

    def used(model):
        return 100 * tf.reduce_mean(model.layers[1].hidden ** 2)

    assert tools.worst_error(found(True), found(False)) < 1e-3


def test_eager_code_that_does_not_repeat_is_an_error():
    model = tf_mixed.autocast(stack(extra=lambda _, x: x * random.random()), recompute=True)
    with pytest.raises(ValueError, match=r"'block1' gave other results.*keras.random"):
        outcome(model, "eager")


@pytest.mark.slow
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    "how", ["penalty", "function", "twice", *marks.full(["cond", "forward", "vectorized"])]
)
def test_derivatives_of_other_kinds(how, mode):
    def found(recompute):
        keras.utils.set_random_seed(0)
        blocks = [
            keras.Sequential([layers.Dense(16, "softmax"), layers.Dense(16)]) for _ in range(2)
        ]
        model = keras.Sequential([keras.Input((4, 16)), *blocks])
        tf_mixed.autocast(model, recompute=recompute)
        nested = tf.function(model)

        def slope(x):
            with tf.GradientTape() as tape:
                tape.watch(x)
                y = model(x)
            return tape.gradient(y, x)

        def twice(x):
            with tf.GradientTape(persistent=True) as tape:
                y = model(x)
                losses = [tf.reduce_sum(y), tf.reduce_sum(y**2)]
            return [g for loss in losses for g in tape.gradient(loss, model.trainable_weights)]

        def forward(x):
            with tf.autodiff.ForwardAccumulator(x, tf.ones_like(x)) as accumulator:
                y = model(x)
            return [accumulator.jvp(y)]

        steps = {
            "penalty": step_of(model, slope),
            "function": step_of(model, nested),
            "cond": step_of(model, lambda x: tf.cond(x[0, 0, 0] < 9, lambda: model(x), lambda: x)),
            "vectorized": step_of(model, lambda x: tf.vectorized_map(model, x[:, None])),
            "twice": twice,
            "forward": forward,
        }
        with tools.ignoring("it is differentiated forward"):
            return tools.in_mode(mode, steps[how])(tf.constant(X))

    assert tools.worst_error(found(True), found(False)) < 1e-3


class Tied(layers.Layer):
    """A recomputed function with a product of its own, and a tensor from outside."""

    def __init__(self, wrap, **kwargs):
        super().__init__(**kwargs)
        self.wrap, self.frozen = wrap, layers.Dense(16, trainable=False, **kwargs)
        self.first = layers.Dense(16, **kwargs)

    def build(self, shape):
        for layer in (self.first, self.frozen):
            layer.build(shape)

    def call(self, x):
        outside = self.first(x)

        def inner(x):
            own = x if self.frozen.quantization_mode else ops.matmul(x, self.frozen.kernel)
            return ops.tanh(self.frozen(ops.tanh(own + outside)))

        return self.wrap(inner)(x)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("weights", ["float16", SLOW("bfloat16"), SLOW("int8"), "int4"])
def test_remat_with_stored_and_quantized_weights(weights, mode):
    def found(wrap):
        keras.utils.set_random_seed(0)
        tied = Tied(wrap, dtype=weights if "float" in weights else "float32")
        model = tf_mixed.autocast(keras.Sequential([keras.Input((4, 16)), layers.Dense(16), tied]))
        if "int" in weights:
            tied.frozen.quantize(weights)
        return tools.in_mode(mode, step_of(model))(tf.constant(X))

    assert tools.worst_error(found(keras.remat), found(lambda function: function)) < 2e-3
