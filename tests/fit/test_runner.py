"""The runner and its hooks, with clients that only take notes."""

import contextlib
import pickle

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_mixed
from tests.helpers import tools
from tf_mixed.compat import keras_models
from tf_mixed.fit import hooks
from tf_mixed.fit.runner import Client

X = np.arange(6, dtype="float32")[:, None]


class Attaching(hooks.HookedCallback):
    def __init__(self, **requests):
        super().__init__()
        self.client = Client(**requests)

    def on_train_begin(self, logs=None):
        self.others = hooks.all_callbacks()
        hooks.attach(self.model, self.client)


def compiled(**how):
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
    model.compile(keras.optimizers.SGD(1e-3), "mse", **how)
    return model


def fit(model, *callbacks):
    return model.fit(X, X, 1, shuffle=False, verbose=0, callbacks=list(callbacks))


def test_steps_run_at_once_until_a_client_needs_their_batches():
    model, seen = compiled(steps_per_execution=3), []

    def note(steps, batch):
        seen.append((steps, batch and int(batch[0][0, 0])))

    fit(model, Attaching(needs_batches=lambda: bool(seen), after_steps=note))
    assert seen == [(3, None), (1, 3), (1, 4), (1, 5)] and model.optimizer.iterations == 6


def test_a_client_ends_the_epoch_within_an_execution():
    model = compiled(steps_per_execution=3, run_eagerly=True)

    def below_four(iterator):
        return batch if (batch := next(iterator))[0][0, 0] < 4 else None

    fit(model, Attaching(next_batch=below_four))
    assert model.optimizer.iterations == 4


def test_a_last_call_follows_every_callback_once_also_from_a_nested_list():
    model, events = compiled(run_eagerly=True), []
    asking = keras.callbacks.LambdaCallback(
        on_train_begin=lambda _: hooks.call_after_callbacks(lambda: events.append("last"))
    )
    ending = keras.callbacks.LambdaCallback(on_train_end=lambda _: events.append("callback"))
    nested = keras.callbacks.CallbackList([asking, attaching := Attaching()])
    reused = keras.callbacks.CallbackList([nested, ending], True, model=model)
    for _ in range(2):
        model.fit(X, X, verbose=0, callbacks=reused)
    assert events == ["callback", "last"] * 2 and attaching.others == [asking, attaching]
    assert hooks.clients_of(model) == hooks.all_callbacks() == []


def test_other_lists_leave_the_clients_alone():
    model, steps = compiled(run_eagerly=True), []

    def run_lists(batch, logs):
        for owner in (model, None):
            callbacks = keras.callbacks.CallbackList(model=owner)
            callbacks.on_train_begin()
            callbacks.on_train_end()

    counting = Attaching(after_steps=lambda count, _: steps.append(count))
    fit(model, counting, keras.callbacks.LambdaCallback(on_train_batch_end=run_lists))
    assert sum(steps) == len(X)


@pytest.mark.parametrize("keeps_optimizer", [True, False])
def test_a_compile_during_fit_keeps_a_client_or_warns(keeps_optimizer):
    model, steps = compiled(run_eagerly=True), []

    def recompile(batch, logs):
        if batch == 1:
            model.compile(model.optimizer if keeps_optimizer else "sgd", "mse", run_eagerly=True)
            model.make_train_function()

    counting = Attaching(after_steps=lambda *_: steps.append(1), optimizers=[model.optimizer])
    with contextlib.nullcontext() if keeps_optimizer else pytest.warns(match="another optimizer"):
        fit(model, counting, keras.callbacks.LambdaCallback(on_train_batch_end=recompile))
    assert sum(steps) == (len(X) if keeps_optimizer else 2)


def test_a_custom_loop_needs_no_train_function_and_may_fail():
    model, steps = compiled(run_eagerly=True), []
    for _ in range(2):  # neither run ends
        counting = Attaching(after_steps=lambda *_: steps.append(1))
        keras.callbacks.CallbackList([counting], True, model=model).on_train_begin()
        model.train_on_batch(X, X)
    assert sum(steps) == 2


def test_an_exception_detaches_the_clients():
    model = compiled(run_eagerly=True)
    with pytest.raises(ZeroDivisionError):
        fit(model, Attaching(after_steps=lambda *_: 1 / 0))
    model.train_on_batch(X, X)
    assert model.optimizer.iterations == 2


