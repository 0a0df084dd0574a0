"""Prints, as JSON, what the import and then each feature change in TensorFlow and Keras.

Each feature runs in a fork of its own, so that none profits from the patches of another.
"""

import importlib.metadata
import inspect
import json
import multiprocessing
import sys
import warnings

import keras
import numpy as np

X = np.random.default_rng(0).normal(size=(4, 4, 8)).astype("float32")


def functions():
    """Each function, property and table of functions, by its owner's id and its name."""
    modules = [m for n, m in list(sys.modules.items()) if n.startswith(("tensorflow", "keras"))]
    attributes = [(id(m), m.__name__, vars(m)) for m in modules]
    classes = {x for *_, own in attributes for x in own.values() if issubclass(type(x), type)}
    classes = [c for c in classes if str(c.__module__).startswith(("tensorflow", "keras"))]
    attributes += [(id(c), c.__qualname__, vars(c)) for c in classes]
    found = {}
    for key, label, own in attributes:
        found[key, None] = (label, None)
        for name, value in list(own.items()):
            if type(value) is dict and value and all(map(inspect.isfunction, value.values())):
                found[key, name] = (f"{label}.{name}", dict(value))
            elif inspect.isfunction(value) or type(value) is property:
                found[key, name] = (f"{label}.{name}", value)
    return found


def replaced_since(before):
    """By the names of the table, where it has them."""
    patches = sys.modules["tf_mixed.compat.patches"]
    shared = [p for p in patches.TABLE if p.scope is not patches.Scope.INSTANCE]
    targets = [target for patch in shared for target in patch.targets.split()]
    names = {(id(owner), name): t for t in targets for owner, name in patches.places_of(t)}
    after = {key: entry for key, entry in functions().items() if (key[0], None) in before}
    changed = [key for key in before | after if before.get(key) != after.get(key)]
    return sorted({names.get(key) or (before | after)[key][0] for key in changed})


def model(dtype="float32", optimizer="sgd"):
    parts = [keras.layers.Dense(8, "relu", dtype=dtype), keras.layers.Dense(8, dtype=dtype)]
    made = keras.Sequential([keras.Input((4, 8)), *parts])
    made.compile(optimizer, "mse", jit_compile=False)
    return made


def fit(made, *callbacks, y=X):
    """Returns the methods that the model and its parts have of their own, while it trains."""
    found, owners = set(), [made, *made.layers, made.optimizer]

    def note(*_):
        found.update(n for x in owners for n in vars(x) if callable(getattr(type(x), n, None)))

    noting = keras.callbacks.LambdaCallback(on_epoch_end=note)
    made.fit(X, y, verbose=0, callbacks=[*callbacks, noting])
    return found - {"build", "loss", "quantize"}  # these are Keras's own


def with_adaptive():
    return model("mixed_float16", tf_mixed.AdaptiveLossScaleOptimizer(keras.optimizers.SGD()))


def with_autocast():
    made = tf_mixed.autocast(model(optimizer=tf_mixed.FixedLossScaleOptimizer(SGD(), 1)), X)
    return fit(made)


def with_stored_weights(mode):
    made = tf_mixed.autocast(model("float16"), check=False)
    if mode:
        made.layers[0].quantize(mode)
    made(X)


def with_horovod():
    hvd.init()
    made = model(optimizer=hvd.DistributedOptimizer(SGD()))
    return fit(made, hvd.callbacks.BroadcastGlobalVariablesCallback(0))


SGD = keras.optimizers.SGD
FEATURES = {
    "": lambda: (fit(model()), tf_mixed.all_finite(X))[0],
    "optimizers": lambda: fit(with_adaptive(), tf_mixed.LossScaleMonitor()),
    "optimizers guard": lambda: fit(with_adaptive(), tf_mixed.OverflowGuard(1), y=X * np.nan),
    "autocast": with_autocast,
    "autocast 16-bit-weights": lambda: with_stored_weights(None),
    "autocast 16-bit-weights quantized-weights": lambda: with_stored_weights("int8"),
    "diagnose": lambda: tf_mixed.diagnose(model(), X, X) and None,
    "to_mixed": lambda: tf_mixed.to_mixed(model(), X) and None,
}
if list(importlib.metadata.distributions(name="horovod")):  # `make colab-test` has none
    FEATURES["horovod"] = with_horovod


def use(features):
    on_instances = FEATURES[features]() or ()
    return replaced_since(BEFORE), sorted(on_instances)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    if "horovod" in FEATURES:
        import horovod.tensorflow  # noqa: F401  (what it changes is not ours)
    BEFORE = functions()
    import tf_mixed

    if "horovod" in FEATURES:
        import tf_mixed.horovod as hvd

    results = {"import": (replaced_since(BEFORE), [])}
    with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as pool:
        results |= dict(zip(FEATURES, pool.map(use, FEATURES, 1), strict=True))
    print(json.dumps(results))
