"""One rank's program: rank.py FOLDER SCENARIO..."""

import sys
import warnings
from pathlib import Path

import tf_mixed.horovod as hvd
from tests.helpers.horovod.common import SCENARIOS
from tests.horovod.scenarios import basics, features, overlap, parting, resuming, scoring  # noqa: F401

if __name__ == "__main__":
    warnings.simplefilter("error", UserWarning)
    hvd.init(process_sets=features.STATIC_SETS)
    for name in sys.argv[2:]:
        SCENARIOS[name](Path(sys.argv[1]))
        Path(sys.argv[1], f"{name}.{hvd.rank()}.passed").touch()
