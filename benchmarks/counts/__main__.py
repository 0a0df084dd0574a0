"""Its worker processes could not import what this file defined, so that is in `compiling.py`."""

from benchmarks.counts import compiling

compiling.main()
