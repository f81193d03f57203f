"""How ranks learn their place, meet, exchange values, and end when one of them is lost."""

import os
import shutil
import signal
import socket
import struct
import subprocess
import sys
import time

import pytest
from support.hosts import rank_environment, wait_until
from support.programs import ROOT, run, tool

RANKS = tool("train/ranks")


@pytest.fixture
def start(tmp_path):
    started = []

    def start_rank(rank, size, what, timeout=30, **variables):
        line = [RANKS, tmp_path, str(timeout), what]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        started.append(
            subprocess.Popen(line, env={**os.environ, **rank_environment(rank, size), **variables}, **pipes)
        )
        return started[-1]

    yield start_rank
    for process in started:
        process.kill()
        process.communicate()


def ending(process):
    errors = process.communicate(timeout=20)[1]
    return process.returncode, errors


@pytest.mark.parametrize("size", [1, 3])
def test_exchanges_and_collectives(start, tmp_path, size):
    ranks = [start(rank, size, "exchange") for rank in reversed(range(size))]
    assert [ending(rank) for rank in ranks] == [(0, "")] * size
    assert not list(tmp_path.iterdir())


@pytest.mark.reference
def test_beside_torchruns_store(tmp_path):
    flags = ["--no-python", "--nproc_per_node=2", "--rdzv_backend=c10d", "--rdzv_endpoint=127.0.0.1:0"]
    flags.append("--local_addr=127.0.0.1")
    done = run(sys.executable, "-m", "torch.distributed.run", *flags, RANKS, tmp_path, 30, "exchange")
    assert sorted(done.stdout.splitlines()) == ["rank 0 of 2 agrees", "rank 1 of 2 agrees"]


@pytest.mark.skipif(not shutil.which("mpirun"), reason="no mpirun")
def test_under_mpirun(tmp_path):
    flags = ["--allow-run-as-root", "--oversubscribe", "-n", 2]
    done = run("mpirun", *flags, RANKS, tmp_path, 30, "exchange")
    assert sorted(done.stdout.splitlines()) == ["rank 0 of 2 agrees", "rank 1 of 2 agrees"]


SRUN = (
    "SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=11 SLURM_PROCID=9 SLURM_LOCALID=1 SLURM_NODEID=2 "
    "SLURM_STEP_TASKS_PER_NODE=4(x2),3"
)


@pytest.mark.parametrize(
    ("variables", "status", "expected"),
    [
        ("", 0, "only 1 of the 4 visible GPUs"),
        (SRUN, 0, "srun 9/11 1/3 gpu 1"),
        (f"{SRUN} PMI_SIZE=11 PMI_RANK=9", 0, "srun 9/11"),
        (f"{SRUN} WORLD_SIZE=8 RANK=7 LOCAL_RANK=3 LOCAL_WORLD_SIZE=4", 0, "torchrun 7/8 3/4 gpu 3"),
        ("PMI_SIZE=4 PMI_RANK=2 MPI_LOCALRANKID=2 MPI_LOCALNRANKS=4", 0, "mpirun 2/4 2/4 gpu 2"),
        ("SLURM_NTASKS=8 SLURM_PROCID=0 SLURM_LOCALID=0", 0, "srun did not start this process"),
        ("WORLD_SIZE=2 RANK=0", 2, "WORLD_SIZE is set but LOCAL_RANK is not"),
        ("WORLD_SIZE=2 RANK=2 LOCAL_RANK=0", 2, "RANK is '2', but must be a number from 0 to 1"),
        ("WORLD_SIZE=8 RANK=0 LOCAL_RANK=0 LOCAL_WORLD_SIZE=8", 2, "runs 8 ranks but has 4 visible GPUs"),
    ],
)
def test_launcher_environment(tmp_path, variables, status, expected):
    done = run(
        RANKS, tmp_path, 1, "place", status=status, env=dict(pair.split("=") for pair in variables.split())
    )
    assert expected in done.stdout + done.stderr


def invitation(folder):
    wait_until(lambda: any(path.stat().st_size for path in folder.glob(".ranks-*")))
    return next(folder.glob(".ranks-*"))


def test_strays_cannot_join(start, tmp_path):
    first = start(0, 2, "exchange")
    path = invitation(tmp_path)
    assert path.stat().st_mode & 0o077 == 0
    version, port = struct.unpack_from("II", path.read_bytes())
    assert version == 1
    with (
        socket.create_connection(("127.0.0.1", port)),
        socket.create_connection(("127.0.0.1", port)) as guess,
    ):
        guess.sendall(struct.pack("16sQiiii", b"", 1, 1, 2, 0, 0))
        assert guess.recv(16) == b""
        assert [ending(rank) for rank in (start(1, 2, "exchange"), first)] == [(0, "")] * 2


def test_nodes_meet_after_unequal_numbers_of_restarts(start):
    ranks = [start(rank, 2, "exchange", 5, TORCHELASTIC_RESTART_COUNT=str(rank)) for rank in range(2)]
    assert [ending(rank) for rank in ranks] == [(0, "")] * 2


def test_a_missing_rank_is_named(start):
    ranks = [start(rank, 3, "loop", timeout=1) for rank in (0, 1)]
    assert "rank 2 of 3 did not join" in ending(ranks[0])[1]
    assert ending(ranks[1])[0] == 1


