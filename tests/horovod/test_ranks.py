"""Launches real ranks. Starting them is slow, so one launch runs many scenarios."""

import pytest

from tests.helpers import tools
from tests.helpers.horovod import rank
from tests.helpers.horovod.common import SCENARIOS
from tests.helpers.horovod.launch import launch

CORE = ["unbuilt_model_under_xla_with_a_nan_on_one_rank", "compression"]
ON_FOUR = ["collectives_in_process_sets", "two_process_sets_train_two_models"]
# These take longest, and have a launch of their own.
LONG = """other_formats_get_no_scaling stock_wrapper_in_eager_execution xla_needs_no_callback
steps_that_cannot_be_split the_doctor_s_checks_can_fail a_window_with_an_overflow
resuming_from_other_files a_local_layer_in_fit a_recurrent_model_with_a_short_last_batch
retakes_in_a_plain_graph more_runs_are_killed""".split()


def scenarios_of(*modules):
    found = [name for name, f in SCENARIOS.items() if f.__module__.split(".")[-1] in modules]
    return [name for name in found if name not in (*ON_FOUR, *LONG, "adasum", "resume")]


# Each key ends in the launcher and the number of ranks.
LAUNCHES = {
    ("gloo", 2): scenarios_of("basics"),  # `be_killed` is last
    ("hangs", "gloo", 2): scenarios_of("parting", "scoring"),
    ("resumes", "gloo", 2): scenarios_of("resuming", "features", "overlap"),
    ("long", "gloo", 2): LONG,
    ("mpi", 2): [*CORE, "uneven_shards_and_callbacks_on_rank_0", "be_killed"],
    ("gloo", 4): [*CORE, "collectives", *ON_FOUR, "buckets_leave_one_after_another"],
    ("mpi", 4): ["bare_optimizer_in_a_graph", "more_collectives", "adasum", ON_FOUR[0], "resume"],
    ("hosts", 2): [
        *("buckets_leave_one_after_another", "uneven_data_over_two_epochs"),
        *("compression", "an_empty_shard_is_named"),
    ],
}


def with_launch(*how):
    """One worker runs all tests of a launch. Those of MPI share it: one resumes the other."""
    return pytest.mark.xdist_group("mpi" if "mpi" in how else "-".join(map(str, how)))


def marks(how):
    """`make test` has the shortest launch, and CI all others but the long and the large ones."""
    is_costly = how[0] in ("long", "hosts") or how[-1] == 4
    tier = pytest.mark.full if is_costly else pytest.mark.slow
    return [with_launch(*how), *[tier] * (how != ("mpi", 2))]


@pytest.fixture(scope="module")
def launched(tmp_path_factory):
    results = {}

    def run(*how):
        if how not in results:
            # Four ranks resume the job in which one of two was killed.
            resumes = how == ("mpi", 4)
            folder = run("mpi", 2)[0] if resumes else tmp_path_factory.mktemp("ranks")
            if resumes:
                (resumed := folder / "four").mkdir()
                (folder / "resume.keras").rename(resumed / "resume.keras")
                folder = resumed
            results[how] = folder, launch(*how[-2:], rank.__file__, folder, *LAUNCHES[how])
        return results[how]

    return run


@pytest.mark.parametrize(
    ("how", "name"),
    [
        pytest.param(how, name, marks=marks(how), id="-".join(map(str, (*how, name))))
        for how, names in LAUNCHES.items()
        for name in names
        if name != "be_killed"
    ],
)
def test_scenario(launched, how, name):
    folder, result = launched(*how)
    passed = list(folder.glob(f"{name}.*.passed"))
    assert len(passed) == how[-1], (result.stdout + result.stderr)[-9000:]


@pytest.mark.slow
@with_launch("gloo", 2)
def test_a_killed_rank_ends_the_job(launched):
    folder, by_gloo = launched("gloo", 2)
    assert by_gloo.returncode != 0 and "Exit code: 137" in by_gloo.stderr
    assert (folder / "resume.keras").exists()


@with_launch("mpi", 2)
def test_a_killed_rank_ends_the_job_under_mpi(launched):
    by_mpi = launched("mpi", 2)[1]
    assert by_mpi.returncode != 0 and "signal 9" in by_mpi.stderr


@pytest.mark.slow
@with_launch("gloo", 2)
def test_a_model_saved_on_a_rank_opens_without_horovod(launched):
    code = """
import sys
sys.modules["horovod"] = None
import keras, numpy, tf_mixed
for path in sys.argv[1:]:
    model = keras.saving.load_model(path)
    steps = model.optimizer.iterations.numpy()
    model.train_on_batch(numpy.eye(3), numpy.ones(3))
    assert model.optimizer.iterations.numpy() == steps + 1 > 1
"""
    folder = launched("gloo", 2)[0]
    result = tools.run_python(
        "-W", "error::UserWarning", "-c", code, folder / "batch_norm.keras", folder / "last.keras"
    )
    assert result.returncode == 0, result.stderr
