import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import erfinv

from benchmarks.zoo import models
from tests.helpers import tools
from tf_mixed.graph import axes, op_types
from tf_mixed.graph.call import Call
from tf_mixed.optimizers.per_layer.rules.approx_range import ApproxRange
from tf_mixed.optimizers.per_layer.rules.layers import OtherOperand


def paper_factor(g, w, a, t=1e-3, most=16, most_in_all=1024):
    """The paper's rule in NumPy, before rounding. `w` is None at a cast."""
    g = g.astype("float64")
    if w is None:
        logs = np.log(np.abs(g[g != 0]))
        b = np.exp(np.log(6e-8) - logs.mean() - logs.std() * np.sqrt(2) * erfinv(2 * t - 1))
        largest = np.abs(g).max()
    else:
        w, n = w.astype("float64"), w.shape[1]
        b = 6e-8 / (np.sqrt(2) * erfinv(t) * np.sqrt(np.mean(g**2) * np.mean(w**2) * n / 2))
        largest = n * np.abs(g).max() * np.abs(w).max()
    return min(max(b, 1), 65504 / largest, most, most_in_all / a)


@settings(max_examples=100)
@given(
    st.integers(-22, 13),
    st.booleans(),
    st.sampled_from([1.0, 64.0]),
    st.tuples(
        st.sampled_from([1e-3, 0.1]), st.sampled_from([16.0, 1e6]), st.sampled_from([128.0, 1e9])
    ),
)
def test_factor_agrees_with_numpy(exponent, at_cast, accumulated, bounds):
    g = (np.maximum(models.normal(8, 6), 0) * 2.0**exponent).astype("float16")
    w = None if at_cast else models.normal(5, 6).astype("float16")
    product = None if at_cast else OtherOperand(tf.constant(w), tf.constant(6))
    factor = ApproxRange(*bounds).factor(tf.constant(g), accumulated, product)
    expected = paper_factor(g, w, accumulated, *bounds)
    assert float(factor) == pytest.approx(expected, rel=1e-5)


def test_a_whole_backward_pass_chooses_the_scales_that_numpy_does():
    model, x, _, _ = tools.build(lambda: models.deep_sigmoid(8))
    optimizer = tools.Adaptive(keras.optimizers.SGD(0.0), initial_scale=1, rule="approx_range")
    model.compile(optimizer, loss=lambda _, output: 1e-4 * tf.reduce_sum(output, axis=-1))
    model.train_on_batch(x, x[:, :4])

    dense = model.layers[1:]
    outputs = [y.numpy() for y in keras.Model(model.input, [d.output for d in dense])(x)]
    g = np.full((32, 4), 1e-4 / 32)
    scale = 2 ** np.floor(np.log2(paper_factor(g, None, 1)))
    g, expected = g * scale, {"head": scale}
    for layer, below, y in zip(dense[:0:-1], dense[-2::-1], outputs[-2::-1], strict=True):
        kernel = layer.get_weights()[0]
        b = 2 ** np.floor(np.log2(paper_factor(g, kernel, scale)))
        g, scale = (b * g) @ kernel.T * y * (1 - y), scale * b
        expected[below.name] = scale
    assert optimizer.layer_scales == (pytest.approx(expected) if tools.IS_OLDER_KERAS else expected)
    assert len(set(expected.values())) > 3


def test_branches_meet_at_the_largest_scale_that_overflows_none():
    def branch(peak, scale):
        return tf.constant([peak], tf.float16), tf.constant(scale)

    branches = [branch(1000, 1.0), branch(1, 32.0), branch(1, 128.0)]
    assert float(ApproxRange().common_scale(branches)) == 32


@pytest.mark.parametrize(
    ("forward", "weight_shape", "terms"),
    [
        (tf.matmul, (3, 7), 7),
        (lambda x, w: tf.einsum("...c,cde->...de", x, w), (3, 2, 5), 10),
        (lambda x, w: tf.nn.conv2d(x, w, 1, "SAME"), (2, 2, 3, 7), 28),
        (lambda x, w: tf.nn.depthwise_conv2d(x, w, [1] * 4, "SAME"), (2, 2, 3, 2), 8),
        (lambda x, w: tf.nn.conv2d_transpose(x, w, (1, 4, 4, 7), 1), (2, 2, 7, 3), 28),
    ],
)
def test_terms_are_output_units_times_kernel_area(forward, weight_shape, terms):
    @tf.function
    def count(x, w):
        op = tf.gradients(forward(x, w), x)[0].op
        while op.type not in op_types.PRODUCTS:
            op = op.inputs[0].op
        return axes.terms_when_run(Call.of(op))

    assert int(count(tf.ones((1, 4, 4, 3)), tf.ones(weight_shape))) == terms
