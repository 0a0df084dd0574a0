import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from course import ranks
from course.batches import Arrays, Order
from course.vision import records
from tests.helpers.tutorials import samples

SIZE = 17


def rank_of(size, rank):
    team = ranks.Team()
    team.size, team.rank = size, rank
    return team


@pytest.fixture(scope="module", params=["arrays", "records"])
def numbered(request, tmp_path_factory):
    """Examples, and what reads each one's number from a batch."""
    if request.param == "arrays":
        return Arrays(np.arange(SIZE), np.zeros(SIZE)), lambda x: x.numpy()
    root = samples.image_records(tmp_path_factory.mktemp("records"))
    return records.read(root, 4, ranks.Team())[0], lambda x: np.rint(x[:, 0, 0, 1] * 255)


@settings(max_examples=5)
@given(st.integers(1, 4), st.integers(1, 4), st.integers(0, 2**31 - 1), st.integers(1, 9))
@pytest.mark.slow
def test_ranks_share_each_epoch_and_resume_anywhere(numbered, batch_size, size, seed, resumed_at):
    examples, numbers = numbered
    steps = SIZE // (batch_size * size)

    def drawn(rank, first_step, count):
        data = examples.shuffled(Order(batch_size, seed, first_step, rank, size))
        return np.array([numbers(x) for x, _ in data.take(count)])

    by_rank = np.array([drawn(rank, 0, 2 * steps + 9) for rank in range(size)])
    first, second = by_rank[:, :steps], by_rank[:, steps : 2 * steps]
    assert len(np.unique(first)) == first.size == len(np.unique(second))
    assert not np.array_equal(first, second)
    np.testing.assert_array_equal(drawn(size - 1, resumed_at, 2), by_rank[-1, resumed_at:][:2])


@pytest.mark.parametrize("size", [3, SIZE + 1])
@pytest.mark.slow
def test_validation_sees_every_example_once(numbered, size):
    examples, numbers = numbered
    shares = [examples.once(4, rank_of(size, rank)) for rank in range(size)]
    assert sorted(n for share in shares for x, _ in share for n in numbers(x)) == list(range(SIZE))


def test_the_global_batch_does_not_depend_on_the_number_of_ranks():
    examples = Arrays(np.arange(SIZE), np.zeros(SIZE))
    alone, *pair = (
        next(iter(examples.shuffled(order)))[0].numpy().tolist()
        for order in (Order(4, 1, 5), Order(2, 1, 5, 0, 2), Order(2, 1, 5, 1, 2))
    )
    assert alone == pair[0] + pair[1]
