"""TensorFlow and Keras are changed as the table says, and other code notices nothing."""

import json
import sys
import threading
import warnings

import keras
import pytest
import tensorflow as tf

import tf_mixed
from benchmarks.zoo import models
from tests.helpers import delicate, patching, tools
from tf_mixed.autocasting import marking
from tf_mixed.autocasting.recomputation import in_eager
from tf_mixed.compare import batches, eager, objectives, probe
from tf_mixed.compat import patches
from tf_mixed.fit import hooks

X = delicate.X


def targets(scope, features=None):
    rows = [patch for patch in patches.TABLE if patch.scope is scope]
    chosen = [p for p in rows if features is None or features & set(p.installed_by.split())]
    return {target for patch in chosen for target in patch.targets.split()}


@pytest.fixture(scope="module")
def changes():
    result = tools.run([*tools.on_loopback(), sys.executable, patching.__file__])
    assert result.returncode == 0, result.stderr[-3000:]
    return json.loads(result.stdout.splitlines()[-1])


@pytest.mark.xdist_group("patches")
def test_the_imports_and_plain_keras_replace_nothing(changes):
    assert changes["import"] == changes[""] == [[], []]


@pytest.mark.xdist_group("patches")
@pytest.mark.parametrize("features", filter(None, patching.FEATURES))
def test_a_feature_installs_only_its_own_patches(changes, features):
    in_process, on_instances = map(set, changes[features])
    assert in_process <= targets(patches.Scope.PROCESS, set(features.split()))
    assert on_instances <= targets(patches.Scope.INSTANCE)


@pytest.mark.xdist_group("patches")
def test_each_patch_of_the_table_is_in_use(changes):
    found = {target for in_process, _ in changes.values() for target in in_process}
    features = None if "horovod" in patching.FEATURES else set(" ".join(changes).split())
    assert found == targets(patches.Scope.PROCESS, features)


def test_only_a_target_of_the_table_can_be_replaced():
    for replace in (patches.install, lambda *given: patches.installed(*given).__enter__()):
        with pytest.raises(LookupError, match="to the table"):
            replace("keras.Model.predict", lambda original: original)


def test_a_plain_model_trains_as_without_the_patches():
    ours = tf_mixed.autocast(patching.model(optimizer=tools.Adaptive(keras.optimizers.SGD())))
    patching.fit(ours)

    def trained(fit):
        keras.utils.set_random_seed(0)
        model = patching.model()
        callbacks = keras.callbacks.CallbackList(add_history=True, model=model)
        fit(model, patching.X, patching.X, 2, verbose=0, callbacks=callbacks, shuffle=False)
        assert not hooks.extensions_of(model) and callbacks.callbacks == [model.history]
        assert model.train_function.__module__.startswith("keras")
        return model

    plain, original = trained(keras.Model.fit), trained(keras.Model.fit.__wrapped__)
    assert not [name for x in (plain, *plain.layers) for name in vars(x) if "tf_mixed" in name]
    tools.assert_same(plain.get_weights(), original.get_weights())


def move_a_product():
    model, x = delicate.waves()
    with pytest.warns(UserWarning, match="in float32 from now on"):
        tf_mixed.autocast_check(tf_mixed.autocast(model), model, x)


@pytest.mark.parametrize(
    "use",
    [
        move_a_product,
        lambda: tf_mixed.autocast(delicate.waves()[0]),
        lambda: tf_mixed.diagnose(*delicate.waves()),
    ],
    ids=["check", "autocast", "diagnose"],
)
def test_no_unrelated_function_is_traced_anew(use):
    value = [1]
    captured = tf.function(lambda: tf.constant(value[0]))
    draw, inner = (tf.function(lambda: tf.random.normal([4], seed=1)) for _ in range(2))
    other = tf_mixed.autocast(keras.layers.Lambda(lambda x: x * inner()[0], (16,)))
    predict = tf.function(other)
    functions = [draw, lambda: other(X), lambda: predict(X)]
    first, _ = [function() for function in functions], captured()
    value[0] = 2
    use()
    assert captured() == 1 and predict.experimental_get_tracing_count() == 1
    for function, earlier in zip(functions, first, strict=True):
        assert tools.worst_error([function()], [earlier]) > 1e-3


def test_a_moved_product_reaches_a_function_of_a_model_without_weights():
    kernel = 200 * models.normal(16, 16)
    inner = keras.layers.Lambda(lambda x: tf.sin(x @ kernel), (16,))
    nested = tf.function(inner)
    model = keras.Sequential([keras.Input((16,)), keras.layers.Lambda(lambda x: nested(x), (16,))])
    model.inner, exact = inner, inner(X)
    step = tf.function(tf_mixed.autocast(model))
    assert tools.worst_error([step(X)], [exact]) > 0.02
    with warnings.catch_warnings(action="ignore"):
        tf_mixed.autocast_check(model, model, X)
    assert marking.kept_products(model) and tools.worst_error([step(X)], [exact]) < 1e-4


def test_blocks_that_overlap_in_two_threads_serve_each_its_own_and_leave_nothing():
    def originals():
        places = (p for t in sorted(targets(patches.Scope.BLOCK)) for p in patches.places_of(t))
        return [getattr(owner, name) for owner, name in places]

    is_inside, may_leave, before = threading.Event(), threading.Event(), originals()

    def wait():
        is_inside.set()
        may_leave.wait(60)

    class Waiting(keras.Sequential):
        def train_step(self, data):
            in_eager.run(wait, (), "A recomputed block")
            return super().train_step(data)

    (model := Waiting([keras.Input((16,)), keras.layers.Dense(16)])).compile("sgd", "mse")

    def compare():
        with eager.without_effects(), probe.watching(model):
            objectives.through_train_step(model)(batches.Batch(tf.constant(X), tf.constant(X)))

    (thread := threading.Thread(target=compare)).start()
    assert is_inside.wait(60) and not set(map(id, originals())) & set(map(id, before))
    with tf.GradientTape() as tape:
        loss = tf.reduce_sum(model.weights[0])
    assert tape.gradient(loss, model.weights[0]).numpy().all()
    assert tf.random.normal([]) != tf.random.normal([])
    with eager.without_effects():
        may_leave.set()
        thread.join()
    assert originals() == before
