"""What real launchers do to ranks: they bind them, leave variables out, and kill all when one has exited."""

import os
import re
import shutil

import pytest
from support.data import chat, write_records
from support.hosts import Process, Processes, rank_environment, wait_until
from support.launchers import LAUNCHERS, mpirun
from support.programs import BUILD, TRAIN, preloading, run, train
from support.runs import Job, random_model


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    folder = tmp_path_factory.mktemp("small")
    model = random_model(folder / "model", decoder_layers=1, tower_layers=1)
    data = write_records(folder / "a.jsonl", [chat(f"{i}?", "Yes.") for i in range(8)])
    return dict(model_name_or_path=model, data_path=data, per_device_train_batch_size=1)


@pytest.fixture(scope="module")
def node(tmp_path_factory):
    return preloading("mock_node", tmp_path_factory.mktemp("node"))


@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_the_checkpoint_of_a_stop_is_uploaded_before_any_rank_exits(small, tmp_path, launcher):
    """VLTUNE_UPLOAD_SECONDS=45 outlasts the 30 s that torchrun leaves the last rank."""
    held, rclone = tmp_path / "held", tmp_path / "rclone"
    rclone.write_text(
        f'#!/bin/sh\ncase "$*" in *" copy "*checkpoint-1) touch {held}; '
        f"sleep {os.environ.get('VLTUNE_UPLOAD_SECONDS', 4)}; rm {held};; esac\n"
        f'exec {shutil.which("rclone")} "$@"\n'
    )
    rclone.chmod(0o755)
    job = Job(tmp_path / "out", **small, max_steps=9, max_run_minutes=1e-9, upload_to=tmp_path / "far")
    noting_its_end = [
        "sh",
        "-c",
        f'"$@"; status=$?; [ -e {held} ] && touch {tmp_path}/early; exit $status',
        "sh",
    ]
    with Processes() as processes:
        path = {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
        parent = processes.add(Process([*launcher(), *noting_its_end, *job.line()], path))
        assert parent.wait(timeout=300) != 0 and "step 1 is saved" in parent.log
    assert not (tmp_path / "early").exists()
    for path in (job.folder / "checkpoint-1").rglob("*.*"):
        assert (tmp_path / "far" / path.relative_to(job.folder)).read_bytes() == path.read_bytes()
    assert (tmp_path / "far/checkpoint-1/trainer_state.json").exists()


def test_a_rank_that_is_killed_meanwhile_does_not_cut_the_upload_off(small, tmp_path):
    rclone, held = tmp_path / "rclone", tmp_path / "held"
    rclone.write_text(
        f'#!/bin/sh\ncase "$*" in *"- /checkpoint-"*) touch {held}; while [ -e {held} ]; do sleep 0.1; '
        f'done;; esac\nexec {shutil.which("rclone")} "$@"\n'
    )
    rclone.chmod(0o755)
    job = Job(tmp_path / "out", **small, max_steps=1, upload_to=tmp_path / "far")
    with Processes() as processes:
        first, second = job.start(processes, 2, lambda rank: {"PATH": f"{tmp_path}:{os.environ['PATH']}"})
        wait_until(held.exists, 60)
        assert second.poll() is None
        second.kill()
        second.wait()
        held.unlink()
        first.finish()
    assert (tmp_path / "far/model.safetensors").exists()


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two CPUs")
@pytest.mark.parametrize("how", ["mpirun", "two CPUs", "one CPU"])
def test_the_prep_child_gets_the_cpus_of_all_its_ranks(small, tmp_path, how):
    job, allowed = (
        Job(tmp_path, **small, max_steps=10**6, save_strategy="no"),
        sorted(os.sched_getaffinity(0)),
    )
    with Processes() as processes:
        if how == "mpirun":
            first = processes.add(Process([*mpirun(), "--bind-to", "hwthread", *job.line()]))
        else:
            cpus = allowed[:2] if how == "two CPUs" else allowed[:1] * 2
            lines = [["taskset", "-c", str(cpu), *job.line()] for cpu in cpus]
            first, _ = [processes.add(Process(line, rank_environment(n, 2))) for n, line in enumerate(lines)]
        wait_until(job.logged, 60)
        *ranks, child = first.descendants()
        bound = [os.sched_getaffinity(pid) for pid in ranks or [rank.pid for rank in processes.started]]
        assert [len(cpus) for cpus in bound] == [1, 1]
        assert os.sched_getaffinity(child) == bound[0] | bound[1]
        assert how != "one CPU" or "may use only 1 of its" in first.log


def test_ranks_share_their_nodes_memory_without_being_told_their_number(small, node, tmp_path):
    group = tmp_path / "sys/fs/cgroup/job"
    for folder in (group, tmp_path / "proc/self"):
        folder.mkdir(parents=True)
    (tmp_path / "proc/self/cgroup").write_text("0::/job\n")
    (group / "memory.max").write_text(f"{200 << 10}\n")
    (group / "memory.stat").write_text("anon 0\n")
    env = node | {"MOCK_ROOT": str(tmp_path), "LOCAL_WORLD_SIZE": ""}
    log = Job(tmp_path / "out", **small).run_ranks(2, 1, lambda rank: env).log
    assert "does not fit in 90.0 KiB of host memory" in log


@pytest.mark.skipif("thread" in BUILD.name, reason="ThreadSanitizer turns vfork into fork")
def test_no_child_is_started_by_a_fork(small, node, tmp_path):
    flags = dict(small, max_steps=1, output_dir=tmp_path / "out", upload_to=tmp_path / "far")
    train(**flags, env=node | {"MOCK_PINNED": "1"})
    assert (tmp_path / "far/model.safetensors").exists()


@pytest.mark.parametrize("threads", [0, 5])
def test_a_thread_that_cannot_start_is_a_clear_error(small, node, tmp_path, threads):
    log = train(**small, output_dir=tmp_path, env=node | {"MOCK_THREADS": str(threads)}, status=1).stderr
    assert re.search(r"cannot start a thread: .+ulimit -v", log)


def test_a_plan_for_more_ranks_than_can_run_is_refused():
    assert "4096" in run(TRAIN, dry_run=True, preset="qwen2-vl-tiny", world_size=4097, status=2).stderr


def test_thousands_of_data_files_reach_the_child(small, tmp_path):
    folder = tmp_path / ("a long name, with a comma " * 8)
    folder.mkdir()
    paths = [write_records(folder / f"{i}.jsonl", [chat("Hi", "Yes")]) for i in range(700)]
    assert sum(len(str(path)) for path in paths) > 128 << 10
    job = Job(tmp_path / "out", **small).run(data_path=paths, max_steps=1)
    assert "700 in an epoch" in job.log
