"""Runs a program as two Horovod ranks on two hosts: network namespaces, joined by one link.

Neither can reach anything else. It needs `iproute2`, and a system that allows user namespaces.
"""

from __future__ import annotations

import os
import subprocess
import sys
import time
from collections.abc import Sequence

LINK = "link0"
ADDRESSES = ("10.0.0.1", "10.0.0.2")


def command(program: Sequence[str]) -> list[str]:
    namespaces = ["unshare", "--map-root-user", "--net", "--mount"]
    return [*namespaces, sys.executable, "-P", __file__, *program]


def limit(bytes_per_second: float | None) -> None:
    """Slows what this rank's host sends, or with None lets it go at full speed."""
    rate = ["tbf", "rate", f"{bytes_per_second or 0:.0f}bps", "burst", "128k", "latency", "2s"]
    queue = rate if bytes_per_second else ["pfifo", "limit", "10000"]
    subprocess.run(["tc", "qdisc", "replace", "dev", LINK, "root", *queue], check=True)


def _connect() -> None:
    lines = [
        "mount -t tmpfs tmpfs /run",  # where `ip netns` keeps its names
        "ip netns attach host0 $$",
        "ip netns add host1",
        f"ip link add {LINK} type veth peer name {LINK} netns host1",
    ]
    for host, address in enumerate(ADDRESSES):
        lines.append(f"ip -n host{host} address add {address}/24 dev {LINK}")
        lines += [f"ip -n host{host} link set {device} up" for device in ("lo", LINK)]
    subprocess.run(["sh", "-ec", "\n".join(lines)], check=True)


def main(program: Sequence[str]) -> int:
    from horovod.runner import gloo_run
    from horovod.runner.common.util import hosts
    from horovod.runner.http.http_server import RendezvousServer

    _connect()
    slots = hosts.get_host_assignments([hosts.HostInfo(address, 1) for address in ADDRESSES], 2)
    server = RendezvousServer()
    shared = gloo_run.create_run_env_vars(ADDRESSES[0], [LINK], str(server.start()))
    server.init(slots)
    ranks = [
        subprocess.Popen(
            ["ip", "netns", "exec", f"host{slot.rank}", *program],
            env={**os.environ, **shared, **gloo_run.create_slot_env_vars(slot)},
        )
        for slot in slots
    ]
    while None in (codes := [rank.poll() for rank in ranks]) and not any(codes):
        time.sleep(0.1)
    for rank in ranks:
        rank.kill()
    return int(any(codes))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
