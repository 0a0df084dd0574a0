"""Quantized layers under `autocast`: QLoRA in float16."""

import keras
import pytest
import tensorflow as tf
from keras import layers

import tf_mixed
from benchmarks.zoo import models
from tests.autocasting import test_autocast
from tests.autocasting.weights import test_storage
from tests.helpers import hub, marks, tools

X, Y = models.normal(8, 16), models.normal(8, 4)


def quantized(mode, dtype="float32", quantize=True):
    keras.utils.set_random_seed(0)
    stack = [layers.Dense(n, "tanh", name=name, dtype=dtype) for n, name in ((16, "c"), (4, "d"))]
    model = keras.Sequential([keras.Input((16,)), *stack])
    if quantize:
        # An older Keras would round the inputs of an int4 layer too.
        weights_only = keras.quantizers.Int4QuantizationConfig(activation_quantizer=None)
        stack[1].quantize(mode, config=weights_only if mode == "int4" else None)
    return model


def gradients(model):
    with tf.GradientTape() as tape:
        loss = tf.reduce_sum(model(tf.constant(X)) * Y) * 1e-12
    return tape.gradient(loss, model.get_layer("c").trainable_weights)


@pytest.mark.parametrize(("mode", "how"), [("int8", "eager"), ("int4", "xla"), ("int4", "graph")])
def test_the_backward_product_is_narrow_and_right(mode, how):
    model = quantized(mode)
    exact = gradients(model)
    tf_mixed.autocast(model, X, keep_float32=["c"])
    assert 1e-6 < tools.worst_error(tools.in_mode(how, gradients)(model), exact) < 0.005
    assert test_autocast.product_types(gradients, model).count("float16") == 1 + (mode == "int4")
    assert tf_mixed.autocast_summary(model).splitlines()[2].split()[6] == "float16"


@pytest.mark.parametrize("mode", ["int8", "int4"])
def test_keep_float32(mode):
    model = quantized(mode)
    exact = gradients(model)
    tools.assert_same(gradients(tf_mixed.autocast(model, keep_float32=["c", "d"])), exact)


@pytest.mark.newest  # under `mixed_float16`, an older Keras fails in such a layer's gradient
def test_to_mixed_converts_an_int4_layer_unless_it_is_kept():
    model = keras.Sequential([quantized("int4"), layers.Dense(1)])
    for kept, dtype in (([], "float16"), (["d"], "float32")):
        copy = tf_mixed.to_mixed(model, X, kept)
        (layer,) = (x for x in copy._flatten_layers() if x.name == "d")
        assert (layer.compute_dtype, layer.quantization_mode) == (dtype, "int4")
        assert tools.worst_error([copy(X)], [model(X)]) < 0.005


@pytest.mark.parametrize("first", ["autocast", "quantize"])
def test_16_bit_weights_can_be_quantized(first):
    model = quantized("int8", "bfloat16", first == "quantize")
    exact = quantized("int8", quantize=False)
    exact.set_weights(quantized("int8", "bfloat16", False).get_weights())
    tf_mixed.autocast(model)
    if first == "autocast":
        model.get_layer("d").quantize("int8")
    assert tools.worst_error(gradients(model), gradients(exact)) < 0.03


@pytest.mark.parametrize(
    "mode", [pytest.param("int4", marks=pytest.mark.slow), *marks.full(["int8"])]
)
def test_fit_with_adapters(mode):
    def build():
        keras.utils.set_random_seed(0)
        model = hub.task()
        for block in model.backbone.blocks:
            for layer in (block.query, block.value, block.out):
                layer.quantize(mode)
        model.backbone.enable_lora(4)
        return model

    exact = test_storage.fitted(build(), lambda o: o)
    found = test_storage.fitted(tf_mixed.autocast(build()), tools.Adaptive, jit_compile=True)
    assert tools.worst_error(found, exact) < 0.02


def test_a_quantized_embedding_passes_its_gradient_on():
    def task(activation_quantizer):
        keras.utils.set_random_seed(0)
        model = hub.task()
        config = keras.quantizers.Int8QuantizationConfig(activation_quantizer=activation_quantizer)
        model.backbone.embedding.quantize(config=config)
        return model

    exact = test_storage.answers(task(None))[1:]
    model = task("default")
    tf_mixed.diagnose(model, hub.TEXTS)
    assert tools.worst_error(test_storage.answers(model)[1:], exact) > 0.5  # as Keras has it
    assert tools.worst_error(test_storage.answers(tf_mixed.autocast(model))[1:], exact) < 0.01
