"""Under `autocast`, frozen weights stay in 16 bits, and the answers are float32's."""

import pickle
import weakref

import hypothesis
import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import strategies
from keras import layers, ops

import tf_mixed
from benchmarks.zoo import models
from tests.helpers import hub, marks, tools
from tf_mixed.compat import tf_tapes
from tf_mixed.graph import walk

X, Y = hub.data()
ROWS = models.normal(8, 16)


def pair(dtype="float16", lora_first=True):
    """A model with 16-bit weights under `autocast`, and a float32 one with the same weights."""
    exact = hub.task(like=(model := hub.task(dtype)))
    exact.backbone.enable_lora(4)
    if lora_first:
        model.backbone.enable_lora(4)
    tf_mixed.autocast(model)
    if not lora_first:
        model.backbone.enable_lora(4)
    return model, exact


def answers(model, x=X):
    with tf.GradientTape() as tape:
        logits = model(keras.tree.map_structure(tf.convert_to_tensor, x))
        loss = model.compute_loss(x, tf.constant(Y), logits)
    return [logits, *tape.gradient(loss, model.trainable_weights)]


def fitted(model, wrap, x=X, y=Y, loss=None, **how):
    model.compile(wrap(recorder := tools.Recorder()), loss or model.loss, **how)
    model.fit(x, y, verbose=0, shuffle=False, epochs=2)
    assert int(recorder.iterations.numpy()) == 2
    return recorder.gradients()


def dtypes(weights):
    return {weight.dtype for weight in weights} | {weight.value.dtype.name for weight in weights}


def head_on_frozen(dtype="float16", size=1.0, frozen=True):
    kernel = keras.initializers.RandomNormal(stddev=size, seed=0)
    base = layers.Dense(16, kernel_initializer=kernel, trainable=not frozen, dtype=dtype)
    first, head = (layers.Dense(units, dtype=dtype) for units in (16, 4))
    return keras.Sequential([keras.Input((16,)), first, base, head])


def twin(model, builder=head_on_frozen, **how):
    (exact := builder("float32", **how)).set_weights(model.get_weights())
    return exact


@pytest.mark.parametrize(
    ("dtype", "mode", "lora_first"),
    [
        ("float16", "eager", False),
        ("float16", "xla", True),
        ("bfloat16", "graph", False),
        *marks.full([("bfloat16", "xla", True), ("float16", "graph", True)]),
    ],
)
def test_outputs_and_gradients_are_those_of_float32(dtype, mode, lora_first):
    model, exact = pair(dtype, lora_first)
    assert 1e-6 < tools.worst_error(tools.in_mode(mode, answers)(model), answers(exact)) < 0.005
    found = tools.in_mode(mode, lambda: model({"ids": tf.constant(X["ids"])}))()
    assert tools.worst_error([found], [exact(X)]) < 0.005
    assert dtypes(model.non_trainable_weights) == {dtype}
    assert dtypes(model.trainable_weights) == {"float32"}


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float16", *marks.full(["bfloat16"])])
def test_fit_delays_the_scales(dtype):
    model, exact = pair(dtype)
    found = fitted(model, tools.Adaptive, jit_compile=True)
    assert tools.worst_error(found, fitted(exact, lambda o: o)) < 0.005
    divisors = model.optimizer._step.judge.divisors.numpy()
    assert (divisors[0, :8] != divisors[0, -1]).any() and not divisors[-1].any()


@pytest.mark.slow
@pytest.mark.parametrize("size", [1e4, *marks.full([1e-6])])
def test_fit_with_weights_at_the_ends_of_the_range(size):
    exact = twin(model := head_on_frozen(size=size))
    data = {"x": ROWS, "y": models.normal(8, 4), "loss": "mse"}
    found = fitted(tf_mixed.autocast(model), tools.Adaptive, **data, jit_compile=True)
    assert tools.worst_error(found, fitted(exact, lambda o: o, **data)) < 0.005


