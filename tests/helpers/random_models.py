"""Random models made of real layer patterns, at magnitudes that try float16's range.

    python -m tests.helpers.random_models FIRST_SEED LAST_SEED

says for each seed, and three variations of it, whether per-layer scales keep their promise.
"""

import gc
import sys

import keras
import numpy as np
import tensorflow as tf
from keras import initializers, layers, ops

from benchmarks.quality import contest
from benchmarks.zoo.hard_models import drop_non_finite, with_gradient
from benchmarks.zoo.models import Factor

STEPS, WIDTH = 6, 8
ODDS = [0.8, 0.1, 0.1]


def power(rng, low, high):
    return float(10.0 ** rng.uniform(low, high))


def dense(rng, activation=None, units=WIDTH, **kwargs):
    deviation = rng.choice([0.35, 0.0, power(rng, -5, -1), power(rng, 0, 1)], p=[0.7, *[0.1] * 3])
    kernel = initializers.RandomNormal(stddev=float(deviation))
    trainable = bool(rng.random() > 0.1)
    return layers.Dense(units, activation, kernel_initializer=kernel, trainable=trainable, **kwargs)


def function(body):
    return layers.Lambda(body, output_shape=lambda shape: shape)


def activation(rng):
    return rng.choice(["relu", "tanh", "sigmoid", "gelu", "silu", "relu6", "elu", "softplus"])


def lora(rng, x):
    low = layers.Dense(2, use_bias=False)(x) * float(rng.choice([0.5, 2, 16]))
    kernel = initializers.RandomNormal(stddev=float(rng.choice([0, power(rng, -6, -2)])))
    return x + layers.Dense(WIDTH, use_bias=False, kernel_initializer=kernel)(low)


def gate(rng, x):
    bias = initializers.Constant(float(rng.choice([0, -6, -12, 6])))
    return x * dense(rng, "sigmoid", bias_initializer=bias)(x)


def squeeze_and_excite(rng, x):
    return x * dense(rng, "sigmoid")(ops.mean(x, axis=1, keepdims=True))


def constants(rng, x):
    factor = power(rng, -4, 3)
    return dense(rng)(x * factor) * float(rng.choice([1, 1 / factor, 4]))


def guard(rng, x):
    bound = float(rng.choice([1e2, 1e4, 6e4]))
    guards = [drop_non_finite, lambda g: tf.clip_by_value(g, -bound, bound), lambda g: -0.01 * g]
    return with_gradient(guards[rng.integers(3)])(x)


def recurrent(rng, x):
    kind = [layers.GRU, layers.LSTM, layers.SimpleRNN][rng.integers(3)]
    states = [dense(rng, "tanh")(x[:, 0]) for _ in range(1 + (kind is layers.LSTM))]
    return kind(WIDTH, return_sequences=True)(x, initial_state=states)


