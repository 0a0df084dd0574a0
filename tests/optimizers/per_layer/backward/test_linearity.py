"""Every op in the tables is scaled numerically, in every input that the tables claim."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from benchmarks.zoo.models import normal
from tests.helpers import tools
from tf_mixed.compat import tf_graphs
from tf_mixed.optimizers.base import step_of
from tf_mixed.optimizers.per_layer.backward import linearity

raw, nn = tf.raw_ops, tf.nn
W2, W3 = normal(2, 2, 4, 4), normal(2, 2, 2, 1, 1)


def _lists(x):
    items = raw.TensorListFromTensor(tensor=x, element_shape=x.shape[1:])
    shape = {"element_shape": x.shape[1:], "element_dtype": x.dtype}
    items = raw.TensorListSetItem(input_handle=items, index=0, item=2 * x[1])
    first = raw.TensorListGetItem(input_handle=items, index=0, **shape)
    first += raw.TensorListStack(input_handle=items, **shape)
    return raw.TensorListGather(input_handle=items, indices=[1, 0], **shape) + first


# These functions and their gradients hold every op of the tables.
FORWARD = [
    lambda x: (
        raw.EluGrad(gradients=x, outputs=x) + raw.SeluGrad(gradients=tf.identity(x), outputs=x)
    ),
    lambda x: raw.SoftplusGrad(gradients=x, features=tf.identity(x)),
    lambda x: tf.dynamic_stitch([[0], [1]], [x[:1], x[1:]]),
    *(nn.relu, nn.relu6, nn.leaky_relu, nn.softplus, nn.softsign, tf.tanh),
    *(tf.sigmoid, tf.cumsum, tf.reduce_mean, tf.stop_gradient, tf.transpose, _lists),
    lambda x: tf.sqrt(x * x + 1) + tf.math.rsqrt(x * x + 1) + tf.math.reciprocal(x * x + 1),
    lambda x: tf.math.divide_no_nan(x, x + 9) - tf.math.multiply_no_nan(x, x) / 3,
    lambda x: raw.Add(x=x, y=-x * x) + tf.add_n([x, x]) + tf.fill([4], x[0, 0, 0, 0]),
    lambda x: nn.bias_add(x, x[0, 0, 0]),
    lambda x: tf.cast(x, tf.float64),
    lambda x: nn.avg_pool2d(x, 2, 2, "SAME") + nn.max_pool2d(x, 2, 2, "SAME"),
    lambda x: raw.MaxPoolV2(input=x, ksize=[1, 2, 2, 1], strides=[1, 2, 2, 1], padding="SAME"),
    lambda x: nn.avg_pool3d(x[..., None], 2, 2, "SAME") + nn.max_pool3d(x[..., None], 2, 2, "SAME"),
    lambda x: nn.conv2d(x, W2 * x[0, 0, 0, 0], 1, "SAME"),
    lambda x: nn.depthwise_conv2d(x, W2 * x[0, 0, 0, 0], [1] * 4, "SAME"),
    lambda x: nn.conv3d(x[..., None], W3 * x[0, 0, 0, 0], [1] * 5, "SAME"),
    lambda x: x @ x + tf.einsum("abcd,abde->abce", x, x) + x[0, 0] @ x[0, 1],
    lambda x: raw.BatchMatMulV3(x=x, y=x, Tout=x.dtype),
    lambda x: tf.compat.v1.nn.fused_batch_norm(x, *tf.unstack(tf.cast(x[0, 0, :2], "float32")))[0],
    lambda x: tf.image.resize(x, (6, 6), "bilinear") + tf.image.resize(x, (6, 6), "bicubic"),
    lambda x: tf.image.resize(x, (6, 6), "nearest"),
    lambda x: tf.space_to_batch(x, [2, 2], [[0, 0], [0, 0]]),
    lambda x: nn.space_to_depth(x, 2),
    lambda x: tf.pad(tf.pad(x, [[1, 1]] * 4), [[1, 1]] * 4, "REFLECT"),
    lambda x: tf.roll(tf.reverse(x, [1]), 1, 2) + tf.reverse_sequence(x, [2, 3], 1, 0),
    lambda x: tf.concat(tf.split(x, 2, 1) + tf.split(x, [1, 3], 1), 1),
    lambda x: tf.stack(tf.unstack(tf.squeeze(tf.expand_dims(x, 0)))),
    lambda x: tf.tile(tf.ensure_shape(x, x.shape), [2, 1, 1, 1]) + tf.slice(x, [0] * 4, [1] * 4),
    lambda x: tf.broadcast_to(tf.linalg.band_part(x, 1, 0), (3, 2, 4, 4, 4)),
    lambda x: tf.gather(x, [1, 1], axis=1) + tf.gather_nd(x, [[0, 1, 1]]),
    lambda x: tf.dynamic_partition(x, [0, 1], 2)[0],
    lambda x: tf.where(x > 0, x, 2 * x) + tf.compat.v1.where(x > 0, x, 3 * x),
    lambda x: tf.tensor_scatter_nd_add(tf.tensor_scatter_nd_update(x, [[0]], x[1:]), [[1]], x[:1]),
]


def scaled(tensor):
    if tensor.dtype != tf.variant:
        return 4 * tensor
    stacked = as_tensor(tensor)
    return raw.TensorListFromTensor(tensor=4 * stacked, element_shape=[4, 4, 4])


def as_tensor(tensor):
    if tensor.dtype != tf.variant:
        return tensor
    return raw.TensorListStack(input_handle=tensor, element_shape=[4, 4, 4], element_dtype="float")


def claims(op):
    if op.type in linearity.BILINEAR:
        return [(position,) for position in linearity.BILINEAR[op.type]]
    if op.type in linearity.VARIADIC:
        return [tuple(i for i, tensor in enumerate(op.inputs) if tensor.dtype.is_floating)]
    return [linearity.LINEAR[op.type]]


TABLES = {*linearity.LINEAR, *linearity.BILINEAR, *linearity.VARIADIC}


@pytest.fixture(scope="module")
def comparisons():
    @tf.function(autograph=False)
    def run(x):
        for forward in FORWARD:
            y = forward(x)
            if forward is not _lists:
                tf.gradients(tf.sin(y), x)
        keras.ops.slice_update(x, [1, 0, 0, 0], x[:1])  # under XLA, the gradient of a slice
        pairs = {op_type: [] for op_type in TABLES}
        for op in x.graph.get_operations():
            if (
                op.type in TABLES
                and op.outputs[0].dtype not in (tf.int32, tf.int64, tf.bool)
                and len(pairs[op.type]) < 4
            ):
                for positions in claims(op):
                    if op.type == "Cast" and not op.inputs[0].dtype.is_floating:
                        continue
                    inputs = [scaled(t) if i in positions else t for i, t in enumerate(op.inputs)]
                    copy = tf_graphs.copy_op(op, inputs, [])
                    outputs = list(zip(copy.outputs, op.outputs, strict=True))[:3]
                    pairs[op.type] += [(as_tensor(a), as_tensor(b)) for a, b in outputs]
        return pairs

    return run(tf.constant(normal(2, 4, 4, 4)))


@pytest.mark.parametrize("op_type", sorted(TABLES))
def test_scaling_the_linear_inputs_scales_the_outputs(comparisons, op_type):
    for copy, original in comparisons[op_type]:
        tools.assert_close(copy, 4 * original, rtol=1e-5, atol=1e-6)
    assert any(np.any(original) for _, original in comparisons[op_type])


@pytest.mark.parametrize("index", range(len(FORWARD)))
def test_the_ops_run_in_float32_and_on_narrow_gradients(index):
    weight, optimizer = tf.Variable(normal(2, 4, 4, 4)), tools.Adaptive(tools.Recorder(), 8)

    def both():
        with tf.GradientTape() as tape:
            half = tf.cast(weight, tf.float16)
            y = tf.cast(FORWARD[index](half), tf.float16) + half[0, 0, 0, 0] / 64
            y = tf.reshape(y, [-1, 1]) @ tf.constant([[0.5, -0.125]], tf.float16)
            loss = optimizer.scale_loss(tf.sin(tf.cast(y, tf.float32)))
        plain = tape.gradient(loss, [weight])
        return plain[0] / 8, optimizer.unscale_gradients(plain, [weight])[0]

    traced = tf.function(both, autograph=False).get_concrete_function()
    kinds = {op.type for op in traced.graph.get_operations()}
    if kinds & {"AvgPool3D", "BatchMatMulV3"}:  # on a CPU, only XLA has them in float16
        traced = tf.function(both, autograph=False, jit_compile=True)
    plain, ours = traced()
    assert np.any(plain) and tools.worst_error([ours], [plain]) < 0.01


def test_a_slice_under_xla_is_scaled_through():
    """KerasHub's position embeddings take one, and XLA's gradient of it is an op of its own."""
    weight, optimizer = tf.Variable(normal(8, 4)), tools.Adaptive(tools.Recorder())

    @tf.function(autograph=False, jit_compile=True)
    def gradient():
        with tf.GradientTape() as tape:
            rows = keras.ops.slice(tf.cast(weight, tf.float16), (0, 0), (2, 4))
            y = tf.cast(rows @ tf.ones([4, 1], tf.float16), tf.float32)
            loss = optimizer.scale_loss(1e-15 * tf.reduce_sum(y))
        plain = tape.gradient(loss, [weight])
        return plain[0], optimizer.unscale_gradients(plain, [weight])[0]

    plain, ours = gradient()
    assert not np.any(plain) and step_of(optimizer).scaler.fallback_ops == ()
    tools.assert_close(ours, np.repeat([1e-15, 0], [8, 24]).reshape(8, 4), rtol=1e-3)
