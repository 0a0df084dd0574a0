"""Runs a program twice, adding two addresses and an index. It need not import TensorFlow."""

import socket
import subprocess
import sys


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return f"127.0.0.1:{server.getsockname()[1]}"


if __name__ == "__main__":
    command = [sys.executable, *sys.argv[1:], f"{free_address()},{free_address()}"]
    processes = [subprocess.Popen([*command, index]) for index in "01"]
    sys.exit(any([process.wait() for process in processes]))  # noqa: C419
