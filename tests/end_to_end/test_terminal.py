"""What a user sees at a terminal and in a log, and what Ctrl-C does."""

import contextlib
import os
import pty
import signal
import subprocess
from pathlib import Path

import pytest
from support.data import chat, write_records
from support.hosts import Processes, wait_until
from support.inspecting import tiny_model
from support.programs import TRAIN
from support.runs import Job

ERASE_LINE = b"\r\033[K"


@pytest.fixture
def job(tmp_path):
    return Job(tmp_path / "out", model_name_or_path=tiny_model(), max_steps=10**6, save_strategy="no")


def test_a_terminal_gets_a_line_that_renews_itself_and_ctrl_c_saves(job):
    screen, terminal = pty.openpty()
    trainer = subprocess.Popen(job.line(logging_steps=10**6), stderr=terminal)
    os.close(terminal)
    shown = b""
    try:
        while shown.count(b"\033[?7h\r") < 2:
            shown += os.read(screen, 4096)
        trainer.send_signal(signal.SIGINT)
        with contextlib.suppress(OSError):  # how a terminal says that its last user has left
            while text := os.read(screen, 4096):
                shown += text
        assert trainer.wait(timeout=30) == 75
    finally:
        trainer.kill()
        os.close(screen)
    assert any(b"tokens/s" in line and b"\n" not in line for line in shown.split(ERASE_LINE))
    assert b"a second Ctrl-C exits at once" in shown and len(job.checkpoints()) == 1


def test_a_log_gets_plain_lines(job):
    log = job.run(max_steps=3).log
    assert "\nstep 3/3 " in log and "\033" not in log


def spent_seconds(process):
    user_ticks = Path(f"/proc/{process.pid}/stat").read_text().rpartition(")")[2].split()[11]
    return int(user_ticks) / os.sysconf("SC_CLK_TCK")


def test_a_second_ctrl_c_does_not_wait_for_the_step(job, tmp_path):
    """The first step would take many seconds."""
    many = write_records(tmp_path / "many.jsonl", [chat("Hi", "Hello.")] * 5000)
    with Processes() as processes:
        (trainer,) = job.start(processes, data_path=many, per_device_train_batch_size=5000)
        wait_until(lambda: "Memory plan" in trainer.log, seconds=120)
        planned_at = spent_seconds(trainer)
        wait_until(lambda: spent_seconds(trainer) > planned_at + 0.5)
        trainer.send_signal(signal.SIGINT)
        wait_until(lambda: "a second Ctrl-C" in trainer.log)
        trainer.send_signal(signal.SIGINT)
        trainer.finish(130)
    assert job.checkpoints() == []


def test_help_ends_quietly_when_its_reader_has_left():
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "wb") as pipe:
        assert subprocess.run([TRAIN, "--help"], stdout=pipe, stderr=subprocess.PIPE).stderr == b""
