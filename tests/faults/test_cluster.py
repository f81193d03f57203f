"""What a cluster does to a run: slow and small disks, limits on memory, and nodes that differ."""

import re
import signal

import pytest
from support.hosts import Process, Processes, rank_environment, wait_until
from support.programs import preloading
from support.runs import Job, assert_identical, shared_data, tiny_model

SHARDED = {"max_steps": 2, "per_device_train_batch_size": 2, "zero_stage": 3, "save_steps": 1}


@pytest.fixture(scope="module")
def node(tmp_path_factory):
    """Makes the `env` of a job from the variables of tests/support/mock_node.c."""
    preloaded = preloading("mock_node", tmp_path_factory.mktemp("node"))

    def environment(**variables):
        mocked = {f"MOCK_{name.upper()}": str(value) for name, value in variables.items()}
        return lambda rank: preloaded | mocked

    return environment


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return Job(tmp_path_factory.mktemp("unbroken"), **SHARDED).run_ranks(2)


def write_ms(unbroken, seconds):
    """With it, the model takes at least so long to write."""
    return 1000 * seconds // len(unbroken.weights()) + 1


@pytest.mark.parametrize(("slow", "strategy"), [("/export.", "no"), ("/shard-00001", "steps")])
def test_one_rank_may_write_for_longer_than_the_time_limit(tmp_path, node, unbroken, slow, strategy):
    env = node(slow_path=slow, write_ms=write_ms(unbroken, 3))
    job = Job(tmp_path, **SHARDED, ddp_timeout=2, save_strategy=strategy).run_ranks(2, env=env, save_steps=2)
    assert_identical(job.weights(), unbroken.weights())


def test_a_signal_does_not_wait_for_a_checkpoints_model(tmp_path, node):
    job = Job(tmp_path, **{**SHARDED, "max_steps": 10**6, "save_steps": 25})
    with Processes() as processes:
        ranks = job.start(processes, 2, node(slow_path="/model", write_ms=900))
        wait_until(lambda: list(tmp_path.glob("checkpoint-25.*/export.*/model*")))
        ranks[1].send_signal(signal.SIGTERM)
        log = "".join(rank.finish(75) for rank in ranks)
    assert "the checkpoint of step 25 holds only what a resume needs" in log
    assert sorted(path.name for path in (tmp_path / "checkpoint-25").iterdir()) == [
        "state",
        "trainer_state.json",
    ]
    step = job.checkpoints()[-1]
    assert f"checkpoint-{step}: step {step}" in job.run_ranks(2, 75, max_run_minutes=1e-9).log


