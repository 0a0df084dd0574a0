"""The comparisons that the other tests rely on can fail."""

import numpy as np
import pytest
from pytest import approx

from tests.helpers import tools

ONES, ZEROS = np.ones(2), np.zeros(2)
not_finite = pytest.mark.parametrize("bad", [np.array([1, np.nan]), np.array([1, np.inf])])


@not_finite
def test_a_gradient_that_is_not_finite_counts_wherever_it_stands(bad):
    for gradients in ([bad, ONES], [ONES, bad]):
        assert tools.worst_error(gradients, [ONES, ONES]) == np.inf
        assert np.isnan(tools.flushed_share(gradients, [ONES, ONES]))


def test_only_zero_is_close_to_zero():
    assert tools.worst_error([ZEROS], [ZEROS]) == 0
    assert tools.worst_error([ZEROS, 1.5 * ONES], [ZEROS, ONES]) == approx(0.5)
    assert tools.worst_error([ONES, 1e-30 * ONES], [ONES, ZEROS]) == np.inf
    assert tools.flushed_share([ZEROS, ZEROS], [ZEROS, ONES]) == 0.5


@pytest.mark.parametrize("exact", [np.float16([300, 400]), np.float32([3e-30, 4e-30])])
def test_the_error_holds_where_squares_leave_the_format(exact):
    assert tools.worst_error([2 * exact], [exact]) == approx(1)


@not_finite
@pytest.mark.parametrize(
    "compare", [tools.worst_error, tools.flushed_share, tools.assert_same, tools.assert_close]
)
def test_what_is_not_finite_does_not_match_itself(compare, bad):
    compare([ONES, ONES], [ONES, ONES])
    with pytest.raises(AssertionError):
        compare([ONES, bad], [ONES, bad])


@pytest.mark.parametrize("compare", [tools.worst_error, tools.flushed_share, tools.assert_same])
@pytest.mark.parametrize(("first", "second"), [([], []), ([ONES], [np.float64(1)])])
def test_empty_lists_and_other_shapes_are_refused(compare, first, second):
    with pytest.raises(AssertionError):
        compare(first, second)
