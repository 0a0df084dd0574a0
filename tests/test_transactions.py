import contextlib

import pytest

from tf_mixed import transactions


def test_changes_are_taken_back_and_stay_outside_a_transaction():
    transactions.assign(attributes := {}, "kept", 1)
    with transactions.undone():
        for name, value in (("kept", 2), ("new", 3), ("kept", 4)):
            transactions.assign(attributes, name, value)
        assert attributes == {"kept": 4, "new": 3}
    assert attributes == {"kept": 1}


@pytest.mark.parametrize("fails", [False, True])
def test_what_an_inner_one_keeps_the_outer_one_takes_back(fails):
    attributes = {}
    with transactions.undone():
        with contextlib.suppress(KeyError), transactions.undone(only_on_error=True):
            transactions.assign(attributes, "a", 1)
            attributes["b" if fails else "a"]
        assert attributes == ({} if fails else {"a": 1})
    assert not attributes


def test_undoing_is_no_change_of_an_outer_transaction():
    attributes = {}
    with transactions.undone(), transactions.undone():
        transactions.on_undo(transactions.assign, attributes, "a", 1)
    assert attributes == {"a": 1}
