import math

import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

from tf_mixed.optimizers.outer_rule import Evidence, OuterRule, OuterState

GOOD, OVERFLOW, NAN = "good", "overflow", "nan"


def scales(rule, events, start=1024.0, gradient=1.0):
    state, seen = OuterState.initial(start), []
    for event in events:
        flags = (event == GOOD, event != NAN, gradient)
        state = rule.next_state(state, Evidence(*map(tf.constant, flags)))
        seen.append(float(state.dynamic_scale))
    assert int(state.skipped_steps) == sum(event != GOOD for event in events)
    return seen


def plain_python(rule, events, scale=1024.0, gradient=1.0):
    """The rule as docs/optimizers.md states it."""
    good = skips = nans = debt = 0
    worked = before = scale
    for event in events:
        if nans >= 3 and event != NAN:
            scale = before
        if event == GOOD:
            used, good = scale, good + 1
            if good >= rule.growth_steps:
                scale, good, debt = scale * rule.growth_factor, 0, max(debt - 1, 0)
            fitting = 2.0 ** math.floor(math.log2(65504 / gradient))
            if skips >= 8 and fitting >= 256 * used:
                scale = max(scale, min(fitting, worked))
            worked, skips, nans = used, 0, 0
        else:
            skips, nans = skips + 1, nans + 1 if event == NAN else 0
            before = scale if nans == 1 else before
            if nans != 1 or debt < 8:
                good = 0
                if skips >= rule.hysteresis:
                    undo = event == OVERFLOW and scale > worked * rule.growth_factor
                    scale = worked if undo else scale * rule.backoff_factor
                    debt += nans == 1
        scale = min(max(scale, rule.min_scale), rule.max_scale)
        yield scale


RULES = st.builds(
    OuterRule,
    st.integers(1, 5),
    st.sampled_from([2.0, 4.0]),
    st.sampled_from([0.5, 0.125]),
    st.integers(1, 3),
    st.sampled_from([2.0**-20, 64.0]),
    st.sampled_from([4096.0, 2.0**32]),
)
RUNS = st.lists(st.tuples(st.sampled_from([GOOD, OVERFLOW, NAN]), st.integers(1, 10)), max_size=8)


@settings(max_examples=60)
@given(RULES, RUNS, st.sampled_from([1.0, 1e6]))
def test_agrees_with_a_plain_python_model(rule, runs, gradient):
    events = [event for event, length in runs for _ in range(length)]
    expected = list(plain_python(rule, events, gradient=gradient))
    assert scales(rule, events, gradient=gradient) == expected


def test_hysteresis_counts_overflows_in_a_row():
    events = [OVERFLOW, GOOD, OVERFLOW, OVERFLOW, OVERFLOW]
    assert scales(OuterRule(hysteresis=2), events) == [1024, 1024, 1024, 512, 256]


def test_a_run_of_bad_losses_leaves_the_scale_where_it_was():
    assert scales(OuterRule(), [NAN] * 5 + [GOOD]) == [512, 256, 128, 64, 32, 1024]


def test_scattered_bad_losses_do_not_wear_the_scale_down():
    assert scales(OuterRule(), [NAN, GOOD] * 30)[-1] == 4


def test_returns_after_a_long_run_unless_the_gradient_needs_the_low_scale():
    run = [OVERFLOW] * 10 + [GOOD]
    assert scales(OuterRule(), run)[-1] == 1024
    assert scales(OuterRule(), run, gradient=1e4)[-1] == 1
    assert scales(OuterRule(), [*run, OVERFLOW, GOOD])[-2:] == [1, 1]
