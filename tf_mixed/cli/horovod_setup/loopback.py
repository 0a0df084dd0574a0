"""`horovodrun --gloo`, with nothing listening beyond this machine.

`horovodrun` opens its rendezvous server on every interface, even for a run on one host.
"""

from __future__ import annotations

import sys
from collections.abc import Sequence


def command(ranks: int, program: Sequence[str]) -> list[str]:
    placement = ["-np", str(ranks), "-H", f"localhost:{ranks}", "--network-interface", "lo"]
    return [
        sys.executable,
        "-P",
        __file__,
        "--gloo",
        "--start-timeout",
        "120",
        *placement,
        *program,
    ]


def main() -> None:
    from horovod.runner import launch
    from horovod.runner.http import http_server

    find_port = http_server.find_port
    http_server.find_port = lambda serve: find_port(lambda at: serve(("127.0.0.1", at[1])))
    launch.run_commandline()


if __name__ == "__main__":
    main()
