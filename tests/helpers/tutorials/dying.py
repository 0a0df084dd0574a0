"""Runs the elastic tutorial. One of its ranks kills itself when the first epoch has been saved."""

import os
import signal
import sys
import threading
import time
from pathlib import Path


def die_after(path):
    while not path.exists():
        time.sleep(0.01)
    os.kill(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).parents[3] / "tutorials"))
    import elastic

    if os.environ["HOROVOD_RANK"] == "1":
        threading.Thread(target=die_after, args=[Path(sys.argv[-1], "model.keras")]).start()
    elastic.main()
