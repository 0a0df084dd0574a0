"""Nests TensorFlow's transformations at random around small models, and compares with float32.

A *program* maps a batch of the shape `X.shape` to another. A transformation maps a program to
another, and so any can follow any. `python -m tests.helpers.nesting 0 300` tries a range of seeds.
"""

import functools
import sys
import tempfile
import warnings
from typing import NamedTuple

import keras
import numpy as np
import tensorflow as tf
from keras import layers

import tf_mixed
from tests.helpers import tools
from tests.helpers.cases import Custom

X, DIRECTION = np.random.default_rng(0).normal(size=(2, 2, 16)).astype("float32")


def dense():
    return [layers.Dense(8, "tanh"), layers.Dense(16, "tanh")]


def convolutions():
    return [
        layers.Reshape((2, 2, 4)),
        layers.Conv2D(4, 2, padding="same", activation="tanh"),
        layers.Conv2DTranspose(4, 2, padding="same", activation="tanh"),
    ]


def grouped():
    return [layers.Reshape((2, 2, 4)), layers.Conv2D(4, 2, 1, "same", groups=2, activation="tanh")]


def separable():
    return [layers.Reshape((2, 2, 4)), layers.SeparableConv2D(4, 2, 1, "same", activation="tanh")]


def pooling():
    return [layers.Reshape((4, 4, 1)), layers.MaxPooling2D(), layers.Flatten(), dense()[1]]


def attention():
    attend = layers.MultiHeadAttention(1, 4, use_bias=False)
    return [layers.Reshape((4, 4)), Custom(lambda self, x: x + self.attend(x, x), attend=attend)]


def recurrent():
    return [layers.Reshape((4, 4)), layers.SimpleRNN(4, return_sequences=True)]


MODELS = [dense, convolutions, grouped, separable, pooling, attention, recurrent]


def recorded(program, x, **arguments):
    with tf.GradientTape(**arguments) as tape:
        tape.watch(x)
        return tape, program(x)[:, :2]


def gradient(program, x):
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = program(x)
    return x + tape.gradient(y, x, tf.constant(DIRECTION))


def jacobian(program, x):
    tape, y = recorded(program, x)
    return x + tf.reduce_sum(tape.jacobian(y, x), (0, 1))


def batch_jacobian(program, x):
    tape, y = recorded(program, x)
    return x + tf.reduce_sum(tape.batch_jacobian(y, x), 1)


def looped_jacobian(program, x):
    tape, y = recorded(program, x, persistent=True)
    return x + tf.reduce_sum(tape.batch_jacobian(y, x, experimental_use_pfor=False), 1)


def forward_mode(program, x):
    with tf.autodiff.ForwardAccumulator(x, tf.constant(DIRECTION)) as accumulator:
        y = program(x)
    return y + accumulator.jvp(y)


def vectorized_map(program, x):
    return tf.reduce_mean(tf.vectorized_map(program, tf.stack([x, x[::-1] / 2])), 0)


def map_fn(program, x):
    return tf.reduce_mean(tf.map_fn(program, tf.stack([x, x[::-1] / 2])), 0)


def while_loop(program, x):
    def body(trip, h):
        return trip + 1, tf.ensure_shape(tf.tanh(program(h)), X.shape)

    return tf.while_loop(lambda trip, _: trip < 2, body, (0, x), maximum_iterations=2)[1]


def cond(program, x):
    return tf.cond(tf.reduce_max(x) < 1e3, lambda: program(x), lambda: -x)


def function(program, x):
    return tf.function(program, autograph=False)(x)


def compiled(program, x):
    return tf.function(program, autograph=False, jit_compile=True)(x)


def recomputed(program, x):
    return tf.recompute_grad(program)(x)


def exported(program, weights):
    """The program after a round trip through a SavedModel, and its own copies of the weights."""
    module = tf.Module()
    module.run = tf.function(lambda x: program(x), [tf.TensorSpec(X.shape)], autograph=False)
    module.weights = weights
    with tempfile.TemporaryDirectory() as folder:
        tf.saved_model.save(module, folder)
        loaded = tf.saved_model.load(folder)
    return lambda x: loaded.run(x), list(loaded.weights)


DERIVATIVES = [gradient, jacobian, batch_jacobian, looped_jacobian, forward_mode]
OTHERS = [vectorized_map, map_fn, while_loop, cond, function, compiled, recomputed, exported]


class Case(NamedTuple):
    model: object
    inside: tuple  # the transformations within a layer of the model, from the innermost
    outside: tuple  # those around the model
    mode: str

    def __str__(self):
        names = [[f.__name__ for f in part] for part in ((self.model,), self.inside, self.outside)]
        return " | ".join([*map(" ".join, names), self.mode])


