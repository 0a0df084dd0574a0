"""A switched product gives the real products' results, by ops that a card can run."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from tensorflow.python.framework import kernels

import tf_mixed
from benchmarks.zoo.models import normal
from tests.helpers import tools
from tf_mixed import finite
from tf_mixed.autocasting.check import subjects, trial
from tf_mixed.autocasting.products import switches
from tf_mixed.compare.batches import Batch
from tf_mixed.graph import walk

X = normal(4, 6, 6, 4)


def trial_of_every_kind():
    parts = [
        *(layers.Conv2D(4, 3), layers.DepthwiseConv2D(3, padding="same")),
        *(layers.Conv2DTranspose(4, 2), layers.Dense(4, dtype="float16", trainable=False)),
        *(layers.EinsumDense("abcd,de->abce", (5, 5, 4)), layers.Dense(4)),
    ]
    model = tf_mixed.autocast(keras.Sequential([keras.Input(X.shape[1:]), *parts]))
    subject = subjects.of_loss(model, "", lambda batch: model(batch.x) ** 2)
    return model, trial.Trial(model, subject, batch := Batch(tf.constant(X)), False), batch


def test_the_shares_choose_float32_float16_or_a_mix():
    model, made, batch = trial_of_every_kind()
    runs = [made.run(batch, made.trace.products, trial.Shares(s, s)) for s in (0, 1, 1 / 16)]
    exact, rounded, mixed = (run.outputs[0] for run in runs)
    assert len(made.trace.products) == 6
    error = tools.worst_error([rounded], [exact])
    assert 1e-4 < error < 2e-3 and 16 * tools.worst_error([mixed], [exact]) == pytest.approx(
        error, 0.5
    )
    assert tools.worst_error([rounded], [np.ravel(tf.function(model)(X))]) < error / 4
    assert (
        tools.worst_error([exact], [np.ravel(tf_mixed.autocast(model, dtype="float32")(X))]) < 1e-5
    )


def test_a_card_has_a_kernel_for_each_op_of_a_branch(monkeypatch):
    """TensorFlow places no op of a branch, and moves none of its integers from or to the host."""
    monkeypatch.setattr(finite, "on_cpu", lambda: False)
    monkeypatch.setattr(switches, "_BRANCHES", {})
    trial_of_every_kind()
    graphs = [branch.graph for branches in switches._BRANCHES.values() for branch in branches]
    ops = walk.nested_ops([op for graph in graphs for op in graph.get_operations()])
    assert not any(tensor.dtype == tf.int32 for graph in graphs for tensor in graph.inputs)
    assert {"Conv2DBackpropInput", "Einsum", "Cast"} < {op.type for op in ops}

    def suits(kernel, op):
        is_allowed = (
            op.node_def.attr[c.name].type in c.allowed_values.list.type for c in kernel.constraint
        )
        return kernel.device_type in ("GPU", "DEFAULT") and all(is_allowed)

    for op in ops:
        assert any(suits(k, op) for k in kernels.get_registered_kernels_for_op(op.type).kernel), op
        assert op.type != "Cast" or tf.int32 not in (op.inputs[0].dtype, op.outputs[0].dtype)