def test_only_a_fit_gets_added_callbacks():
    model, lists = compiled(run_eagerly=True), []
    extension = hooks.Extension(before_callbacks=lambda _, found: lists.append(found))
    for owner in (model.layers[0], model.optimizer):
        hooks.extend(owner, extension)
    keras.callbacks.CallbackList(model=model).on_train_begin()
    assert not lists
    history = fit(model)
    assert [found.callbacks for found in lists] == [[history]]


class Lazy:
    @property
    def __class__(self):
        raise RuntimeError("This proxy is not bound yet.")


def test_a_model_trains_whatever_attributes_it_has():
    model, spare = compiled(), [keras.optimizers.SGD() for _ in range(3)]
    model.parts, model.table = (keras.layers.Dense(8), keras.layers.Dense(8)), {1: "a", "b": X}
    model.spare, model.by_name = (spare[0], None), {"first": spare[1], "others": [spare[2]]}
    vars(model).update(lazy=Lazy(), cycle=(cycle := []), words=[Lazy()] * 10**4)
    cycle.append(cycle)
    assert keras_models.optimizers_of(model) == [model.optimizer, *spare]
    fit(model, Attaching())
    assert model.optimizer.iterations == len(X)


class Doubling(hooks.HookedCallback):
    def on_test_begin(self, logs=None):
        hooks.edit_logs_of_evaluate(self.model, lambda logs: {"loss": 2 * logs["loss"]})


@pytest.mark.parametrize("following", ["evaluate", "fit"])
def test_an_edit_of_the_logs_ends_with_its_evaluate_even_if_that_raises(following):
    model, doubling = compiled(run_eagerly=True), Doubling()
    model.optimizer.learning_rate = 0.0
    plain, attributes = model.evaluate(X, X, verbose=0), set(vars(model))
    assert model.evaluate(X, X, verbose=0, callbacks=[doubling]) == 2 * plain
    assert set(vars(model)) == attributes
    failing = keras.callbacks.LambdaCallback()
    failing.on_test_batch_end = lambda batch, logs: 1 / 0
    with pytest.raises(ZeroDivisionError):
        model.evaluate(X, X, verbose=0, callbacks=[doubling, failing])
    result = getattr(model, following)(X, X, verbose=0)
    assert (result.history["loss"][0] if following == "fit" else result) == pytest.approx(plain)


@pytest.mark.parametrize("way", ["wrapper", "monitor", "autocast", "autocast, with state"])
@pytest.mark.parametrize("is_override", [False, True])
def test_a_train_function_of_the_user_s_runs_in_every_step(way, is_override):
    def slowing(model, function):
        def train_function(iterator):
            model.optimizer.learning_rate = model.optimizer.learning_rate / 2
            return function(iterator)

        return train_function

    class Slowing(keras.Sequential):
        def make_train_function(self, force=False):
            if force or self.train_function is None:
                super().make_train_function(force)
                self.train_function = slowing(self, self.train_function)

    def trained(way):
        keras.utils.set_random_seed(0)
        parts = [keras.Input((8,)), keras.layers.Dense(8), keras.layers.BatchNormalization()]
        model = (Slowing if is_override else keras.Sequential)(parts[: 2 + ("state" in way)])
        optimizer, x = keras.optimizers.SGD(0.5), np.random.normal(size=(32, 8))
        if "autocast" in way:
            tf_mixed.autocast(model)
        model.compile(
            tools.Dynamic(optimizer) if way in ("wrapper", "monitor") else optimizer, "mse"
        )
        if not is_override:
            model.make_train_function()
            model.train_function = slowing(model, model.train_function)
        callbacks = [tf_mixed.LossScaleMonitor()] * (way == "monitor")
        model.fit(x, x, 8, shuffle=False, verbose=0, callbacks=callbacks)
        return model.layers[0].get_weights()[:1]

    assert tools.worst_error(trained(way), trained("state" * ("state" in way))) < 1e-3


def test_functions_that_run_eagerly_and_callbacks_that_are_pickled():
    model, x = tf_mixed.autocast(keras.Sequential([keras.layers.Dense(4)])), np.eye(4)
    model.compile("sgd", "mse", steps_per_execution=2)
    callbacks = [tf_mixed.LossScaleMonitor(), tf_mixed.OverflowGuard()]
    tf.config.run_functions_eagerly(True)
    try:
        with tools.ignoring("tf.data functions"):
            model.fit(x, x, 2, verbose=0, callbacks=callbacks)
    finally:
        tf.config.run_functions_eagerly(False)
    assert model.optimizer.iterations.numpy() == 2
    assert pickle.loads(pickle.dumps(callbacks))[1].stopped is False
