"""Nested transformations give float32's answers, under `autocast` and under per-layer scales."""

import pytest

from tests.helpers import marks, nesting
from tests.helpers.nesting import (
    Case,
    attention,
    batch_jacobian,
    check_autocast,
    check_per_layer_scales,
    cond,
    convolutions,
    exported,
    forward_mode,
    function,
    grouped,
    jacobian,
    map_fn,
    pooling,
    recurrent,
    vectorized_map,
    while_loop,
)

pytestmark = pytest.mark.slow
# TensorFlow cannot run every case, even in float32. These it can.
SEEDS = [3, 4, 7, 8, 14, 25, 30, 35]


def test_the_cases_have_every_transformation():
    cases = [*map(nesting.case_of, SEEDS), *(case for _, case in FOUND)]
    found = {transformation for case in cases for transformation in case.inside + case.outside}
    assert found == {*nesting.DERIVATIVES, *nesting.OTHERS}


@pytest.mark.parametrize("seed", marks.full(SEEDS), ids=lambda s: str(nesting.case_of(s)))
def test_random_cases(seed):
    case = nesting.case_of(seed)
    expected = nesting.reference(case)
    for check in nesting.CHECKS:
        check(case, *expected)


FOUND = [
    # Gradients of zero reached a vectorized product's first result, which has no gradient.
    (check_autocast, Case(attention, (), (vectorized_map, exported, jacobian), "graph")),
    # A product had seven axes, and TensorFlow could not broadcast its scales.
    (check_autocast, Case(attention, (batch_jacobian, vectorized_map), (jacobian,), "graph")),
    # Grappler folded a constant into the scale of a row of zeros, and flushed it.
    (check_autocast, Case(recurrent, (batch_jacobian,), (), "graph")),
    # Forward mode differentiated the guard of a product that vectorization had replaced.
    (check_autocast, Case(convolutions, (jacobian, forward_mode), (), "graph")),
    # It also differentiated the rounding of a scale, for which XLA's op has no gradient.
    LONGEST := (check_autocast, Case(attention, (), (batch_jacobian, forward_mode), "xla")),
    # The gradient of max pooling held a `Pad`, which has no third derivative under XLA.
    (check_autocast, Case(pooling, (), (batch_jacobian, forward_mode), "xla")),
    # A list of zeros stayed in float16, since only its copy knew its type.
    (check_per_layer_scales, Case(recurrent, (vectorized_map, function, cond), (), "graph")),
    # The same, where only the loop that it entered knew.
    (check_per_layer_scales, Case(recurrent, (map_fn,), (while_loop,), "xla")),
    # A loaded export kept its saved gradient, which held a tensor of another graph. Without
    # XLA, TensorFlow can run this case only on the CPUs for which it uses oneDNN.
    (check_autocast, Case(grouped, (), (vectorized_map, exported, exported), "xla")),
]


@pytest.mark.parametrize(
    ("check", "case"),
    marks.others_full([x for x in FOUND if x is not LONGEST], FOUND),
    ids=lambda x: getattr(x, "__name__", str(x)),
)
def test_cases_that_once_failed(check, case):
    check(case, *nesting.reference(case))
