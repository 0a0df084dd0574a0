"""The rule on one layer that is simulated: its gradient has a peak, and its outputs a gain."""

import math
from typing import NamedTuple

import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

from tf_mixed.optimizers.outer_rule import Evidence, OuterRule, OuterState
from tf_mixed.optimizers.per_layer.rules import closed_loop
from tf_mixed.optimizers.per_layer.rules.layers import (
    LayerObservation,
    LayerState,
    SiteReport,
    SiteView,
)

RULE = closed_loop.ClosedLoop()


class Batch(NamedTuple):
    """All but the last are exponents of two."""

    gain: float = 0.0
    peak: float = -20.0
    hidden_gain: float = 0.0  # of a value that no one measures
    near_underflow: bool = False  # what follows is tiny, whatever the scale


@tf.function(autograph=False)
def step(state, outer, gain, peak, hidden_gain, near_underflow):
    reference = 2.0**peak * outer.dynamic_scale
    view = SiteView(None, reference, 1, None, False, True)
    scale = RULE.chooser(state, outer.dynamic_scale, None).choose(view).scale
    level = reference * scale
    fits = level * 2.0 ** tf.maximum(tf.maximum(gain, hidden_gain), 0) < 2.0**16
    seen_gain = 2.0 ** tf.where(fits, tf.maximum(gain, 0), 0.0)
    report = SiteReport(
        gain=seen_gain,
        overflow_gain=tf.where(fits, 0.0, tf.minimum(2.0**25 / level, 2.0**30)),
        peak=2.0**peak * seen_gain,
        inverse_scale=1 / (scale * outer.dynamic_scale),
        near_underflow=tf.cast(near_underflow | (level < 2.0**-7), tf.float32),
    )
    report = SiteReport(*(tf.stack([0.0, value]) for value in report))
    seen = LayerObservation(report, report.inverse_scale)
    may_have_underflowed, is_kept = RULE.verdict(state, seen, outer)
    applied = fits & ~may_have_underflowed
    following = OuterRule().next_state(outer, Evidence(applied, True, tf.constant(1e9), is_kept))
    saved = RULE.next_state(state, seen, outer, applied).as_table()
    return LayerState.from_table(saved), following, level, applied


def run(batches):
    """log2 of the scaled peak at each applied step, the number of skips, and the outer scale."""
    first = (1.0, closed_loop.FIRST_TARGET, closed_loop.FIRST_CEILING)
    state = LayerState.from_table(tf.constant([[v, v] for v in first]))
    outer = OuterState.initial(2.0**15)
    levels = []
    for *numbers, near_underflow in batches:
        arguments = [
            *(tf.constant(float(number)) for number in numbers),
            tf.constant(near_underflow),
        ]
        state, outer, level, applied = step(state, outer, *arguments)
        levels += [math.log2(level)] if applied else []
    return levels, len(batches) - len(levels), float(outer.dynamic_scale)


@settings(max_examples=25)
@given(st.integers(-10, 32), st.integers(-60, 40))
def test_any_gain_settles_with_few_skips(gain, peak):
    levels, skips, _ = run([Batch(gain, peak)] * 20)
    assert skips <= 3
    assert min(2, 7 - gain) - 12 <= levels[-1] <= 14 - max(gain, 0)


@settings(max_examples=25)
@given(st.integers(0, 12), st.integers(-40, 40))
def test_near_underflow_no_step_has_less_range_than_under_one_scale(gain, peak):
    levels, skips, _ = run([Batch(gain, peak, near_underflow=True)] * 12)
    one_scale = min(peak + 15, 15 - gain)
    assert skips <= 2 and min(levels) >= one_scale


def test_the_outer_scale_is_kept_where_it_serves():
    assert run([Batch(peak=-7)] * 5)[0] == [8] * 5


def test_a_jump_in_the_loss_skips_nothing():
    assert run([Batch(peak=peak) for peak in (-20, 30, -50, 0)])[1] == 0


def test_an_overflow_at_a_raised_scale_spares_the_outer_one():
    assert run([Batch(), Batch(gain=18)])[1:] == (1, 2**15)
    assert run([Batch(peak=-7), Batch(gain=18, peak=-7)])[1:] == (1, 2**14)


def test_an_overflow_that_is_not_observed_costs_under_one_step_in_a_hundred():
    for hidden_gain in (12, 18):
        assert run([Batch(hidden_gain=hidden_gain)] * 1000)[1] < 10


def test_steps_are_seldom_skipped_for_underflow():
    batches = [Batch(gain=i * 7 % 5, peak=10 + i / 40, near_underflow=True) for i in range(400)]
    assert run(batches)[1] <= 4


def test_precision_is_back_one_step_after_overflows_that_no_scale_cured():
    for length in range(1, 10):
        levels, _, _ = run([Batch()] * 5 + [Batch(gain=99)] * length + [Batch()] * 3)
        assert levels[-1] >= -7
