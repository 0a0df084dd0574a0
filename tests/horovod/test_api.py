"""What needs no second rank."""

import ast
import inspect
from pathlib import Path

import h5py
import horovod
import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

import tf_mixed.horovod as hvd
from tests.helpers import tools
from tf_mixed.horovod import compression, pinning
from tf_mixed.optimizers.base import step_of
from tf_mixed.optimizers.on_demand import OnDemandLossScaleOptimizer

ELASTIC = [name for name in hvd.elastic.__all__ if name.endswith("Callback")] + ["KerasState"]


def horovod_arguments(file, name):
    """From the source, since Horovod's Keras module does not import everywhere."""
    tree = ast.parse((Path(horovod.__file__).parent / "tensorflow" / file).read_text())
    node = next(n for n in ast.walk(tree) if getattr(n, "name", None) == name)
    if isinstance(node, ast.ClassDef):
        node = next(n for n in node.body if getattr(n, "name", None) == "__init__")
    names = [argument.arg for argument in node.args.args if argument.arg != "self"]
    defaults = [eval(ast.unparse(default), vars(hvd)) for default in node.args.defaults]
    return list(
        zip(names, [inspect.Parameter.empty] * (len(names) - len(defaults)) + defaults, strict=True)
    )


@pytest.mark.parametrize(
    ("file", "ours"),
    [
        *(("keras/__init__.py", f) for f in (hvd.DistributedOptimizer, hvd.load_model)),
        *(("keras/__init__.py", f) for f in (hvd.allreduce, hvd.allgather, hvd.broadcast)),
        ("__init__.py", hvd.DistributedGradientTape),
        *(("__init__.py", f) for f in (hvd.PartialDistributedGradientTape, hvd.grouped_allreduce)),
        ("__init__.py", hvd.grouped_reducescatter),
        *(("mpi_ops.py", f) for f in (hvd.alltoall, hvd.grouped_allgather, hvd.broadcast_)),
        ("../keras/__init__.py", hvd.PartialDistributedOptimizer),
        *(("keras/elastic.py", getattr(hvd.elastic, name)) for name in ELASTIC),
        ("functions.py", hvd.broadcast_variables),
        *(("keras/callbacks.py", getattr(hvd.callbacks, name)) for name in hvd.callbacks.__all__),
    ],
)
def test_arguments_and_defaults_are_horovod_s(file, ours):
    expected = horovod_arguments(file, ours.__name__)
    given = [(p.name, p.default) for p in inspect.signature(ours).parameters.values()]
    assert given[: len(expected)] == expected


def test_what_is_not_honoured_is_refused_by_name():
    with pytest.raises(ValueError, match="process_set"):
        hvd.DistributedOptimizer(keras.optimizers.SGD(), process_set=object())
    with pytest.raises(AttributeError, match="does not support `broadcast_global_variables`"):
        hvd.broadcast_global_variables  # noqa: B018
    with pytest.raises(ValueError, match="`local_layers` must be"):
        hvd.PartialDistributedOptimizer(keras.optimizers.SGD(), local_layers=["dense"])
    with pytest.raises(ValueError, match="Adasum` cannot be compressed"):
        hvd.DistributedOptimizer(
            keras.optimizers.SGD(), op=hvd.Adasum, compression=hvd.Compression.fp16
        )
    with pytest.raises(ValueError, match="`op` must be"):
        hvd.DistributedOptimizer(keras.optimizers.SGD(), op=hvd.Max)


def test_a_schedule_that_a_window_slows_is_warned_of():
    schedule = keras.optimizers.schedules.CosineDecay(0.1, 100)
    with pytest.warns(UserWarning, match="once in 4 batches.*divide its numbers of steps by 4"):
        hvd.DistributedOptimizer(keras.optimizers.SGD(schedule), backward_passes_per_step=4)
    hvd.DistributedOptimizer(keras.optimizers.SGD(0.1), backward_passes_per_step=4)


def test_an_hdf5_file_whose_state_does_not_fit_is_refused(tmp_path):
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
    model.compile("adam", "mean_squared_error")
    model.optimizer.build(model.trainable_variables)
    model.save(path := tmp_path / "model.h5")
    assert len(hvd.load_model(path).optimizer.inner_optimizer.variables) == 6
    with h5py.File(path, "r+") as file:  # Keras 2 has no variable for the rate
        names = list(file["optimizer_weights"].attrs["weight_names"])
        file["optimizer_weights"].attrs["weight_names"] = names[:1] + names[2:]
    with pytest.raises(ValueError, match=r"does not fit Keras 3's Adam.*compile=False"):
        hvd.load_model(path)


