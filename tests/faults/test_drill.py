"""A seeded drill: whatever befalls a run, starting it again ends in the undisturbed weights.
VLTUNE_DISTURBANCES=1000 runs the long form, and VLTUNE_DRILL_SEED another order."""

import contextlib
import functools
import itertools
import os
import random
import shutil
import signal
import subprocess
import time
from collections import Counter
from pathlib import Path

import pytest
from support.hosts import Processes, wait_until
from support.programs import preloading
from support.runs import Job, assert_identical, narrow_model, shared_data

DISTURBANCES = int(os.environ.get("VLTUNE_DISTURBANCES", 14))
STEPS = min(6 * DISTURBANCES, 250)
LAST_STEPS = 30  # no disturbance begins in these
COMMON = dict(max_steps=STEPS, per_device_train_batch_size=1, save_steps=2, save_total_limit=3)
COMMON |= dict(lr_scheduler_type="cosine", weight_decay=0.1, ddp_timeout=20, prep_silence=0.5)
# Ranks, prep hosts, and flags.
SETUPS = [
    (2, 2, dict(zero_stage=3)),
    (1, 0, dict(lora_enable=True, lora_dropout=0.2)),
    (1, 2, dict(state_precision="bf16")),
    (2, 0, dict(zero_stage=1, lora_enable=True)),
]
OWN_MOUNTS = ["unshare", "--map-root-user", "--mount"]


class JobOnSmallDisk(Job):
    """Its folder is on a tmpfs in a mount namespace of its own, which the test sees through /proc."""

    def __init__(self, processes, place, **flags):
        place.mkdir()
        holder = processes.start(
            [*OWN_MOUNTS, "sh", "-ec", f"mount -t tmpfs -o size=80m x {place}; echo; cat"]
        )
        assert holder.stdout.readline(), holder.log
        self.enter = ["nsenter", f"--target={holder.pid}", "--user", "--mount", "--preserve-credentials"]
        self.disk = Path(f"/proc/{holder.pid}/root{place}")
        super().__init__(self.disk / "out", **flags, output_dir=place / "out")

    def line(self, **flags):
        return [*self.enter, *super().line(**flags)]


class Drill:
    """One run, and what can befall it."""

    def __init__(self, processes, rng, env, folder, model, ranks, hosts, flags):
        self.processes, self.rng, self.env, self.size = processes, rng, env, ranks
        self.served = dict(model_name_or_path=model, data_path=shared_data(), threads=1)
        self.hosts = [processes.host(**self.served, bind=f"ipc://{folder}-{i}") for i in range(hosts)]
        flags = COMMON | self.served | flags | dict(prep=[host.address for host in self.hosts] or None)
        self.job = JobOnSmallDisk(processes, folder, **flags)
        self.start()

    def start(self):
        self.ranks, self.killed_children = self.job.start(self.processes, self.size, lambda _: self.env), 0

    def running(self):
        return all(rank.poll() is None for rank in self.ranks)

    def has_finished(self):
        return all(rank.poll() == 0 for rank in self.ranks)

    def await_end(self, *statuses):
        for rank in self.ranks:
            assert rank.wait(timeout=90) in (0, *statuses), [rank.log for rank in self.ranks]
        wait_until(lambda: not any(rank.session() for rank in self.ranks))

    def await_steps(self, count):
        """Counts the steps of this start alone."""
        log = self.ranks[0]
        goal = log.log.count(" loss ") + count
        wait_until(lambda: log.log.count(" loss ") >= goal or not self.running(), 90)

    def await_moment(self):
        """One in five falls in a start, if there has just been one."""
        if self.rng.random() < 0.2:
            time.sleep(self.rng.uniform(0, 0.1))
        else:
            self.await_steps(self.rng.randint(1, 4))
            time.sleep(self.rng.uniform(0, 0.02))

    def kill_a_rank(self):
        self.rng.choice(self.ranks).kill()
        # Until they have met, nothing tells a rank that the other is dead. A launcher would.
        if "step" not in self.ranks[0].log:
            for rank in self.ranks:
                rank.kill()
        self.await_end(1, -signal.SIGKILL)
        self.start()

    def ask_to_stop(self):
        self.await_steps(1)
        self.rng.choice(self.ranks).send_signal(
            self.rng.choice([signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1])
        )
        self.await_end(75)
        self.start()

    def freeze(self):
        pids = [process.pid for process in self.ranks + self.hosts] + self.ranks[0].children()
        pid = self.rng.choice(pids)
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGSTOP)
            time.sleep(self.rng.choice([0.05, 0.2, 0.8]))
            os.kill(pid, signal.SIGCONT)

    def lose_a_host(self):
        if self.hosts:
            number = self.rng.randrange(len(self.hosts))
            self.hosts[number].kill()
            self.hosts[number].wait()
            self.await_steps(self.rng.randrange(3))
            self.hosts[number] = self.processes.host(**self.served, bind=self.hosts[number].address)
            return
        wait_until(self.ranks[0].children)
        os.kill(self.ranks[0].children()[0], signal.SIGKILL)
        self.killed_children += 1
        wait_until(lambda: self.ranks[0].log.count("starting it again") >= min(self.killed_children, 3))
        if self.killed_children > 3:
            self.await_end(1, 75)
            self.start()

    def fill_the_disk(self):
        """Keeps it full until the run has ended, since the run makes room by removing checkpoints."""
        filler, left = self.job.disk / "filler", self.rng.choice([0, 1 << 12, 1 << 14])
        with filler.open("wb") as file:
            while self.running():
                more = shutil.disk_usage(self.job.disk).free - left
                with contextlib.suppress(OSError):
                    os.posix_fallocate(file.fileno(), filler.stat().st_size, more)
                time.sleep(0.005)
        self.await_end(1)
        log = "".join(rank.log for rank in self.ranks)
        assert "No space left" in log or " free" in log or self.has_finished(), log
        filler.unlink()
        self.start()

    def damage_the_newest_checkpoint(self):
        self.await_steps(5)
        for rank in self.ranks:
            rank.kill()
        self.await_end(1, -signal.SIGKILL)
        newest = self.job.folder / f"checkpoint-{self.job.checkpoints()[-1]}"
        path = self.rng.choice([newest / "trainer_state.json", *sorted(newest.glob("state/*"))])
        content = bytearray(path.read_bytes())
        at, how = self.rng.randrange(len(content) - 1), self.rng.choice(["flip", "zero", "cut", "remove"])
        if how == "flip":
            content[at] ^= 1 << self.rng.randrange(8)
        else:
            content[at:] = bytes(len(content) - at) if how == "zero" else b""
        path.unlink() if how == "remove" else path.write_bytes(content)
        for old in self.job.folder.glob("*.old*"):
            shutil.rmtree(old)
        self.start()

    def has_room(self):
        return max(self.job.checkpoints(), default=0) < STEPS - LAST_STEPS


