"""Recomputation beside delayed scaling, retakes, the check and inference, and what it saves."""

import gc

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import tf_mixed
from benchmarks.zoo import models
from benchmarks.zoo.llama import Llama
from tests.helpers import cases, delicate, tools
from tf_mixed.autocasting import marking
from tf_mixed.autocasting.check import checker
from tf_mixed.autocasting.delayed.scale_history import ScaleHistory
from tf_mixed.compare import batches
from tf_mixed.optimizers.base import wrappers_of

X = models.normal(32, 16)
TOKENS = np.random.default_rng(0).integers(0, 16, (4, 12), "int32")
LOSS = keras.losses.SparseCategoricalCrossentropy(from_logits=True)


def blocks(count=2, *more):
    keras.utils.set_random_seed(0)

    def block():
        return keras.Sequential([layers.Dense(32, "relu"), layers.Dropout(0.2), layers.Dense(16)])

    return keras.Sequential([keras.Input((16,)), *(block() for _ in range(count)), *more])


@pytest.mark.parametrize("is_compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_fit_with_a_retake_and_a_batch_in_float32(is_compiled):
    def trained(recompute):
        model = tf_mixed.autocast(blocks(), recompute=recompute, check=False)
        model.compile(keras.optimizers.SGD(1e-3), "mae", jit_compile=is_compiled)
        start = model.get_weights()
        for x in (X, 100 * X, np.r_[1e-9 * X[:16], X[16:]], X):
            model.train_on_batch(x, X)
        history = ScaleHistory.of(wrappers_of(model)[0])
        assert history.read_retakes().retaken_steps >= 2
        return [new - old for new, old in zip(model.get_weights(), start, strict=True)]

    assert tools.worst_error(trained(True), trained(False)) < 0.002


@pytest.mark.slow
@pytest.mark.parametrize("weights", ["float16", pytest.param("int4", marks=pytest.mark.full)])
def test_lora_on_a_transformer(weights):
    def trained(recompute):
        keras.utils.set_random_seed(0)
        keras.mixed_precision.set_global_policy("float16")
        model = tf_mixed.autocast(Llama(128, 2, 16), recompute=recompute)
        for layer in (x for block in model.blocks for x in block.projections):
            if weights == "int4":
                layer.quantize("int4")
        model.enable_lora(2)
        model.compile(keras.optimizers.SGD(0.1), LOSS, jit_compile=True)
        model.fit(TOKENS, TOKENS, 2, verbose=0, shuffle=False)
        return [block.value.lora_kernel_b.numpy() for block in model.blocks]

    assert tools.worst_error(trained(True), trained(False)) < 0.01


def test_the_check_moves_a_product_in_a_block_and_eager_code_follows():
    model, x = delicate.waves()
    exact = cases.answers(model, x)
    with pytest.warns(UserWarning, match="in float32 from now on"):
        tf_mixed.autocast(outer := keras.Sequential([model]), x, recompute=model.name)
    assert len(marking.kept_products(outer)) == 1
    assert tools.worst_error(cases.answers(outer, x), exact) < 0.01


def test_the_check_takes_the_used_part_of_a_long_text(monkeypatch):
    monkeypatch.setattr(checker, "_MOST_BYTES_OF_PART", 0)
    monkeypatch.setattr(checker, "_MOST_TOKENS", 4)
    model = keras.Sequential([layers.Embedding(16, 8), layers.Dense(8)])
    lengths = []
    model(TOKENS)
    tf_mixed.autocast_check(
        tf_mixed.autocast(model), lambda x: lengths.append(x.shape[1]) or model(x), TOKENS
    )
    assert lengths == [12, 4]
    weights, square = tf.constant([[0.0] * 7 + [1.0] * 4 + [0.0]]), tf.ones((1, 12, 12, 3))
    part = batches.shortened(batches.Batch([tf.range(1, 13)[None], square], None, weights), 4)
    assert part.x[0].numpy().tolist() == [[8, 9, 10, 11]] and part.x[1].shape == (1, 4, 4, 3)


def test_inference_is_the_same_program():
    def ops_of(recompute):
        model = tf_mixed.autocast(blocks(), recompute=recompute, check=False)
        model.compile(jit_compile=False)
        return tools.executed_ops(lambda: found.append(model.predict_on_batch(X)))

    found = []
    assert ops_of(True) == ops_of(False)
    tools.assert_same(found[:1], found[1:])
    function = tf.function(tf_mixed.autocast(blocks(), recompute=True), jit_compile=True)
    assert "opt-barrier" not in function.experimental_get_compiler_ir(X)("hlo")


def test_eager_code_keeps_only_the_blocks_inputs():
    def kept(recompute):
        model = tf_mixed.autocast(blocks(3), recompute=recompute)
        with tf.GradientTape():
            model(models.normal(37, 16), training=True)
            found = (x for x in gc.get_objects() if isinstance(x, tf.Tensor))
            return sum(x.shape == (37, 32) for x in found)

    assert kept(True) == 0 < kept(False)


def test_xla_does_not_merge_the_copies_with_their_originals():
    def products(recompute):
        step = tf.function(cases.answers, jit_compile=True)
        model = tf_mixed.autocast(blocks(), recompute=recompute)
        return step.experimental_get_compiler_ir(model, X)("optimized_hlo").count(" dot(")

    assert products(True) >= products(False) + 2


def test_a_step_that_runs_out_of_memory_names_the_argument():
    huge = layers.Lambda(lambda x: x + tf.random.normal([2**50])[0], (16,))
    model = tf_mixed.autocast(blocks(1, huge), check=False)
    model.compile("sgd", "mse", jit_compile=False)
    with pytest.raises(tf.errors.ResourceExhaustedError, match=r"(?s)OOM.*recompute=True"):
        model.train_on_batch(X, X)
