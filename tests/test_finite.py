import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from tests.helpers.tools import in_mode
from tf_mixed import all_finite, floats


@settings(max_examples=150)
@given(st.sampled_from(["float16", "float32", "float64"]).flatmap(lambda d: arrays(d, 5)))
def test_agrees_with_numpy(array):
    assert bool(all_finite([array])) == np.isfinite(array).all()


@pytest.mark.parametrize("mode", ["graph", "xla"])
@pytest.mark.parametrize("dtype", [tf.float16, tf.bfloat16, tf.float32])
def test_finds_one_bad_entry_anywhere_among_the_largest_values(mode, dtype):
    check = in_mode(mode, lambda tensor: all_finite([None, tensor]))
    large = np.full(100_003, dtype.max, dtype.as_numpy_dtype)
    assert check(large)
    for position in (0, 50_001, -1):
        for bad in (np.nan, np.inf, -np.inf):
            spoiled = large.copy()
            spoiled[position] = bad
            assert not check(spoiled)


def test_structures():
    assert all_finite([]) and all_finite([None, tf.constant([1]), tf.zeros([0])])
    assert not all_finite({"a": [tf.Variable(np.inf)]})
    assert not all_finite(tf.IndexedSlices(tf.constant([[np.nan]]), tf.constant([0])))
    assert not all_finite(tf.SparseTensor([[0]], [np.inf], [3]))
    assert not all_finite(tf.constant([complex(0, np.inf)]))


def test_is_compiled_inside_a_plain_graph():
    graph = tf.function(all_finite).get_concrete_function([tf.ones(3)]).graph
    assert any("_XlaMustCompile" in op.node_def.attr for op in graph.get_operations())


@given(st.floats(floats.SMALLEST_SCALE, floats.LARGEST_SCALE, width=32))
def test_floor_to_power_of_two(value):
    assert float(floats.floor_to_power_of_two(tf.constant(value))) == 2.0 ** (
        np.frexp(value)[1] - 1
    )
