"""The first words of a launch line that starts two ranks."""

import shutil
import sys

import pytest


def torchrun():
    meeting = ["--rdzv_backend=c10d", "--rdzv_endpoint=127.0.0.1:0", "--local_addr=127.0.0.1"]
    return [sys.executable, "-m", "torch.distributed.run", "--no-python", "--nproc_per_node=2", *meeting]


def mpirun():
    if not shutil.which("mpirun"):
        pytest.skip("no mpirun")
    return ["mpirun", "--allow-run-as-root", "--oversubscribe", "-n", "2"]


def as_own_host(rank):
    """NCCL takes the ranks for different hosts, and so lets them share a card."""
    place = {"LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "1", "NCCL_HOSTID": f"host{rank}"}
    return place | {"NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}


LAUNCHERS = [pytest.param(torchrun, marks=pytest.mark.reference), mpirun]