KINDS = [Drill.kill_a_rank, Drill.kill_a_rank, Drill.ask_to_stop, Drill.freeze, Drill.lose_a_host]
KINDS += [Drill.fill_the_disk, Drill.damage_the_newest_checkpoint]


def can_mount(folder):
    return (
        subprocess.run([*OWN_MOUNTS, "mount", "-t", "tmpfs", "x", folder], capture_output=True).returncode
        == 0
    )


@pytest.mark.timeout(600 + 10 * DISTURBANCES)
def test_every_disturbed_run_ends_in_the_undisturbed_weights(tmp_path):
    if not can_mount(tmp_path):
        pytest.skip("cannot mount a tmpfs in a namespace")
    rng = random.Random(int(os.environ.get("VLTUNE_DRILL_SEED", 0)))
    model = narrow_model(tmp_path / "model")
    # Steps this small would be over before the test could react.
    paced = preloading("mock_node", tmp_path) | dict(MOCK_SLOW_PATH="metrics.jsonl", MOCK_WRITE_MS="40")
    kinds = itertools.chain.from_iterable(rng.sample(KINDS, len(KINDS)) for _ in itertools.count())

    @functools.cache
    def undisturbed(setup):
        ranks, _, flags = SETUPS[setup]
        job = Job(tmp_path / f"calm-{setup}", model_name_or_path=model, **COMMON, **flags)
        return job.run_ranks(ranks, save_strategy="no")

    done, runs = Counter(), 0
    while done.total() < DISTURBANCES:
        setup, runs = runs % len(SETUPS), runs + 1
        with Processes() as processes:
            drill = Drill(processes, rng, paced, tmp_path / str(runs), model, *SETUPS[setup])
            while done.total() < DISTURBANCES and drill.has_room():
                disturb = next(kinds)
                drill.await_moment()
                if not drill.running():  # which is a fault unless it has reached its end
                    break
                disturb(drill)
                done[disturb.__name__] += 1
            drill.await_end()
            assert_identical(drill.job.weights(), undisturbed(setup).weights())
            assert drill.job.history() == undisturbed(setup).history()
            assert drill.job.logged() == drill.job.state()["log_history"]
    print(f"{runs} runs: {dict(done)}")
