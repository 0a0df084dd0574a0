"""Random programs must get the plain tape's gradients."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from benchmarks.zoo.models import normal
from tests.helpers import marks, tools

SCALE = 64.0


def with_gradient(backward):
    return tf.custom_gradient(lambda x: (tf.identity(x), lambda g: backward(g, x)))


def loop(body):
    def run(a, b, w):
        return tf.while_loop(
            lambda i, _: i < 2, lambda i, h: (i + 1, body(h, w)), (0, a), maximum_iterations=2
        )[1]

    return run


def in_float32(function):
    return lambda a, b, w: tf.cast(function(tf.cast(a, tf.float32)), a.dtype)


clip = with_gradient(lambda g, x: tf.clip_by_value(g, -2.0, 2.0))
OPS = {
    "matmul": lambda a, b, w: a @ w,
    "dense": lambda a, b, w: tf.tanh(tf.nn.bias_add(a @ w, w[0])),
    "einsum": lambda a, b, w: tf.einsum("ij,kj->ik", a, w),
    "conv": lambda a, b, w: tf.nn.conv1d(a[None], w[None], 1, "SAME")[0],
    "attention": lambda a, b, w: tf.nn.softmax(tf.matmul(a, b, transpose_b=True)) @ b,
    "add": lambda a, b, w: a + b,
    "multiply": lambda a, b, w: tf.tanh(a) * b,
    "divide": lambda a, b, w: a / (2 + tf.sin(b)),
    "activations": lambda a, b, w: tf.sigmoid(a) - tf.nn.leaky_relu(b),
    "split": lambda a, b, w: tf.concat([tf.split(a, 2, 1)[1], b[:, :2] @ w[:2, :2]], 1),
    "gather": lambda a, b, w: a + tf.gather(w, [0, 0, 3, 1]),
    "where": lambda a, b, w: tf.where(a > 0, a, b),
    "maximum": lambda a, b, w: a - tf.reduce_max(b, 0),
    "stop": lambda a, b, w: a * tf.stop_gradient(tf.tanh(b)),
    "norm": in_float32(lambda a: a * tf.math.rsqrt(tf.math.reduce_variance(a) + 1)),
    "fft": in_float32(lambda a: tf.math.real(tf.signal.fft(tf.complex(a, a))) / 4),
    "clip": lambda a, b, w: clip(a),
    "squash": lambda a, b, w: with_gradient(lambda g, x: 4 * tf.tanh(g))(a),
    "offset": lambda a, b, w: with_gradient(lambda g, x: g + x)(a),
    "square": lambda a, b, w: with_gradient(lambda g, x: (g / 32) * g)(a),
    "cond": lambda a, b, w: tf.cond(b[0, 0] > 0, lambda: a @ w, lambda: tf.sin(b)),
    "cond with clip": lambda a, b, w: tf.cond(b[0, 0] < 99, lambda: clip(a @ w), lambda: b),
    "loop": loop(lambda h, w: tf.tanh(h @ w)),
    "loop with offset": loop(lambda h, w: with_gradient(lambda g, x: g + x)(tf.tanh(h @ w))),
    "scan": lambda a, b, w: tf.scan(lambda h, x: tf.tanh(h[None] @ w)[0] + x, a, b[0]),
    "scan with clip": lambda a, b, w: tf.scan(lambda h, x: clip(h * w[0]) + x, a, b[0]),
    "case": lambda a, b, w: tf.switch_case(
        tf.cast(b[0, 0] > 0, tf.int32) + 1, [lambda: b, lambda: a @ w, lambda: tf.tanh(a @ w) @ w]
    ),
    "loop in a loop": loop(lambda h, w: loop(lambda h, w: tf.tanh(h @ w))(h, None, w) + h),
    "cond in a loop": loop(lambda h, w: tf.cond(h[0, 0] > 0, lambda: h @ w, lambda: h * w)),
    "compiled call": lambda a, b, w: tf.function(lambda a, w: a @ w @ w, jit_compile=True)(a, w),
    "call": lambda a, b, w: tf.function(lambda a, w: clip(tf.tanh(a @ w)) @ w)(a, w),
    "recompute": lambda a, b, w: tf.recompute_grad(lambda a, w: tf.tanh(a @ w))(a, w),
    "python": lambda a, b, w: with_gradient(_through_python)(a),
}


def _through_python(g, x):
    return tf.ensure_shape(tf.numpy_function(np.tanh, [g], g.dtype), g.shape)


def random_loss(seed, weights, xla, dtype=tf.float16):
    rng = np.random.default_rng(seed)
    names = sorted(set(OPS) - ({"python"} if xla else set()))
    tensors = [tf.constant(normal(4, 4), dtype) @ tf.cast(weights[0], dtype)]
    # The seed chooses one op outright, so that each is tried.
    for name in rng.permutation([names[seed % len(names)], *rng.choice(names, 4)]):
        other, weight = tensors[rng.integers(len(tensors))], weights[rng.integers(len(weights))]
        tensors.append(OPS[name](tensors[-1], other, tf.cast(weight, dtype)))
    return tf.reduce_mean(tf.cast(tensors[-1], tf.float32) * normal(4, 4).T)


@pytest.mark.slow
@pytest.mark.parametrize("seed", [*range(len(OPS)), *marks.full(range(len(OPS), 2 * len(OPS)))])
def test_gradients_are_those_of_the_plain_tape(seed):
    xla = seed % 5 == 0
    rng = np.random.default_rng(seed)
    weights = [tf.Variable(rng.normal(0, 0.5, (4, 4)), dtype="float32") for _ in range(3)]
    rule = "approx_range" if seed % 4 == 3 else "closed_loop"
    extra = {"underflow_threshold": 1e-7} if rule == "approx_range" else {}
    optimizer = tools.Adaptive(keras.optimizers.SGD(), SCALE, rule=rule, **extra)

    @tf.function(jit_compile=xla, autograph=False)
    def both():
        with tf.GradientTape() as tape:
            loss = optimizer.scale_loss(random_loss(seed, weights, xla))
        plain = tape.gradient(loss, weights)
        return plain, optimizer.unscale_gradients(plain, weights)

    with tools.ignoring("There are no per-layer scales from the loss"):
        plain, ours = both()
    assert [g is None for g in plain] == [g is None for g in ours]

    def is_close(reference):
        pairs = [(r, o) for r, o in zip(reference, ours, strict=True) if r is not None]
        for expected, got in (map(tf.convert_to_tensor, pair) for pair in pairs):
            tolerance = 4e-3 * np.abs(expected).max() / SCALE + 1e-8
            if not np.all(np.abs(got - expected / SCALE) <= tolerance):
                return False
        return True

    def exact():
        with tf.GradientTape() as tape:
            loss = random_loss(seed, weights, xla, tf.float32) * SCALE
        return tape.gradient(loss, weights)

    # The plain tape rounds after every op, so it may be the one that is off.
    assert is_close(plain) or is_close(exact())
    assert any(np.any(tf.convert_to_tensor(got)) for got in ours if got is not None)
