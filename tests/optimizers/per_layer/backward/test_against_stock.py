"""Per-layer scales never lose to one scale: `contest.holds` states the promise."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

from benchmarks.quality import contest
from benchmarks.zoo import hard_models, models
from tests.helpers import marks, random_models, tools
from tf_mixed.optimizers.per_layer.backward import observe

# Rounding in the forward pass, which no scale changes, puts these over 1%.
ROUNDED = ["tiny rows", "farther outlier"]


@pytest.mark.parametrize(
    ("name", "xla"),
    [
        *((name, False) for name in hard_models.HARD),
        # XLA's maximum drops NaNs, and it may regroup scales. These overflow, or come near it.
        *((name, True) for name in ("outlier", "guard", "steep frozen layer")),
        *marks.full((name, True) for name in ("lora", "zero head", "tiny rows")),
    ],
)
def test_hard_models(name, xla):
    ours, stock = contest.Contest(hard_models.HARD[name], xla).both(always_stock=False)
    assert contest.holds(ours, stock), (ours, stock)
    assert max(ours.errors) < (0.1 if name in ROUNDED else 0.01)


# Seeds that once failed: on rounded probabilities in a softmax, and on gradients that are noise.
FOUND = [358, 364, 485, *marks.full([392])]


@pytest.mark.slow
@pytest.mark.parametrize("seed", [*FOUND, *marks.full(range(len(random_models.PATTERNS)))])
def test_random_models(seed):
    xla = seed % 8 == 0 or seed in (3, 20)
    for match in random_models.variations(seed, xla, count=4):
        ours, stock = match.both(always_stock=False)
        assert contest.holds(ours, stock), (ours, stock, random_models.names_of(seed))


# A seed and a variation that miss the promise, with how far over stock's error they may lie.
MISSES = {
    # A sum that nearly cancels, in which the two round differently.
    **dict.fromkeys([(517, 3), (622, 0), (717, 3), (913, 1)], 2.0),
    # Stock flushes the gradient to zero, and we keep a few bits of it.
    **dict.fromkeys([(237, 1), (237, 2)], 2.5),
    # Its range is too wide for the margin that saves 25 of stock's skipped steps.
    (1039, 3): 8.0,
}


@pytest.mark.full
@pytest.mark.parametrize(("seed", "variation"), MISSES)
def test_known_misses_do_not_grow(seed, variation):
    *_, match = random_models.variations(seed, xla=False, count=variation + 1)
    ours, stock = match.both()
    assert max(ours.errors) < MISSES[seed, variation] * max(stock.errors) < np.inf
    assert ours.skipped <= stock.skipped + 3


@pytest.mark.parametrize(
    ("builder", "xla"),
    [
        (hard_models.first_state, True),
        (lambda: hard_models.first_state(layers.LSTM, 100), False),
        *marks.full([(lambda: hard_models.layer_scale((8, 256, 8)), True)]),
    ],
    ids=["gru", "lstm", "layer scale on long sequences"],
)
def test_within_one_percent_where_stock_is_not(builder, xla):
    ours, stock = contest.Contest(builder, xla).both()
    assert max(ours.errors) < 0.01 < 0.02 < min(stock.errors)


def test_the_promise_can_be_broken():
    """The paper's rule, which starts at the scale 1, leaves a tiny branch to underflow."""
    match = contest.Contest(hard_models.two_factors)
    paper = match.run(lambda inner: tools.Adaptive(inner, 1.0, rule="approx_range"), match.exact())
    assert not contest.holds(paper, match.run(tools.Stock, match.exact()))


def test_batches_of_two_sizes_in_fit():
    model, x, y, settings = tools.build(hard_models.capped_relu)
    model.compile(tools.Adaptive(keras.optimizers.SGD()), **settings, jit_compile=False)
    model.fit(x, y, batch_size=20, epochs=2, verbose=0)
    assert model.optimizer.iterations.numpy() == 4


def test_a_loss_that_falls_between_two_refreshes():
    match, weight = contest.Contest(models.mlp), tf.Variable(1.0)
    contestant = contest.Contestant(lambda inner: tools.Adaptive(inner, refresh_interval=2))
    batch = list(map(tf.constant, match.batch))
    step = contestant.stepper(match.model, lambda *a: weight * match.loss(*a), batch, xla=False)
    for factor in (1.0, 1e-7, 1.0, 1e7):
        weight.assign(factor)
        assert tools.worst_error([g / factor for g in step(*batch)], match.exact()) < 0.01


def test_a_step_that_may_have_underflowed_is_skipped_once_and_keeps_the_outer_scale():
    match = contest.Contest(lambda: hard_models.outlier(1e6))
    optimizer = tools.Adaptive(tools.Recorder())
    match.model.compile(optimizer, match.loss)
    for _ in range(3):
        match.model.train_on_batch(*match.batch)
    assert (optimizer.skipped_steps.numpy(), optimizer.dynamic_scale.numpy()) == (1, 2**15)
    stock = match.run(tools.Stock, match.exact())
    assert tools.worst_error(optimizer.gradients(), match.exact()) < 1.5 * stock.errors[0] < 1


def test_a_model_with_too_many_sites_for_a_table_of_indices(monkeypatch):
    monkeypatch.setattr(observe, "_LARGEST_TABLE", 0)
    ours, stock = contest.Contest(hard_models.outlier).both()
    assert max(ours.errors) < 0.01 and 0 < ours.skipped < stock.skipped
