"""The runner and its hooks, with clients that only take notes."""

import keras
import numpy as np
import pytest

from tf_mixed.fit import hooks
from tf_mixed.fit.runner import Client

X = np.arange(6, dtype="float32")[:, None]


class Attaching(keras.callbacks.Callback):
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


def test_a_client_s_last_event_follows_every_callback_also_beside_a_nested_list():
    model, events = compiled(run_eagerly=True), []
    first = Attaching(after_callbacks=lambda: events.append("client"))
    nested = keras.callbacks.CallbackList([keras.callbacks.Callback()])
    last = keras.callbacks.LambdaCallback(on_train_end=lambda _: events.append("callback"))
    history = fit(model, first, nested, last)
    assert events == ["callback", "client"] and first.others == [first, nested, last, history]
    assert hooks.clients_of(model) == hooks.all_callbacks() == []


def test_an_exception_detaches_the_clients():
    model = compiled(run_eagerly=True)
    with pytest.raises(ZeroDivisionError):
        fit(model, Attaching(after_steps=lambda *_: 1 / 0))
    model.train_on_batch(X, X)
    assert model.optimizer.iterations == 2


def test_only_a_fit_gets_added_callbacks(monkeypatch):
    model, lists = compiled(run_eagerly=True), []
    monkeypatch.setattr(hooks, "BEFORE_CALLBACKS", [lists.append])
    keras.callbacks.CallbackList(model=model).on_train_begin()
    assert not lists
    history = fit(model)
    assert [found.callbacks for found in lists] == [[history]]
