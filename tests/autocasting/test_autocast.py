"""`autocast` gives float32's answers, with its products in float16."""

import gc
import weakref

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops

import tf_mixed
from benchmarks.zoo import models
from tests.helpers import cases, marks, tools
from tests.helpers.cases import Custom, chain, dense
from tf_mixed.graph import op_types, walk

X = models.normal(8, cases.WIDTH)


def simple():
    return chain(X, dense("first", "tanh"), dense("second", "relu"))


def product_types(function, *arguments):
    """The type of each product in the graph of `function`."""
    graph = tf.function(function).get_concrete_function(*arguments).graph
    found = walk.nested_ops(graph.get_operations())
    return [op.outputs[0].dtype.name for op in found if op.type in op_types.PRODUCTS]


# XLA may regroup the scales of a product, which shows where its operands leave float16's range.
EXTREME = [cases.added_mask, cases.fully_masked_row, cases.loud_residual, cases.small_activations]


@pytest.mark.parametrize(
    ("builder", "mode"),
    [
        *((builder, "eager") for builder in [*cases.FAULTS, *cases.ORDINARY]),
        *((builder, "graph") for builder in cases.ORDINARY),
        *marks.others_full([(b, "xla") for b in EXTREME], [(b, "xla") for b in cases.FAULTS]),
        *((builder, "xla") for builder in [cases.rematerialized, cases.recurrent]),
    ],
)
def test_outputs_loss_and_gradients_are_float32_s(builder, mode):
    model, x = builder()
    exact = cases.answers(model, x)
    found = tools.in_mode(mode, cases.answers)(tf_mixed.autocast(model), tf.constant(x))
    assert 1e-6 < tools.worst_error(found, exact) < 0.01
    last = tf_mixed.autocast_summary(model).splitlines()[-1].split()
    assert int(last[0]) == int(last[2]) - (builder is cases.rotary_by_einsum) > 0


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
def test_every_product_of_both_passes_has_the_type(dtype):
    model, x = cases.keras_attention()
    exact = cases.answers(model, x)
    tf_mixed.autocast(tf_mixed.autocast(model), dtype=dtype)
    types = product_types(lambda: cases.answers(model, x))
    assert len(types) > 20 and set(types) == {dtype}
    limit = {"float16": 0.005, "bfloat16": 0.04, "float32": 0}[dtype]
    assert tools.worst_error(cases.answers(model, x), exact) <= limit


def test_other_models_and_code_outside_the_model_stay_in_float32():
    model, other = tf_mixed.autocast(simple()[0], X), simple()[0]
    shared = tf.function(lambda x: x @ X.T)
    inside = tf_mixed.autocast(Custom(lambda _, x: shared(x)))
    assert set(product_types(lambda: (other(X), model(X) @ X[:4], shared(X)))[-2:]) == {"float32"}
    assert product_types(inside, X) == ["float16"] and product_types(shared, X) == ["float32"]
    assert set(product_types(other, X)) == {"float32"}


@pytest.mark.parametrize(
    "routine",
    [
        lambda x: tf.linalg.lstsq(x[:, :6], x[:, 6:]),
        lambda x: tf.linalg.expm(x[:, :8]),
        lambda x: tf.linalg.pinv(x),
        lambda x: ops.lstsq(x[:, :6], x[:, 6:]),
        lambda x: tf.image.ssim(*tf.unstack(tf.reshape(x + 100, (2, 8, 8, 1))), 1.0, 3),
    ],
)
def test_numerical_routines_keep_their_digits(routine):
    layer = tf_mixed.autocast(Custom(lambda _, x: routine(x)))
    tools.assert_same([layer(X)], [routine(tf.constant(X))])
    assert "a step of a solver" in tf_mixed.autocast_summary(layer)


@pytest.mark.parametrize(("mode", "dtype"), [("graph", "float32"), ("xla", "float16")])
def test_a_product_with_seven_axes(mode, dtype):
    other = models.normal(2, 2, 2, 4)
    layer = Custom(lambda _, x: tf.einsum("acegk,bdfk->abcdefg", x, other))
    exact = layer(x := models.normal(2, 2, 2, 2, 4))
    assert tools.worst_error([tools.in_mode(mode, tf_mixed.autocast(layer))(x)], [exact]) < 0.005
    assert f"{dtype}  {dtype}" in tf_mixed.autocast_summary(layer)


def test_a_call_that_is_a_function_keeps_autograph():
    class Branching(keras.Layer):
        @tf.function
        def call(self, x):
            if tf.reduce_max(x) > 0:
                x = x @ X.T @ X
            return x

    layer = Branching()
    exact = layer(X)
    assert 0 < tools.worst_error([tf_mixed.autocast(layer)(X)], [exact]) < 0.005


def test_a_call_that_is_made_a_function_keeps_autograph():
    class Branching(keras.Model):
        def call(self, x):
            if tf.reduce_max(x) > 0:
                x = x @ X.T @ X
            return x

    model = Branching()
    exact = tf.function(model.call)(tf.constant(X))
    found = tf.function(tf_mixed.autocast(model).call)(tf.constant(X))
    assert 0 < tools.worst_error([found], [exact]) < 0.005


def test_a_sample_builds_the_model_and_changes_nothing():
    model = keras.Sequential([dense("a"), layers.BatchNormalization(), layers.Dropout(0.5)])
    tf_mixed.autocast(model, tf.data.Dataset.from_tensor_slices((X, X)).batch(4))
    assert model.built and not model.layers[1].moving_mean.numpy().any()


