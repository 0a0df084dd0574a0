import gc
import os

import tests.helpers.startup.sitecustomize  # noqa: F401  (first, since it speeds up the imports below)

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
os.environ.setdefault("MPLBACKEND", "Agg")

import hypothesis
import keras
import pytest
import tensorflow as tf
from tensorflow.python.util import tf_stack

from tf_mixed.autocasting.fusion import duplication

collect_ignore = [
    "tests/helpers/horovod/elastic_job.py"
]  # a script, which runs when it is imported

# Two devices, for MirroredStrategy and for variables that are spread out.
tf.config.set_logical_device_configuration(
    tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 2
)
gc.disable()  # `fresh_keras` collects once for each test
# Each op of a graph records the Python stack. Under pytest's deep one, that slows tracing.
_ANY_STACK = tf_stack.extract_stack()
tf_stack.extract_stack = lambda stacklevel=1: _ANY_STACK
duplication.suits_device = lambda: True  # so the tests compute their operands as a card does
hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def fresh_keras():
    keras.backend.clear_session(free_memory=False)
    keras.mixed_precision.set_global_policy("float32")
    keras.utils.set_random_seed(0)
    # What outlives a test is never scanned again, since a scan of all that takes seconds.
    gc.collect()
    gc.freeze()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.skipped and os.environ.get("CI"):
        report.outcome, report.longrepr = "failed", "A test skipped in CI counts as failed."
    return report


@pytest.fixture(scope="session")
def mirrored():
    """One strategy per process: a second one clashes with the first one's collectives."""
    return tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
