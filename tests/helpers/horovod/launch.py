"""Starts real ranks on loopback or on two hosts of their own, under a time-out."""

import sys

from benchmarks.common import hosts
from tests.helpers import tools
from tf_mixed.cli.horovod_setup import loopback

ENVIRONMENT = {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_btl": "self,vader",
    "OMPI_MCA_btl_vader_single_copy_mechanism": "none",
    "OMPI_MCA_oob_tcp_if_include": "lo",
    "OMPI_MCA_mpi_yield_when_idle": "1",
    "HOROVOD_CYCLE_TIME": "2",
    "HOROVOD_DYNAMIC_PROCESS_SETS": "1",
}


def launch(launcher, ranks, *arguments, timeout=900):
    program = [sys.executable, *map(str, arguments)]
    if launcher == "hosts":
        return tools.run(hosts.command(program), timeout, **ENVIRONMENT)
    if launcher == "gloo":
        command = loopback.command(ranks, program)
    else:
        command = ["mpirun", "-np", ranks, "--oversubscribe", "--bind-to", "none", *program]
    return tools.run([*tools.on_loopback(), *command], timeout, **ENVIRONMENT)
