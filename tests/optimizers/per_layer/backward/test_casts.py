import functools

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from tf_mixed import floats
from tf_mixed.optimizers.per_layer.backward import casts

NORMAL = st.floats(width=32, allow_subnormal=False).filter(lambda x: not 0 < abs(x) < 2.0**-60)


@functools.cache
def compiled(function, xla):
    return tf.function(function, jit_compile=xla, autograph=False)


@pytest.mark.parametrize("xla", [False, True])
@settings(max_examples=200)
@given(arrays.arrays("float32", 4, elements=NORMAL), st.integers(-40, 40))
def test_a_site_rounds_as_a_cast_does_and_loses_no_news(xla, wide, exponent):
    scale = np.float32(2.0**exponent)
    narrow, peak = compiled(casts.narrowed_and_measured, xla)(wide, tf.constant(scale))
    with np.errstate(over="ignore"):
        expected = (wide * scale).astype("float16")
    finite = np.isfinite(wide)
    assert narrow.numpy()[finite].tolist() == expected[finite].tolist()
    assert not np.isfinite(narrow.numpy()[~finite]).any()

    assert np.isfinite(peak) == finite.all()
    if finite.all():
        exact, measured = float(np.abs(wide).max()) * float(scale), float(peak) * float(scale)
        assert (measured > 0) == (exact > 0)
        assert min(measured, 2**16) == pytest.approx(min(exact, 2**16), rel=1e-3, abs=2.0**-24)


@given(st.integers(-120, 120), st.floats(1, 1.99))
def test_powers_of_two_are_exact(exponent, mantissa):
    assert float(floats.power_of_two(tf.constant(exponent + mantissa - 1))) == 2.0**exponent
    value = tf.constant(mantissa * 2.0**exponent)
    assert float(floats.inverse_power_of_two(value)) == 2.0**-exponent


@pytest.mark.parametrize("bad", [-7.0, np.nan, np.inf])
def test_peaks_keep_their_order_and_see_every_entry(bad):
    shapes = [(3,), (200, 100), (), (2, 90, 130), (0, 4)]
    tensors = [np.full(shape, i, "float16") for i, shape in enumerate(shapes)]
    tensors[1][-1, -1] = bad
    peaks = compiled(floats.peaks, True)(list(map(tf.constant, tensors)))
    assert peaks.numpy().tolist() == [0, 7 if bad == -7 else np.inf, 2, 3, 0]