def branches(rng, x):
    small = dense(rng, "tanh", WIDTH // 2)(x) * power(rng, -4, 0)
    return layers.Concatenate()([dense(rng, "relu", WIDTH // 2)(x), small])


def pooled(rng, x):
    pool = [layers.MaxPooling1D, layers.AveragePooling1D][rng.integers(2)](2)
    return layers.UpSampling1D(2)(pool(x))


PATTERNS = {
    "dense": lambda rng, x: dense(rng, activation(rng))(x),
    "two dense": lambda rng, x: dense(rng)(dense(rng, use_bias=False)(x)),
    "residual": lambda rng, x: x + dense(rng)(dense(rng, activation(rng))(x)),
    "layer scale": lambda rng, x: x + Factor(power(rng, -7, -1))(dense(rng, "gelu")(x)),
    "convolution": lambda rng, x: layers.Conv1D(WIDTH, 3, 1, "same", activation="relu")(x),
    "depthwise": lambda rng, x: layers.DepthwiseConv1D(3, 1, "same", activation="relu6")(x),
    "batch norm": lambda rng, x: layers.BatchNormalization()(dense(rng, "tanh")(x)),
    "layer norm": lambda rng, x: layers.LayerNormalization(epsilon=power(rng, -12, -3))(x),
    "unit length": lambda rng, x: function(lambda h: tf.math.l2_normalize(h, -1, 1e-6))(x),
    "attention": lambda rng, x: x + layers.MultiHeadAttention(2, 4, use_bias=False)(x, x),
    "softmax": lambda rng, x: ops.softmax(x * power(rng, 0, 1)),
    "saturation": lambda rng, x: ops.tanh(ops.tanh(x * power(rng, 0, 1))),
    "capped": lambda rng, x: layers.ReLU(max_value=1.0)(dense(rng)(x)),
    "division": lambda rng, x: x / (power(rng, -3, 0) + ops.abs(dense(rng)(x))),
    "float32 island": lambda rng, x: dense(rng, "tanh", dtype="float32")(x),
    **{f.__name__: f for f in (lora, gate, squeeze_and_excite, constants, guard)},
    **{f.__name__: f for f in (recurrent, branches, pooled)},
}


def inputs_of(rng, size):
    x = rng.normal(size=(size, STEPS, WIDTH))
    x *= rng.choice([1, 1, 1, power(rng, -4, 0), power(rng, 0, 2)])
    if rng.random() < 0.25:
        x[0] *= power(rng, 1, 3)
    return np.clip(x, -1e4, 1e4).astype("float32")


def targets_of(rng, size):
    y = rng.normal(size=(size, 1)) * rng.choice([1, power(rng, -4, 0), power(rng, 0, 7)])
    if rng.random() < 0.5:
        y[0] *= power(rng, 3, 10)
    return y.astype("float32")


def task_of(rng, hidden, size):
    """The model's output, its targets and its loss."""
    kind = rng.choice(["logits", "probabilities", "regression", "regression"])
    if kind == "regression":
        return layers.Dense(1)(hidden), targets_of(rng, size), keras.losses.MeanSquaredError()
    classes = int(rng.choice([4, 500]))
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=kind == "logits")
    outputs = layers.Dense(classes)(hidden)
    outputs = outputs if kind == "logits" else ops.softmax(outputs * 3.0) * 1.0
    return outputs, rng.integers(0, classes, size), loss


def names_of(seed):
    rng, names = np.random.default_rng([seed, 0]), sorted(PATTERNS)
    # The seed chooses one pattern outright, so that each is tried.
    return rng.permutation([names[seed % len(names)], *rng.choice(names, rng.integers(4))])


def builder_of(seed):
    def builder():
        rng = np.random.default_rng([seed, 1])
        x, inputs = inputs_of(rng, rng.choice([2, 8, 32, 128])), keras.Input((STEPS, WIDTH))
        hidden = layers.Dense(WIDTH)(inputs)
        for name in names_of(seed):
            hidden = PATTERNS[name](rng, hidden)
        hidden = ops.mean(hidden, axis=1) if rng.random() < 0.5 else hidden[:, -1]
        outputs, y, loss = task_of(rng, hidden, len(x))
        weight = float(rng.choice([1, 1, power(rng, -8, 4)]))
        return keras.Model(inputs, outputs), x, y, {"loss": lambda y, p: weight * loss(y, p)}

    return builder


def variations(seed, xla, count):
    """The model of a seed as it is, and then with other magnitudes in its weights and its data."""
    match = contest.Contest(builder_of(seed), xla)
    weights, (x, y) = match.wide.get_weights(), match.batch
    yield match
    for variation in range(1, count):
        rng = np.random.default_rng([seed, 2, variation])
        factors = [rng.choice([1, power(rng, -5, 0), power(rng, 0, 1)], p=ODDS) for _ in weights]
        for model in (match.wide, match.model):
            model.set_weights([w * np.float32(f) for w, f in zip(weights, factors, strict=True)])
        if y.dtype.kind == "f":
            y = targets_of(rng, len(x))
        match.batch = inputs_of(rng, len(x)), y
        yield match


if __name__ == "__main__":
    tf.get_logger().setLevel("ERROR")
    gc.freeze()
    gc.set_threshold(100_000)
    for seed in range(int(sys.argv[1]), int(sys.argv[2]) + 1):
        # Few under XLA, which takes five times as long.
        for variation, match in enumerate(variations(seed, seed % 8 == 0, count=4)):
            ours, stock = match.both(always_stock=False)
            verdict = "holds" if contest.holds(ours, stock) else "FAILS"
            print(seed, variation, verdict, f"{ours}; stock: {stock};", *names_of(seed), flush=True)
        keras.backend.clear_session(free_memory=False)
