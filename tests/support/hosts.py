"""Prep hosts and feeds as processes that a test can drive, and that end with it."""

import contextlib
import json
import os
import subprocess
import tempfile
import time
from pathlib import Path

from support.data import picture
from support.programs import PREP, ROOT, command, tool


def wait_until(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.01)


def rank_environment(rank, size):
    """As torchrun sets it on one node."""
    values = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size}
    return {name: str(value) for name, value in values.items()}


def _state_and_parent(pid):
    try:
        state, parent = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[:2]
    except (OSError, ValueError):
        return "Z", 0
    return state, int(parent)


def is_running(pid):
    return _state_and_parent(pid)[0] != "Z"


def children_of(parents):
    pids = [int(name) for name in os.listdir("/proc") if name.isdigit()]
    return [pid for pid in pids if _state_and_parent(pid)[1] in parents and is_running(pid)]


class Process(subprocess.Popen):
    """Its messages go to a file, so that it never waits for the test to read them."""

    def __init__(self, line, env=None):
        self.messages = tempfile.TemporaryFile("a+")  # noqa: SIM115
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": self.messages}
        super().__init__(line, env={**os.environ, **(env or {})}, text=True, start_new_session=True, **pipes)

    @property
    def log(self):
        return os.pread(self.messages.fileno(), 1 << 24, 0).decode(errors="replace")

    def children(self):
        return children_of([self.pid])

    def descendants(self):
        found, generation = [], [self.pid]
        while generation := children_of(generation):
            found += generation
        return found

    def session(self):
        """It and all that it has started, orphans too, as far as they still run."""
        members = []
        for pid in [int(name) for name in os.listdir("/proc") if name.isdigit()]:
            with contextlib.suppress(ProcessLookupError):
                if os.getsid(pid) == self.pid and is_running(pid):
                    members.append(pid)
        return members

    def resident_bytes(self):
        return int(Path(f"/proc/{self.pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")

    def finish(self, status=0):
        """Waits for the end, insists on the exit status, and returns the messages."""
        self.stdin.close()
        assert self.wait(timeout=30) == status, self.log
        return self.log


class Host(Process):
    def __init__(self, before=(), **flags):
        super().__init__(
            [*before, *command(PREP, "serve", **{"bind": "tcp://127.0.0.1:*", "threads": 2, **flags})]
        )
        self.address = self.stdout.readline().strip()
        assert self.address, self.log

    def stop(self):
        self.terminate()
        return self.finish()


class Feed(Process):
    """The trainer's side, without a model: see tests/tools/train/pull.c."""

    def __init__(self, env=None, before=(), **flags):
        super().__init__([*before, *command(tool("train/pull"), **flags)], env)
        self.owed = 1

    def tell(self, line):
        self.stdin.write(line + "\n")
        self.stdin.flush()
        self.owed += 1
        return self

    def answers(self):
        lines = []
        while self.owed:
            line = self.stdout.readline()
            assert line, self.log
            if line == "ok\n":
                self.owed -= 1
            else:
                lines.append(json.loads(line))
        return lines

    def start(self, steps, split=0, epoch=0, first=0, batch=5, pack=2):
        self.answers()
        return self.tell(f"start {split} {epoch} {first} {steps} {batch} {pack}")

    def steps(self, count):
        return self.tell(f"steps {count}").answers()

    def all(self, steps, **route):
        packs = self.start(steps, **route).steps(steps)
        self.finish()
        return packs


class Processes:
    """Starts them, and as a context kills those that are left."""

    def __init__(self):
        self.started = []

    def add(self, process):
        self.started.append(process)
        return process

    def start(self, line):
        return self.add(Process(line))

    def host(self, **flags):
        return self.add(Host(**flags))

    def feed(self, **flags):
        return self.add(Feed(**flags))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self.started:
            process.kill()
            process.wait()
        for process in self.started:
            assert "Sanitizer" not in process.log, process.log


def samples_of(packs):
    return [sample for pack in packs for sample in pack["samples"]]


def _protoc(verb, message, given):
    line = ["protoc", f"--{verb}=vl.{message}", "proto/wire.proto"]
    return subprocess.run(line, input=given, capture_output=True, cwd=ROOT, check=True).stdout


def proto_encode(message, text):
    return _protoc("encode", message, text.encode())


def proto_decode(message, frame):
    return _protoc("decode", message, frame).decode()


def corrupt_picture(path):
    """A PNG whose fault shows only when it is decoded. Returns the sound file's bytes."""
    whole = picture(path).read_bytes()
    path.write_bytes(whole[:1000] + bytes(500) + whole[1500:])
    return whole
