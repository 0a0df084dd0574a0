"""Runs several tutorials in one process, since starting one is slow.

The only argument is JSON: a list of a script's name and its arguments, or of "stop" and a folder.
"""

import importlib
import json
import os
import sys
from pathlib import Path

if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).parents[3] / "tutorials"))

    for name, *arguments in json.loads(sys.argv[1]):
        if name != "stop":
            importlib.import_module(name).main(arguments)
        elif os.environ.get("HOROVOD_RANK", "0") == "0":
            Path(arguments[0]).mkdir()
            Path(arguments[0], "stop").touch()
