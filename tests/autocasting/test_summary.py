"""`autocast_summary` lists the products that the traced graph has."""

import collections
import gc
import re
import tempfile
import weakref

import keras
import pytest
import tensorflow as tf
from keras import layers

import tf_mixed
from benchmarks.zoo import models
from tests.helpers import cases, tools
from tests.helpers.cases import Custom, chain, dense
from tf_mixed.graph import self_scaled, walk

X = models.normal(8, cases.WIDTH)
KERNEL = models.normal(16, 16)
Row = collections.namedtuple("Row", "layer op operands forward backward reason", defaults=[""])
# By name, and so independent of the package's own tables.
_PRODUCT = re.compile(r"MatMul|Einsum|Conv(?!ert)|Dot|CudnnRNN|BlockLSTM|BlockCell")


def rows_of(model):
    _, *lines, total = tf_mixed.autocast_summary(model).splitlines()
    rows = [Row(*re.split(r"  +", line)) for line in lines]
    narrow = sum(row.forward == "float16" for row in rows)
    assert total.startswith(f"{narrow} of {len(rows)} products run in float16")
    return rows


def dtype_of(op):
    return op.inputs[2 if "Backprop" in op.type else 1].dtype.name


def products_in(function, x, xla=False):
    """How often the graph has each op with each type of operand."""
    graph = tf.function(function, jit_compile=xla).get_concrete_function(x).graph
    ops = walk.nested_ops(graph.get_operations())
    fallbacks = set(
        walk.nested_ops(
            [op for op in ops if self_scaled.is_self_scaled(op) and op.type == "StatelessIf"]
        )
    )
    found = (op for op in ops if _PRODUCT.search(op.type) and op not in fallbacks)
    return collections.Counter((op.type, dtype_of(op)) for op in found)


def equal_shapes():
    return chain(X, Custom(lambda _, x: tf.tanh(x @ KERNEL) @ KERNEL @ KERNEL))


def called_twice():
    return chain(X, shared := dense("shared"), shared)


def quantized(mode):
    def builder():
        model, x = chain(X, dense("narrow"))
        model.get_layer("narrow").quantize(mode)
        return model, x

    builder.__name__ = mode
    return builder


def other_types():
    def multiply(_, x):
        integers, doubles = (tf.cast(x, dtype) for dtype in (tf.int32, tf.float64))
        squares = [tf.matmul(a, a, transpose_a=True) for a in (integers, doubles)]
        return x * sum(tf.cast(square[0], tf.float32) for square in squares)

    return chain(X, Custom(multiply))


def sparse():
    def multiply(_, x):
        return tf.sparse.sparse_dense_matmul(tf.sparse.from_dense(x), KERNEL)

    return chain(X, Custom(multiply))


def solved():
    return chain(X, Custom(lambda _, x: x + tf.linalg.lstsq(x[:, :6], x)[0]))


def mapped():
    return chain(X, Custom(lambda _, x: tf.map_fn(lambda row: (row[None] @ KERNEL)[0], x)))


def loaded():
    with tempfile.TemporaryDirectory() as folder:
        chain(X, dense("saved"))[0].export(folder, verbose=False)
        return chain(X, layers.TFSMLayer(folder))


def concrete():
    function = tf.function(lambda x: x @ KERNEL).get_concrete_function(tf.TensorSpec([None, 16]))
    return chain(X, Custom(lambda _, x: function(function(x))))


BUILDERS = [
    *(equal_shapes, called_twice, other_types, sparse, solved, mapped, loaded, concrete),
    *(quantized("int8"), quantized("int4")),
    *(cases.convolutions, cases.keras_attention, cases.recurrent, cases.rotary_by_einsum),
    *(cases.nested_functions, cases.rematerialized),
]


@pytest.mark.parametrize("builder", BUILDERS, ids=lambda builder: builder.__name__)
def test_it_lists_the_products_of_the_graph(builder):
    model, x = builder()
    in_graph = products_in(tf_mixed.autocast(model), x)
    rows = rows_of(model)
    assert collections.Counter((row.op, row.forward) for row in rows) == in_graph
    assert all(bool(row.reason) == (row.forward != "float16") for row in rows)

    tf_mixed.autocast(model)(x)
    assert [(r.layer, r.forward) for r in rows_of(model)] == [(r.layer, r.forward) for r in rows]


def depthwise():
    return layers.DepthwiseConv2D(2), models.normal(2, 4, 4, 4)


def int8():
    (layer := dense("narrow")).build(X.shape)
    layer.quantize("int8")
    return layer, X