@hypothesis.settings(max_examples=25)
@hypothesis.given(
    dtype=strategies.sampled_from(["float16", "bfloat16"]),
    weight=strategies.integers(-20, 13),
    rows=strategies.lists(strategies.integers(-60, 60), min_size=8, max_size=8),
)
def test_any_sizes_of_weights_that_are_loaded_later(dtype, weight, rows):
    layer = layers.Dense(16, use_bias=False, trainable=False, dtype=dtype)
    layer.build(ROWS.shape)
    tf_mixed.autocast(layer)(ROWS)
    layer.set_weights([models.normal(16, 16) * 2.0 ** (weight * (1 if dtype == "float16" else 3))])
    x, kernel = tf.constant(ROWS * 2.0 ** np.float32(rows)[:, None]), layer.get_weights()[0]
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = layer(x)
    kernel = kernel.astype("float64")
    found = [*y, *tape.gradient(y, x, x)]
    assert tools.worst_error(found, [*(x.numpy() @ kernel), *(x.numpy() @ kernel.T)]) < 0.003


def test_a_step_widens_no_matrix(monkeypatch):
    monkeypatch.setattr("tf_mixed.finite.on_cpu", lambda: False)
    model, _ = pair()
    graph = tf.function(answers, jit_compile=True).get_concrete_function(model).graph
    needed = walk.ancestors((t.op for t in graph.outputs), set(graph.get_operations()))
    reads = [op for op in needed if op.type == "Cast" and op.inputs[0].op.type == "StopGradient"]
    assert reads and {op.outputs[0].shape for op in reads} <= {(32,), (4, 8, 32)}


def test_an_eager_tape_holds_no_float32_copy():
    stack = [layers.Dense(1024, trainable=False, dtype="float16") for _ in range(8)]
    model = keras.Sequential([keras.Input((1024,)), *stack])
    x, held = tf.ones((2, 1024)), []

    def note(op_type, inputs, outputs):
        held.extend(map(weakref.ref, (t for t in outputs if t.shape == (1024, 1024))))

    with tf_tapes.after_each_op(note), tf.GradientTape() as tape:
        tape.watch(x)
        y = tf_mixed.autocast(model)(x)
    assert {t.dtype for t in (ref() for ref in held) if t is not None} == {tf.float16}
    assert tape.gradient(y, x).numpy().any()


def test_a_sample_and_predictions_promote_nothing():
    model = tf_mixed.autocast(hub.task("float16"), hub.TEXTS)
    model.predict(X, verbose=0)
    assert dtypes(model.weights) == {"float16"}


@pytest.mark.parametrize("start", ["fit", "build", "function"])
def test_what_trains_becomes_float32_and_older_traces_see_it(start):
    exact = twin(model := tf_mixed.autocast(head_on_frozen(frozen=False)))
    model.layers[1].trainable, predict, y = False, tf.function(model), models.normal(8, 4)
    before = predict(ROWS)
    for each in (model, exact):
        each.compile(keras.optimizers.SGD(1e-5, 0.5), "mse")
        if start == "build":
            each.optimizer.build(each.trainable_weights)
        step = tf.function(each.train_step)
        for _ in range(2):
            each.fit(ROWS, y, verbose=0) if start == "fit" else step((ROWS, y))
    assert dtypes([*model.trainable_weights, *model.optimizer.momentums]) == {"float32"}
    assert dtypes(model.non_trainable_weights) == {"float16"}
    assert tools.worst_error(model.optimizer.momentums, exact.optimizer.momentums) < 0.005
    tools.assert_close(predict(ROWS), model(ROWS), atol=0.01)
    model.layers[2].bias.assign_add([9.0] * 4)
    tools.assert_close(predict(ROWS) - before, 9, atol=0.1)


@pytest.mark.full
def test_under_a_strategy(mirrored):
    with mirrored.scope():
        model = tf_mixed.autocast(head_on_frozen(frozen=False))
        model.compile(recorder := tools.Recorder(), "mse")
    exact, y = twin(model, frozen=False), models.normal(8, 4)
    model.fit(ROWS, y, verbose=0)
    assert (
        tools.worst_error(recorder.gradients(), fitted(exact, lambda o: o, ROWS, y, "mse")) < 0.005
    )


def test_statistics_that_a_layer_updates_become_float32():
    norm = layers.BatchNormalization(momentum=0.5, dtype="float16")
    model = tf_mixed.autocast(keras.Sequential([keras.Input((16,)), norm]))
    model(ROWS * 1e3, training=True)
    tools.assert_close(norm.moving_variance, 0.5 + np.var(ROWS * 1e3, 0) / 2, rtol=1e-5)