def test_mistakes_are_named_and_change_nothing():
    model = simple()[0]
    for keywords, message in [
        ({"dtype": "mixed_float16"}, "`dtype` must be"),
        ({"keep_float32": ["third"]}, "no such layer"),
        ({"sample": X[:, :3]}, r"shape \(16,\)"),
    ]:
        with pytest.raises(ValueError, match=message):
            tf_mixed.autocast(model, **keywords)
    assert set(product_types(model, X)) == {"float32"}
    with pytest.raises(TypeError, match="Keras model"):
        tf_mixed.autocast(simple)
    with pytest.raises(ValueError, match="has the policy 'mixed_float16'"):
        tf_mixed.autocast(tools.build(simple)[0])


@pytest.mark.parametrize("dtype", [tf.float16, np.float16, np.dtype("float16"), tf.bfloat16])
def test_a_type_serves_as_its_name(dtype):
    model, name = tf_mixed.autocast(simple()[0], X, dtype), tf.as_dtype(dtype).name
    assert f"3 of 3 products run in {name}" in tf_mixed.autocast_summary(model)
    assert set(product_types(model, X)) == {name}


@pytest.mark.parametrize("before", [None, "bfloat16"])
def test_a_sample_that_does_not_fit_changes_nothing(before):
    """This model has no declared input, and so refuses the sample only once it runs."""

    class Undeclared(keras.Model):
        def call(self, x):
            return x @ models.normal(16, 16)

    model = Undeclared()
    model.compile("sgd", "mse")
    loss = (tf_mixed.autocast(model, dtype=before) if before else model).evaluate(X, X, verbose=0)
    traced, table = model.test_function, tf_mixed.autocast_summary(model)
    with pytest.raises((ValueError, tf.errors.InvalidArgumentError)):
        tf_mixed.autocast(model, X[:, :5])
    assert (model.test_function, tf_mixed.autocast_summary(model)) == (traced, table)
    assert product_types(model, X) == [before or "float32"]
    assert model.evaluate(X, X, verbose=0) == loss


@pytest.mark.slow
@pytest.mark.parametrize(("wrap", "xla"), [(lambda inner: inner, True), (tools.Adaptive, False)])
@pytest.mark.newest  # on Colab's versions, a plain `fit` leaves its graph behind too
def test_nothing_stays_of_a_model_that_is_dropped(wrap, xla):
    def trained():
        model, x = chain(models.normal(2, 4, 4, 4), layers.Conv2D(4, 2), layers.MaxPooling2D())
        tf_mixed.autocast(model, x).compile(wrap(keras.optimizers.SGD()), "mse", jit_compile=xla)
        model.fit(x, x[:, :1, :1], verbose=0)
        return list(map(weakref.ref, [model, model.layers[1], model.weights[0].value]))

    def graphs():
        gc.collect()
        return sum(isinstance(item, tf.Graph) for item in gc.get_objects())

    trained()  # TensorFlow keeps a few graphs of its own from the first use
    before, references = graphs(), trained()
    assert graphs() <= before and [reference() for reference in references] == [None] * 3


def test_files_open_in_plain_keras_and_back(tmp_path):
    model = simple()[0]
    exact, names = model(X), [weight.path for weight in model.weights]
    tf_mixed.autocast(model, X).compile(tools.Adaptive(keras.optimizers.SGD(0.0)), "mse")
    model.fit(X, X[:, :4], verbose=0)
    assert [w.path for w in model.weights] == names
    model.save(tmp_path / "model.keras")
    plain = keras.saving.load_model(tmp_path / "model.keras", compile=False)
    tools.assert_same([plain(X)], [exact])
    plain.set_weights([2 * w for w in plain.get_weights()])
    plain.save_weights(tmp_path / "plain.weights.h5")
    with tools.ignoring("optimizer state does not fit"):
        model.load_weights(tmp_path / "plain.weights.h5")
    assert 0 < tools.worst_error([model.predict(X, verbose=0)], [plain(X)]) < 0.005


def test_export_and_tflite(tmp_path):
    model = simple()[0]
    exact = model(X)
    tf_mixed.autocast(model, X).export(tmp_path / "on", verbose=False)
    served = tf.saved_model.load(tmp_path / "on")
    assert 0 < tools.worst_error([served.serve(X)], [exact]) < 0.005
    tf_mixed.autocast(model, dtype="float32")
    with tools.ignoring("tf.lite.Interpreter is deprecated"):
        content = tf.lite.TFLiteConverter.from_keras_model(model).convert()
        runner = tf.lite.Interpreter(model_content=content).get_signature_runner()
    (found,) = runner(**dict.fromkeys(runner.get_input_details(), X)).values()
    assert tools.worst_error([found], [exact]) < 1e-5


def test_a_backbone_s_choice_of_float32_survives_a_model_around_it():
    def kept(model):
        model(X)
        lines = tf_mixed.autocast_summary(model).splitlines()
        return [line.split()[0].rpartition("/")[2] for line in lines if "keep_float32" in line]

    backbone = tf_mixed.autocast(simple()[0], keep_float32=["first"])
    nested = keras.Sequential([keras.Input((16,)), backbone, dense("own")])
    sharing = keras.Model(backbone.input, dense("other")(backbone.output))
    assert kept(tf_mixed.autocast(sharing)) == ["first"]
    assert kept(tf_mixed.autocast(nested, keep_float32=["second"])) == ["first", "second"]
    assert kept(tf_mixed.autocast(tf_mixed.autocast(nested, dtype="float32"))) == ["first"]
    tf_mixed.autocast(nested, keep_float32=["second"])
    assert kept(tf_mixed.autocast(backbone)) == []
