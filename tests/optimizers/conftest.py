"""Runs the optimizers' tests for each wrapper, and in each way of executing a step."""

import contextlib
import zlib
from unittest import mock

import keras
import pytest

from tests.helpers import marks, tools
from tf_mixed import finite, xla
from tf_mixed.optimizers import update

FORMS = ["loop", "selection"]  # of the guard under XLA: a CPU's, and a GPU's

MODES = ["eager", *(f"{mode}-{form}" for mode in ("graph", "xla") for form in FORMS)]


@pytest.hookimpl(tryfirst=True)
def pytest_generate_tests(metafunc):
    """Covers wrappers and modes pairwise, since the wrappers share one step.

    A test runs with each wrapper and in each mode. The pairs of the two rotate from test to test.
    """
    given = metafunc.definition.iter_markers("parametrize")
    marked = keras.tree.flatten([mark.args[0] for mark in given])
    for name, values in (("mode", MODES), ("form", FORMS)):
        if {"wrapper", name} <= set(metafunc.fixturenames) and name not in marked:
            wrappers, start = list(tools.WRAPPERS), zlib.crc32(metafunc.function.__name__.encode())
            pairs = [
                (wrappers[(start + i) % len(wrappers)], values[i % len(values)])
                for i in range(max(len(wrappers), len(values)))
            ]
            mark = pytest.mark.parametrize(("wrapper", name), pairs, indirect=True)
            metafunc.definition.add_marker(mark)


@pytest.fixture(params=list(tools.WRAPPERS))
def wrapper(request):
    return tools.WRAPPERS[request.param]


@contextlib.contextmanager
def guarded_by(form):
    """Traces as on the machine that gets `form`, and fails unless it alone guarded an update."""
    used = set()

    def noting(name):
        real = getattr(update, f"by_{name}")
        return lambda *arguments: (used.add(name), real(*arguments))[1]

    with (
        mock.patch.object(finite, "on_cpu", lambda: form == "loop"),
        mock.patch.object(
            xla, "is_worth_compiling", lambda _: True
        ),  # as for a model of a real size
        mock.patch.multiple(update, **{f"by_{name}": noting(name) for name in FORMS}),
    ):
        yield
    assert used == {form}, f"The test is meant for the guard by {form}, and used {used or 'none'}."


@pytest.fixture(params=FORMS)
def form(request):
    """For a test that applies gradients in a graph or under XLA."""
    with guarded_by(request.param):
        yield request.param


# The selection is what runs on our users' cards.
@pytest.fixture(params=marks.others_full(["eager", "graph-selection", "xla-selection"], MODES))
def mode(request):
    """For a test that applies gradients. Eager steps are the same on every machine."""
    name, _, form = request.param.partition("-")
    with guarded_by(form) if form else contextlib.nullcontext():
        yield name