def test_the_casts_and_inputs_of_a_functional_model_are_widened():
    def build():
        inputs = keras.Input((16,), dtype=keras.config.dtype_policy().compute_dtype)
        dense = layers.Dense(4, trainable=False)
        return keras.Model(inputs, ops.cast(dense(inputs), dense.compute_dtype))

    exact, model = tools.build(build, "float32"), tools.build(build, "float16")
    exact.set_weights(model.get_weights())
    assert not np.isfinite(model(tf.constant(ROWS * 1e6))).all()
    keras.mixed_precision.set_global_policy("float32")
    for each in (tf_mixed.autocast(model), pickle.loads(pickle.dumps(model))):
        assert tools.worst_error([each(ROWS * 1e6)], [exact(ROWS * 1e6)]) < 0.002


@pytest.mark.slow
@pytest.mark.parametrize("derivative", ["second", "forward", "jacobian"])
def test_other_derivatives(derivative):
    exact, x = twin(model := head_on_frozen()), tf.constant(ROWS)

    def of(model):
        with tf.GradientTape() as outer, tf.autodiff.ForwardAccumulator(x, x) as forward:
            outer.watch(x)
            with tf.GradientTape(persistent=True) as inner:
                inner.watch(x)
                y = tf.sin(model(x) / 8)
            slope = inner.gradient(y, x)
        if derivative == "jacobian":
            return inner.batch_jacobian(y, x)
        return outer.gradient(slope, x) if derivative == "second" else forward.jvp(y)

    assert tools.worst_error([tf.function(of)(tf_mixed.autocast(model))], [of(exact)]) < 0.005


@pytest.mark.parametrize("equation", ["ab,ebc->eac", "ebc,ab->cae", "eab,ebc->eac"])
def test_a_layer_of_one_s_own_with_experts(equation):
    class Experts(layers.Layer):
        def build(self, shape):
            self.kernel = self.add_weight((8, 16, 4), trainable=False)

        def call(self, x):
            operands = (self.kernel, x) if equation.startswith("ebc") else (x, self.kernel)
            return tf.einsum(equation, *operands)

    x = tf.constant(models.normal(*(8, 3, 16) if equation.startswith("eab") else (3, 16)) * 1e6)
    (layer := Experts(dtype="float16")).build(x.shape)
    (exact := Experts()).build(x.shape)
    exact.set_weights(layer.get_weights())
    found = tf.function(tf_mixed.autocast(layer), jit_compile=True)(x)
    assert 0 < tools.worst_error([found], [exact(x)]) < 0.002


def test_files_open_without_autocast(tmp_path):
    model, exact = pair()
    model.save_weights(path := tmp_path / "model.weights.h5")
    in_float32 = 1e-4 if tools.IS_OLDER_KERAS else 1e-5
    for dtype in ("float32", "float16"):
        (plain := hub.task(dtype)).load_weights(path)
        assert tools.worst_error([plain(X)], [exact(X)]) < (
            in_float32 if dtype == "float32" else 0.01
        )
    model.export(tmp_path / "export", verbose=False)
    loaded = tf.saved_model.load(tmp_path / "export")
    assert tools.worst_error([loaded.serve(X)], [exact(X)]) < 0.005


def test_a_call_that_raises_changes_nothing():
    model = head_on_frozen()
    before = model(ROWS)
    with pytest.raises(ValueError, match="shape"):
        tf_mixed.autocast(model, ROWS[:, :5])
    assert dtypes(model.weights) == {"float16"} and model(ROWS).dtype == tf.float16
    tools.assert_same([model(ROWS)], [before])


def test_what_cannot_work_is_refused():
    with pytest.raises(ValueError, match="must be built first"):
        tf_mixed.autocast(layers.Dense(4, dtype="float16"))
    (model := head_on_frozen()).compile("adam", "mse")
    model.optimizer.build(model.trainable_weights)
    with pytest.raises(ValueError, match="new optimizer"):
        tf_mixed.autocast(model)
    keras.config.set_floatx("bfloat16")
    try:
        with pytest.raises(ValueError, match="floatx"):
            tf_mixed.autocast(head_on_frozen())
    finally:
        keras.config.set_floatx("float32")
