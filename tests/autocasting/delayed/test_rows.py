"""Each row of each gradient is float32's, however far apart the examples lie."""

import functools

import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from keras import layers, ops

import tf_mixed
from benchmarks.zoo import models
from tests.helpers import marks, tools
from tests.helpers.cases import Custom
from tf_mixed.autocasting.delayed.scale_history import ScaleHistory
from tf_mixed.optimizers.base import wrappers_of

IDS, X, Y = np.arange(32), models.normal(32, 16), models.normal(32, 8)


def embedded():
    return [keras.Input((), dtype="int32"), layers.Embedding(32, 16), layers.Dense(16)]


def twins(parts, optimizer=tools.Recorder, **how):
    """In float32, and by the one line."""

    def compiled(convert):
        keras.utils.set_random_seed(0)
        model = convert(keras.Sequential([*parts(), layers.Dense(8)]))
        model.compile(optimizer(), **{"loss": "mse", "jit_compile": True, **how})
        return model

    return compiled(lambda model: model), compiled(
        functools.partial(tf_mixed.autocast, check=False)
    )


def rows(arrays):
    return [row for array in arrays for row in array.reshape(-1, array.shape[-1])]


def error_of_step(pair, *batch):
    for model in pair:
        model.train_on_batch(*batch)
    exact, found = (rows(model.optimizer.gradients()) for model in pair)
    return tools.worst_error(found, exact)


def history_of(model):
    return ScaleHistory.of(wrappers_of(model)[0])


def spiked(y, factor):
    return np.concatenate([y[:1] * np.float32(factor), y[1:]])


@pytest.mark.parametrize("xla", [True, *marks.full([False])])
def test_one_outlying_target_spares_the_other_rows_of_an_embedding(xla):
    pair = twins(embedded, jit_compile=xla)
    assert 1e-5 < error_of_step(pair, IDS, Y) < 0.01
    assert error_of_step(pair, IDS, spiked(Y, 1e8)) < 1e-5  # the float32 program has taken it
    assert 1e-5 < error_of_step(pair, IDS, Y) < 0.01
    assert not history_of(pair[1]).divisors.numpy()[-1].any()
    for factor in (1e8, 1e8, 1e15, 1):
        assert error_of_step(pair, IDS, spiked(Y, factor)) < 0.02
    assert history_of(pair[1]).read_retakes().retaken_steps <= 4


@pytest.mark.slow
def test_adam_on_log_normal_targets():
    pair, random = twins(embedded, keras.optimizers.Adam), np.random.default_rng(0)
    start, y = (
        pair[0].get_weights(),
        np.float32(random.lognormal(0, 5, (320, 1))) * np.tile(Y, (10, 1)),
    )
    moves = []
    for model in pair:
        model.fit(np.tile(IDS, 10), y, 32, shuffle=False, verbose=0)
        moves.append(rows(list(map(np.subtract, model.get_weights(), start))))
    assert tools.worst_error(moves[1], moves[0]) < 0.05


@pytest.mark.slow
def test_the_clean_batches_after_a_spike():
    def parts():
        return [*embedded(), layers.Dense(16)]

    pair = twins(parts, loss=lambda y, output: y * output)
    y = np.float32(np.geomspace(1, 0.001, 32))[:, None] * Y
    for factor in (1, 1, 1000, 1, 1, 1):
        assert error_of_step(pair, IDS, y * np.float32(factor)) < 0.02
        assert error_of_step(pair, IDS, spiked(y, factor)) < 0.02


def gated(experts, count=2):
    def mix(self, x):
        return ops.sum(experts(self, x) * np.float32([[1]] * (count - 1) + [[np.exp(-18)]]), axis=1)

    return lambda **parts: [keras.Input((16,)), layers.Dense(16), Custom(mix, **parts)]


def one_hot():
    return [
        keras.Input((), dtype="int32"),
        layers.CategoryEncoding(32, "one_hot"),
        layers.Dense(16),
    ]


def steps(middle):
    return lambda: [keras.Input((16,), dtype="int32"), layers.Embedding(32, 16), middle()]


KINDS = {
    "experts in one kernel": (
        lambda: gated(lambda self, x: self.both(x), 32)(
            both=layers.EinsumDense("bd,deh->beh", (32, 8))
        ),
        X,
        Y,
    ),
    "experts side by side": (
        lambda: gated(lambda self, x: ops.stack([self.a(x), self.b(x)], 1))(
            a=layers.Dense(16), b=layers.Dense(16)
        ),
        X,
        Y,
    ),
    "experts in a batch": (
        lambda: gated(lambda self, x: self.both(ops.stack([x, -x], 1)))(
            both=layers.EinsumDense("bed,edh->beh", (2, 16))
        ),
        X,
        Y,
    ),
    "one-hot inputs": (one_hot, IDS, spiked(Y, 1e8)),
    "tokens under a convolution": (
        steps(lambda: layers.Conv1D(16, 2, padding="causal")),
        IDS.reshape(2, 16),
        spiked(Y, 1e10).reshape(2, 16, 8),
    ),
}


@pytest.mark.parametrize("kind", [next(iter(KINDS)), *marks.full(list(KINDS)[1:])])
def test_rows_with_weights_of_their_own(kind):
    parts, x, y = KINDS[kind]
    pair = twins(parts)
    for _ in range(3):
        assert error_of_step(pair, x, y) < 0.02
    assert history_of(pair[1]).read_retakes().retaken_steps <= 2


@functools.cache
def heavy_tailed_twins():
    def parts():
        def scaled_tokens(self, x):
            return self.table(ops.cast(x[:, 0], "int32")) * x[:, 1:]

        table = layers.Embedding(32, 16)
        return [keras.Input((2,)), Custom(scaled_tokens, table=table), *map(layers.Dense, (16, 16))]

    # The gradient of this loss is no difference, which could magnify the rounding of an output.
    return twins(parts, loss=lambda y, output: ops.sum(y * output, -1))


SIGMAS = st.sampled_from([0, 1, 3, 5])


@pytest.mark.parametrize("keeps_failing", [False, pytest.param(True, marks=pytest.mark.slow)])
@settings(max_examples=60, phases=[Phase.generate])
@given(st.tuples(SIGMAS, SIGMAS, SIGMAS), st.integers(0, 1000))
def test_heavy_tails_in_inputs_targets_and_sample_weights(keeps_failing, sigmas, seed):
    pair, random = heavy_tailed_twins(), np.random.default_rng(seed)
    x, y, weights = (np.float32(random.lognormal(0, sigma, 32)) for sigma in sigmas)
    if wrappers_of(pair[1]) and not keeps_failing:  # else the gradients would soon be measured
        history_of(pair[1]).retakes.assign([0, 0, 0])
    x = tf.stack([np.float32(IDS), x], 1)
    assert error_of_step(pair, x, y[:, None] * Y, weights) < 0.05