def case_of(seed):
    random = np.random.default_rng(seed)
    chosen = list(random.choice(DERIVATIVES, random.choice([0, 1, 1, 2])))
    chosen += list(random.choice(OTHERS, random.integers(not chosen, 4 - len(chosen))))
    random.shuffle(chosen)
    inside = random.integers((chosen.index(exported) if exported in chosen else len(chosen)) + 1)
    mode = str(random.choice(["eager", "graph", "graph", "xla"]))
    return Case(MODELS[seed % len(MODELS)], tuple(chosen[:inside]), tuple(chosen[inside:]), mode)


def build(case, policy="float32", convert=lambda model: model):
    """The program and its weights, which are the same in every call."""

    def model():
        ends = keras.Input(X.shape[1:]), layers.Flatten(), layers.Identity(dtype="float32")
        return keras.Sequential([ends[0], *case.model(), *ends[1:]])

    def call(self, x):
        def program(x):
            return tf.cast(self.part(x), tf.float32)

        for transformation in case.inside:
            program = functools.partial(transformation, program)
        return program(x)

    part = tools.build(model, policy)
    keras.mixed_precision.set_global_policy("float32")
    layer = convert(Custom(call, part=part))
    program, weights = (lambda x: layer(x)), [weight.value for weight in layer.trainable_weights]
    for transformation in case.outside:
        if transformation is exported:
            program, weights = exported(program, weights)
        else:
            program = (lambda t, inner: lambda x: t(inner, x))(transformation, program)
    return program, weights


def step_of(case, program, weights, optimizer=None):
    """A function from a factor on the loss to the output and the weights' gradients."""

    def step(factor):
        with tf.GradientTape() as tape:
            y = program(tf.constant(X))
            loss = factor * tf.reduce_mean((y - DIRECTION) ** 2)
            loss = optimizer.scale_loss(loss) if optimizer else loss
        gradients = tape.gradient(loss, weights, unconnected_gradients="zero")
        if optimizer:
            optimizer.apply(gradients, weights)
        return [y, *gradients]

    if optimizer:
        optimizer.build(weights)
    if case.mode == "eager":
        return step
    return tf.function(step, autograph=False, jit_compile=case.mode == "xla")


class Unsupported(Exception):
    """TensorFlow cannot run the case, even without this package."""


def reference(case):
    """Float32's answers, and how far they move when the weights are rounded to float16."""
    try:
        program, weights = build(case)
        step = step_of(case, program, weights)
        exact = step(tf.constant(1.0))
    except Exception as error:
        raise Unsupported(f"{case}: {error}") from error
    if not any(map(np.any, exact[1:])):
        raise Unsupported(f"{case}: TensorFlow loses the gradients in float32 too.")
    for weight in weights:
        weight.assign(np.float32(np.float16(weight.numpy())))
    return exact, tools.worst_error(step(tf.constant(1.0)), exact)


def check_autocast(case, exact, sensitivity):
    step = step_of(case, *build(case, convert=tf_mixed.autocast))
    for factor in (1e-12, 1e12):  # A gradient in plain float16 would survive neither.
        y, *gradients = step(tf.constant(factor))
        error = tools.worst_error([y, *(g / factor for g in gradients)], exact)
        assert 0 < error < max(0.01, 10 * sensitivity), f"autocast is off by {error:.2g}"


def check_per_layer_scales(case, exact, sensitivity):
    def error_of(wrapper):
        optimizer = wrapper(recorder := tools.Recorder(), 256.0)
        step = step_of(case, *build(case, "mixed_float16"), optimizer)
        for _ in range(3):
            y, *_ = step(tf.constant(1.0))
        return tools.worst_error([y, *recorder.gradients()], exact)

    def stock_error():
        try:
            return error_of(tools.Stock)
        except Exception as error:
            raise Unsupported(f"{case}, under mixed_float16: {error}") from error

    with tools.ignoring("There are no per-layer scales"):
        try:
            error = error_of(tools.Adaptive)
        except Exception:
            stock_error()
            raise
    is_right = error < max(0.01, 10 * sensitivity)
    assert is_right or error < 1.5 * stock_error(), f"per-layer scales are off by {error:.2g}"


CHECKS = [check_autocast, check_per_layer_scales]


def outcomes(case):
    try:
        expected = reference(case)
    except Unsupported:
        return ["unsupported"] * len(CHECKS)
    found = []
    for check in CHECKS:
        try:
            check(case, *expected)
            found.append("ok")
        except Unsupported:
            found.append("unsupported")
        except Exception as error:
            found.append(f"FAILED {type(error).__name__}: {str(error)[-300:]!r}")
    return found


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    tf.get_logger().setLevel("FATAL")
    for seed in range(*map(int, sys.argv[1:])):
        print(seed, case_of(seed), end=": ", flush=True)
        print(*outcomes(case_of(seed)), sep=", ", flush=True)