@pytest.mark.parametrize(
    ("builder", "xla", "backward", "types"),
    [
        (lambda: (dense("plain"), X), False, "float16", ["float16"] * 2),
        (lambda: (dense("thin"), X[:, :3]), False, "float32", ["float32"] * 2),
        (depthwise, False, "float16 and float32", ["float16", "float32"]),
        (depthwise, True, "float16", ["float16"] * 2),
        (int8, False, "float16", ["float16"]),
    ],
)
def test_it_says_what_the_backward_pass_does(builder, xla, backward, types):
    def both_passes(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = layer(x)
        return tape.gradient(y, [x, *layer.trainable_weights])

    layer, x = builder()
    layer(x)
    tf_mixed.autocast(layer)
    added = products_in(both_passes, x, xla) - products_in(layer, x, xla)
    assert sorted(dtype for _, dtype in added.elements()) == types
    assert [row.backward for row in rows_of(layer)] == [backward]


@pytest.mark.parametrize("recurrent", [layers.LSTM, layers.GRU])
def test_cudnn_s_fused_op(recurrent, monkeypatch):
    """Keras takes that path where it sees a GPU, and a graph can be traced without one."""
    model, x = chain(models.normal(4, 3, 8), recurrent(8, name="fused"))
    tools.pretend_a_gpu_for_cudnn(monkeypatch)
    in_graph = products_in(tf_mixed.autocast(model), x)
    fused, head = rows_of(model)
    assert in_graph == {(fused.op, "float32"): 1, (head.op, "float16"): 1}
    assert fused.op.startswith("CudnnRNN") and fused.forward == fused.backward == "float32"
    assert "use_cudnn=False" in fused.reason


def test_a_layer_can_be_kept_and_the_summary_says_why():
    block = Custom(lambda self, x: self.part(x), "block", part=dense("part"))
    model, x = chain(X[:, :3], dense("thin"), block, dense("plain"))
    assert "No product has run" in tf_mixed.autocast_summary(tf_mixed.autocast(model))
    thin, part, plain, _ = rows_of(tf_mixed.autocast(model, x, keep_float32="block"))
    assert "only 3 terms" in thin.reason and "keep_float32" in part.reason
    assert plain == Row("plain", "MatMul", "?x16 by 16x16", "float16", "float16")
    assert products_in(model, x) == {("MatMul", "float32"): 2, ("MatMul", "float16"): 2}


def test_training_and_predicting_count_each_product_once():
    model = keras.Sequential([dense("first"), layers.Dense(4)])
    tf_mixed.autocast(model).compile("sgd", "mse")
    model.fit(X, X[:, :4], batch_size=5, validation_data=(X, X[:, :4]), verbose=0)
    model.predict(X, verbose=0)
    assert len(rows_of(model)) == 2


def test_asking_for_it_leaves_the_model_s_losses_and_tensors_alone():
    def noting(self, x):
        self.latest, self.calls = self.part(x), self.calls + 1
        self.seen.append(self.latest)
        self.add_loss(tf.reduce_sum(self.latest))
        return self.latest

    model, x = chain(X, layer := Custom(noting, part=dense("part"), calls=0, seen=[]))
    layer.seen = []
    tf_mixed.autocast(model)(x)
    before = [layer.latest, layer.calls, *layer.seen, *model.losses]
    assert len(rows_of(model)) == 2
    tools.assert_same([layer.latest, layer.calls, *layer.seen, *model.losses], before)


def test_a_cache_that_a_call_was_given_is_neither_kept_nor_written_again():
    class Cache:
        pass

    class Caching(layers.Layer):
        def call(self, x, cache):
            cache.value = x @ KERNEL
            return cache.value

    y = (layer := tf_mixed.autocast(Caching()))(X, cache=(cache := Cache()))
    assert len(rows_of(layer)) == 1 and cache.value is y
    reference = weakref.ref(cache)
    del cache
    gc.collect()
    assert reference() is None


def test_a_model_that_only_runs_eagerly_says_what_is_not_listed():
    layer = Custom(lambda _, x: (x @ KERNEL) * x.numpy().max())
    tf_mixed.autocast(layer)(tf.constant(X))
    assert [row.forward for row in rows_of(layer)] == ["float16"]
    assert "Fused and sparse products are not listed" in tf_mixed.autocast_summary(layer)


def test_a_fused_product_belongs_to_its_layer_in_a_function_and_in_a_part():
    inner = sparse()[0].layers[1]
    function = tf.function(inner)
    model, x = chain(X, Custom(lambda _, x: function(x), "outer", inner=inner))
    for _ in range(2):
        tf_mixed.autocast(model)(x)
        model(x)
        assert [row.layer for row in rows_of(model) if "Sparse" in row.op] == [inner.path]


@pytest.mark.parametrize("kind", ["functional", "sequential", "subclassed"])
def test_it_counts_the_layers_around_a_backbone(kind):
    backbone = tf_mixed.autocast(keras.Sequential([keras.Input(X.shape[1:]), dense("inside")]))
    parts = keras.Sequential([backbone, dense("new"), layers.Dense(4)])
    if kind == "functional":
        model = keras.Model(x := keras.Input(X.shape[1:]), parts(x))
    else:
        model = parts if kind == "sequential" else Custom(lambda s, x: s.parts(x), parts=parts)
    model(X)
    inside, *others = rows_of(model)
    assert inside.forward == "float16"
    assert [row.reason for row in others] == ["its layer is outside `autocast`"] * 2


def test_it_says_that_a_copy_runs_without_autocast(tmp_path):
    model = tf_mixed.autocast(chain(X, dense("first"))[0], X)
    model.save(path := tmp_path / "model.keras")
    for copy in (keras.models.clone_model(model), keras.models.load_model(path)):
        copy(X)
        assert tf_mixed.autocast_summary(copy).startswith("`autocast` is off for this model")