def test_free_space_is_checked_before_step_1(tmp_path, node):
    companions, model = 32 << 20, (tiny_model() / "model.safetensors").stat().st_size
    env = node(free_bytes=companions + model * 3 // 2)
    for flags in ({}, {"save_strategy": "no"}):  # the sharded masters need room on their way to rank 0
        job = Job(tmp_path, **SHARDED).run_ranks(2, 1, env, **flags)
        assert "make room" in job.log and not job.logged()
    job.run_ranks(2, 0, env, save_strategy="no", zero_stage=0)


@pytest.mark.parametrize("ranks", [2, 4])
def test_a_kill_in_the_final_export_costs_no_more_room_than_the_model(tmp_path, node, unbroken, ranks):
    job = Job(tmp_path, **SHARDED)
    with Processes() as processes:
        first, second = job.start(processes, 2, node(slow_path=f"{tmp_path}/export.", write_ms=900))
        wait_until(lambda: list(tmp_path.glob("export.*/*")))
        first.kill()
        assert "rank 0 died" in second.finish(1)
    # The checkpoint has the masters already, and any shard that was written now would take minutes.
    env = node(slow_path=".partial/state/", write_ms=60_000)
    assert "checkpoint-2: step 2" in job.run_ranks(ranks, env=env, per_device_train_batch_size=4 // ranks).log
    assert_identical(job.weights(), unbroken.weights())


def test_free_space_counts_the_masters_that_a_checkpoint_leaves_out(tmp_path, node):
    def needed(**flags):
        log = Job(tmp_path, **SHARDED, **flags).run_ranks(2, 1, node(free_bytes=1000)).log
        return re.search(r"final model takes (.+?) and", log)[1]

    assert needed(save_only_model=True) == needed(save_strategy="no") != needed()


def run_unlike_ranks(job, status, second_line):
    with Processes() as processes:
        lines = enumerate([job.line(), second_line])
        ranks = [processes.add(Process(line, rank_environment(rank, 2))) for rank, line in lines]
        return "".join(rank.finish(status) for rank in ranks)


def test_one_ranks_full_disk_ends_all_and_keeps_the_last_checkpoint(tmp_path, unbroken):
    job = Job(tmp_path, **SHARDED, save_total_limit=1).run_ranks(2, 75, max_run_minutes=1e-9)
    log = run_unlike_ranks(job, 1, ["prlimit", "--fsize=100000", *job.line()])
    assert log.count("error:") == 1 and "shard-00001" in log
    assert [path.name for path in tmp_path.glob("checkpoint-*")] == ["checkpoint-1"]
    assert_identical(job.run_ranks(2).weights(), unbroken.weights())


def test_ranks_with_other_flags_are_refused(tmp_path):
    job = Job(tmp_path, **SHARDED)
    log = run_unlike_ranks(job, 2, job.line(learning_rate=0.002, zero_stage=1))
    assert "learning_rate is 0.001 on rank 0 but 0.002 on rank 1" in log
    assert "zero_stage is 3 on rank 0 but 1 on rank 1" in log


@pytest.mark.parametrize(
    "other",
    [
        {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 2},  # the same global batch
        {"per_device_eval_batch_size": 3, "eval_loss_reduction": "samples"},
        {"eval_strategy": "steps", "eval_steps": 2, "eval_delay": 1},
        {"eval_on_start": True, "do_eval": True},
        {"save_strategy": "epoch", "save_steps": 2},
        {"save_only_model": True, "save_final_model": False},
        {"max_nonfinite_steps": 1},
        {"dump_gradients": "/dev/null"},
    ],
    ids=lambda other: next(iter(other)),
)
def test_ranks_that_would_fall_out_of_step_are_refused(tmp_path, other):
    job = Job(tmp_path, **SHARDED, eval_path=shared_data(count=5, name="eval"), ddp_timeout=5)
    log = run_unlike_ranks(job, 2, job.line(**other))
    for flag in other:
        assert re.search(rf"\b{flag} is \S+ on rank 0 but \S+ on rank 1", log), flag
    assert not job.logged()


def test_ranks_may_log_at_their_own_pace(tmp_path, unbroken):
    job = Job(tmp_path, **SHARDED)
    run_unlike_ranks(job, 0, job.line(logging_steps=2))
    assert_identical(job.weights(), unbroken.weights())


@pytest.mark.parametrize(
    ("membership", "mount", "limit", "used"),
    [("0::", "", "memory.max", "anon"), ("4:memory:", "memory", "memory.limit_in_bytes", "total_rss")],
    ids=["cgroup v2", "cgroup v1"],
)
def test_the_memory_limit_of_a_slurm_job_counts(tmp_path, node, membership, mount, limit, used):
    group = tmp_path / "sys/fs/cgroup" / mount / "slurm/job_7"
    for folder in (group / "step_0", tmp_path / "proc/self"):
        folder.mkdir(parents=True)
    (tmp_path / "proc/self/cgroup").write_text(f"5:cpu:/\n{membership}/slurm/job_7/step_0\n")
    (group / limit).write_text(f"{2 << 20}\n")
    (group / "memory.stat").write_text(f"{used} {1 << 20}\n")
    job = Job(tmp_path / "out", **SHARDED).run_ranks(1, 1, node(root=tmp_path))
    assert "does not fit in 921.6 KiB of host memory" in job.log