def test_a_folder_that_is_not_shared_is_named(start, tmp_path):
    status, errors = ending(start(1, 2, "loop", timeout=0.2))
    assert status == 1
    assert f"all ranks must see the same folder {tmp_path}" in errors


@pytest.mark.parametrize(
    ("victim", "how", "expected"),
    [
        (2, signal.SIGKILL, "rank 2 died"),
        (0, signal.SIGKILL, "rank 0 died"),
        (1, signal.SIGSTOP, "rank 1 has been silent"),
        (0, signal.SIGSTOP, "rank 0 has been silent"),
        (1, "hang", "rank 1 hangs"),
        (0, "hang", "rank 0 hangs"),
        (2, "leave", "rank 2 left the run early"),
        (0, "leave", "rank 0 left the run early"),
    ],
)
def test_a_lost_rank_ends_the_others(start, tmp_path, victim, how, expected):
    ranks = [start(rank, 3, "loop", timeout=1.5) for rank in range(3)]
    assert [rank.stdout.readline() for rank in ranks] == ["joined\n"] * 3
    lost = ranks.pop(victim)
    if isinstance(how, signal.Signals):
        lost.send_signal(how)
    else:
        (tmp_path / f"{how}-{victim}").touch()
    for status, errors in map(ending, ranks):
        assert status == 1
        assert expected in errors


def test_a_suspended_job_goes_on(start):
    ranks = [start(rank, 2, "loop", timeout=1.5) for rank in range(2)]
    assert [rank.stdout.readline() for rank in ranks] == ["joined\n"] * 2
    for how, seconds in ((signal.SIGSTOP, 2), (signal.SIGCONT, 0.5)):
        for rank in ranks:
            rank.send_signal(how)
        time.sleep(seconds)
    assert [rank.poll() for rank in ranks] == [None, None]


def test_ranks_out_of_step_are_named(start):
    ranks = [start(0, 2, "loop"), start(1, 2, "stray")]
    assert all("out of step with rank 1" in ending(rank)[1] for rank in ranks)


@pytest.fixture(scope="module")
def mock_nccl(tmp_path_factory):
    folder = tmp_path_factory.mktemp("nccl")
    run("cc", "-shared", "-fPIC", ROOT / "tests/support/mock_nccl.c", "-o", folder / "libnccl.so.2")
    return {"LD_LIBRARY_PATH": str(folder)}


def test_nccl_is_called_by_its_contract(start, mock_nccl):
    for rank in [start(rank, 2, "nccl", **mock_nccl) for rank in range(2)]:
        calls, errors = rank.communicate(timeout=20)
        assert (rank.returncode, errors) == (0, "")
        assert calls.startswith("connect at run time: 0\n")
        assert calls.splitlines()[-6:] == [
            "NCCL 2.28.9",
            "all-reduce 3 of type 9, 0 bytes on",
            "reduce-scatter 5 of type 7, 8 bytes on",
            "all-gather 7 of type 1, -16 bytes on",
            "finalize",
            "destroy",
        ]


@pytest.mark.parametrize(("result", "expected"), [("6", "rank 1: NCCL: remote error"), ("7", "rank 1 hangs")])
def test_after_a_fault_in_nccl_every_rank_aborts(start, mock_nccl, result, expected):
    ranks = [
        start(0, 2, "nccl", 3, **mock_nccl),
        start(1, 2, "nccl", 3, MOCK_NCCL_RESULT=result, **mock_nccl),
    ]
    for rank in ranks:
        calls, errors = rank.communicate(timeout=20)
        assert (rank.returncode, calls.splitlines()[-1]) == (1, "abort")
        assert expected in errors


def test_a_hung_gpu_is_named_though_its_host_is_ahead(start, mock_nccl):
    for status, errors in map(ending, [start(rank, 2, "hung-gpu", 2, **mock_nccl) for rank in range(2)]):
        assert status == 1
        assert "the GPU of rank 1 hangs" in errors


def test_a_busy_driver_is_not_taken_for_silence(start, mock_nccl):
    ranks = [start(rank, 2, "busy-gpu", 2, **mock_nccl) for rank in range(2)]
    assert [ending(rank) for rank in ranks] == [(0, "")] * 2


@pytest.mark.parametrize(
    "reason", ["Duplicate GPU detected : rank 0 and rank 1", "no socket interface found"]
)
def test_nccls_refusal_keeps_its_own_cause(start, mock_nccl, reason):
    for status, errors in map(
        ending, [start(n, 2, "nccl", MOCK_NCCL_MISUSE=reason, **mock_nccl) for n in (0, 1)]
    ):
        assert status == 1 and reason in errors
        assert ("a GPU of its own" in errors) == reason.startswith("Duplicate")


@pytest.mark.parametrize(
    ("visible", "picked"),
    [("0,1 0,1 2,3 2,3", "0 1 0 1"), ("0,1 2,3 0,1 2,3", "0 0 1 1"), ("0,1 0,1 0,1", "")],
)
def test_groups_of_ranks_share_out_the_gpus_that_they_see(start, visible, picked):
    views = visible.split()
    ranks = [start(n, len(views), "pick-of-2", CUDA_VISIBLE_DEVICES=view) for n, view in enumerate(views)]
    outputs, errors = zip(*(rank.communicate(timeout=20) for rank in ranks), strict=True)
    assert "".join(outputs).split() == picked.split()
    assert all(("runs 3 ranks but has 2 visible GPUs" in text) == (not picked) for text in errors)