def test_a_bare_optimizer_s_constant_scale_is_kept():
    optimizer = hvd.DistributedOptimizer(keras.optimizers.SGD(loss_scale_factor=8.0))
    assert float(optimizer.scale_loss(1.0)) == 8


def test_a_float32_step_need_not_call_scale_loss():
    optimizer = hvd.DistributedOptimizer(keras.optimizers.SGD(0.5))
    step_of(optimizer).group = None  # no ranks here
    variable = keras.Variable(1.0)
    tf.function(lambda: optimizer.apply([tf.constant(1.0)], [variable]))()
    assert variable.numpy() == 0.5


def simulated_average(gradients, mode="eager"):
    """Runs the arithmetic of compression for a list of ranks, each with a list of tensors."""
    peaks_of, pack = (tools.in_mode(mode, f) for f in (compression.peaks, compression.pack))
    peaks = tf.constant(np.max([peaks_of(tensors) for tensors in gradients], axis=0))
    buffers = np.stack([pack(tensors, peaks, len(gradients)) for tensors in gradients])
    assert buffers.dtype == np.float16
    flat = tf.reshape(compression.average(buffers), [-1])
    return compression.unpack(flat, peaks, gradients[0], 1.0), buffers


@pytest.mark.slow
def test_the_average_holds_for_4096_ranks():
    values = np.random.default_rng(0).uniform(0.5, 1, (4096, 3)).astype("float32")
    sizes = (1e-12, 1e6)
    gradients = [[tf.constant(s * row) for s in sizes] for row in values]
    averages, buffers = simulated_average(gradients, "graph")
    for size, average in zip(sizes, averages, strict=True):
        np.testing.assert_allclose(average, size * values.mean(0, dtype="float64"), rtol=2e-3)

    # The control: the same numbers, summed in float16 one after another as a ring would.
    terms = buffers[:, 0, 0] / np.float16(4096)
    assert np.cumsum(terms)[-1] < 0.9 * terms.sum(dtype="float64")


@settings(max_examples=40)
@given(st.integers(-110, 120), st.integers(1, 5), st.integers(0, 7))
def test_any_magnitude_arrives_within_two_thousandths(exponent, ranks, length):
    values = (np.random.default_rng(length).uniform(1, 9, (ranks, length)) * 2.0**exponent).astype(
        "float32"
    )
    (average,), _ = simulated_average([[tf.constant(row)] for row in values])
    np.testing.assert_allclose(average, values.mean(0, dtype="float64"), rtol=2e-3)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_bad_value_on_one_rank_arrives_bad(bad):
    (average,), _ = simulated_average([[tf.constant([1.0, 2.0])], [tf.constant([bad, 2.0])]])
    assert not np.isfinite(average[0])


@pytest.mark.parametrize(
    ("policy", "dtype", "scales"),
    [
        ("mixed_float16", None, [1024, 1024]),
        ("float32", "mixed_float16", [1, 1024]),
        ("float32", None, [1, 1]),
    ],
)
@pytest.mark.parametrize("mode", ["eager", "graph"])
def test_an_eager_step_is_scaled_only_if_it_computes_in_float16(policy, dtype, scales, mode):
    keras.mixed_precision.set_global_policy(policy)
    unused = keras.layers.Dense(1, dtype="mixed_float16")  # noqa: F841
    layer = keras.layers.Dense(1, use_bias=False, kernel_initializer="ones", dtype=dtype)
    layer.build((1, 1))
    forward = tools.in_mode(mode, layer)
    optimizer = OnDemandLossScaleOptimizer(keras.optimizers.SGD(0.25))
    optimizer.dynamic_scale.assign(1024)  # as after a resume
    for scale in scales:
        with tf.GradientTape() as tape:
            plain = tf.cast(forward(tf.ones((1, 1))), tf.float32)
            loss = optimizer.scale_loss(plain)
        assert loss / plain == scale
        optimizer.apply(tape.gradient(loss, layer.weights), layer.weights)
    assert layer.kernel.numpy() == 0.5


@pytest.mark.parametrize(
    ("choices", "message"),
    [
        (
            [("a", "x"), ("a", "y"), ("a", "x")],
            r"Ranks \[0, 2\] would share a GPU: a runs 3 ranks on 2",
        ),
        ([("a", "x"), ("b", "y"), ("b", "y")], "b runs 2 ranks on 1"),
        ([("a", "x"), ("b", None)], "Rank 1, on b, sees no GPU"),
    ],
)
def test_too_few_gpus_are_explained(choices, message):
    pinning.check([("a", "x"), ("a", "y"), ("b", "z")])
    pinning.check([("a", None), ("a", None)])
    with pytest.raises(ValueError, match=message):
        pinning.check(choices)
