import math

import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

from tf_mixed.rules import closed_loop
from tf_mixed.rules.layers import LayerObservation, LayerState


@tf.function(autograph=False)
def step(state, peak, applied):
    seen = LayerObservation(peak[None], tf.ones([1]))
    return closed_loop.ClosedLoop().next_state(state, seen, applied)


def run(gains, hidden=0):
    """The targets of a layer whose outputs are 2**gain times its input, and its skipped steps."""
    first = (1.0, closed_loop.FIRST_TARGET, closed_loop.HIGHEST_TARGET)
    state, targets, skips = LayerState(*(tf.constant([v]) for v in first)), [], 0
    for gain in gains:
        targets.append(math.floor(state.target[0]))
        fits = targets[-1] + max(gain, hidden) < 16
        skips += not fits
        peak = 2.0 ** (targets[-1] + gain) if fits else math.inf
        state = step(state, tf.constant(peak), tf.constant(fits))
    return targets, skips


@settings(max_examples=25)
@given(st.integers(-10, 32))
def test_any_gain_settles_with_few_skips(gain):
    targets, skips = run([gain] * 100)
    assert skips <= 3
    assert targets[-1] >= min(10, 12 - gain) - 12 and targets[-1] + gain <= 12


def test_an_overflow_that_is_not_observed_costs_under_one_step_in_a_hundred():
    assert run([0] * 1000, hidden=12)[1] < 10


def test_precision_is_back_one_step_after_overflows_that_no_scale_cured():
    for length in range(1, 10):
        assert run([0] * 5 + [99] * length + [0, 0])[0][-1] >= -2
