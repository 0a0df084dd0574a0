import keras
import numpy as np
import pytest
from keras import layers

import tf_mixed
from benchmarks.zoo import models
from tests.helpers import tools
from tf_mixed.compat import keras_layers

X = models.normal(16, 8)


def in_float32(model):
    named = [
        x
        for x in keras_layers.all_layers(model)
        if not isinstance(x, keras.Model | layers.InputLayer)
    ]
    return {layer.name for layer in named if layer.compute_dtype == "float32"}


def assert_close(mixed, model, x, tolerance=0.01):
    expected = model(x).numpy()
    assert expected.any() and tools.worst_error([mixed(x).numpy()], [expected]) < tolerance


def chain(*parts):
    return keras.Sequential([keras.Input((8,)), *parts])


def dense(name, gain=1.0):
    return layers.Dense(
        8, name=name, kernel_initializer=keras.initializers.RandomNormal(0, gain / 3)
    )


@pytest.mark.parametrize(("dtype", "tolerance"), [("float16", 0.005), ("bfloat16", 0.05)])
def test_outputs_unsafe_and_named_layers_stay_in_float32(dtype, tolerance):
    inner = chain(dense("named"), dense("inner"), layers.Lambda(lambda x: keras.ops.tanh(x)))
    model = chain(
        dense("a"), inner, layers.Softmax(name="softmax"), layers.ReLU(name="relu"), dense("out")
    )
    model.get_layer("a").trainable = False
    mixed = tf_mixed.to_mixed(model, keep_float32=["named", layers.ReLU], dtype=dtype)
    assert in_float32(mixed) == {"named", "softmax", "relu", "out"}
    assert mixed.get_layer("a").compute_dtype == dtype and not mixed.get_layer("a").trainable
    assert mixed.dtype_policy.name == f"mixed_{dtype}" and isinstance(mixed, keras.Sequential)
    tools.assert_same(mixed.get_weights(), model.get_weights())
    assert not {id(w) for w in mixed.weights} & {id(w) for w in model.weights}
    assert all(x.compute_dtype == "float32" for x in keras_layers.all_layers(model))
    assert_close(mixed, model, X, tolerance)


@pytest.mark.parametrize(
    ("parts", "factor", "kept"),
    [
        (
            lambda: [dense("a"), dense("up", 1e6), dense("high"), dense("down", 1e-6), dense("b")],
            1,
            {"up", "high", "down"},
        ),
        (lambda: [dense("down", 1e-6), dense("b")], 1e6, {"down"}),
    ],
)
def test_a_sample_keeps_what_overflows_and_no_more(parts, factor, kept, tmp_path):
    model, x = chain(*parts(), dense("out")), X * np.float32(factor)
    assert not tf_mixed.all_finite(tf_mixed.to_mixed(model)(x))
    mixed = tf_mixed.to_mixed(model, sample=x)
    assert in_float32(mixed) == {*kept, "out"}
    mixed.save(tmp_path / "mixed.keras")
    for copy in (mixed, keras.saving.load_model(tmp_path / "mixed.keras")):
        assert_close(copy, model, x)


def test_overflows_inside_attention_and_in_a_raw_op_are_found():
    inputs = keras.Input((2, 4))
    hidden = layers.Dense(4, name="a")(inputs)
    hidden = layers.MultiHeadAttention(1, 4, name="attention")(hidden * 3e3, hidden * 3e3) / 3e3
    hidden = layers.LayerNormalization(name="norm")(layers.Dense(4, name="b")(hidden) * 1e6)
    model, x = keras.Model(inputs, layers.Dense(2, name="out")(hidden)), X.reshape(-1, 2, 4)
    mixed = tf_mixed.to_mixed(model, x)
    assert {"attention", "b", "norm"} <= in_float32(mixed) and "a" not in in_float32(mixed)
    assert_close(mixed, model, x, 0.05)


def test_large_token_ids_given_as_floats_are_not_rounded():
    model, x = chain(layers.Embedding(5000, 4), dense("out")), np.full((2, 8), 4097, "float32")
    assert_close(tf_mixed.to_mixed(model), model, x)


class Subclassed(keras.Model):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.out, self.first, self.second = dense("out"), dense("first", 1e-6), dense("second")

    def call(self, x):
        return self.out(self.second(self.first(x)))


def test_a_subclassed_model():
    model, x = Subclassed(), X * np.float32(1e6)
    mixed = tf_mixed.to_mixed(model, x)
    assert in_float32(mixed) == {"first", "out"}
    assert_close(mixed, model, x)


def test_an_application_s_predictions_stay_within_rounding():
    model = keras.applications.VGG16(False, None, input_shape=(32, 32, 3))
    assert_close(tf_mixed.to_mixed(model), model, 100 * models.normal(1, 32, 32, 3))


def test_mistakes_are_named():
    with pytest.raises(ValueError, match="no such layer"):
        tf_mixed.to_mixed(chain(dense("a")), keep_float32=["b"])
    with pytest.raises(ValueError, match="bfloat16"):
        tf_mixed.to_mixed(chain(dense("a")), dtype="int8")
    with pytest.raises(ValueError, match="not built"):
        tf_mixed.to_mixed(Subclassed())


def test_adapted_statistics_vocabularies_and_frozen_variables_are_copied():
    x, normalization, lookup = 100 + 10 * X, layers.Normalization(), layers.IntegerLookup()
    normalization.adapt(x)
    model = chain(normalization, dense("a"), dense("out"))
    model.get_layer("a").bias.trainable = False
    mixed = tf_mixed.to_mixed(model, x)
    assert_close(mixed, model, x)
    assert not mixed.get_layer("a").bias.trainable

    lookup.adapt(ids := 7 * models.labels(4, 8))
    parts = [keras.Input((8,), dtype="int64"), lookup, layers.Embedding(9, 4), dense("out")]
    model = keras.Sequential(parts)
    assert_close(tf_mixed.to_mixed(model), model, ids)


class Holder(keras.Model):
    def __init__(self, body):
        super().__init__()
        self.large, self.small, self.body = dense("large"), dense("small"), body

    def call(self, x):
        return {"large": self.large(h := self.body(x)) * 1e6, "small": self.small(h)}

    def get_config(self):
        return {"body": self.body}


def test_a_layer_in_the_config_is_copied_and_an_op_after_the_last_layer_counts():
    model = Holder(dense("body"))
    mixed = tf_mixed.to_mixed(model, X)
    assert (model.body.compute_dtype, mixed.body.compute_dtype) == ("float32", "float16")
    assert tf_mixed.all_finite(mixed(X))
