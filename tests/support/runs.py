"""Training runs on a tiny model, alone or as several ranks, and what they leave in their folders."""

import functools
import json
import tempfile
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save_file

from support.checkpoints import checkpoint
from support.data import chat_data, class_data
from support.hosts import Process, Processes, rank_environment
from support.programs import TRAIN, command, run

TIMES = {"tokens_per_second", "data_wait_seconds", "seconds", "elapsed_seconds", "tflops", "eval_runtime"}
TIMES |= {"prompt_seconds", "decoding_seconds", "reward_seconds", "update_seconds"}


@functools.cache
def _scratch():
    return tempfile.TemporaryDirectory(prefix="vltune-runs-")


def tiny_model(tied=True):
    """Its sizes are not round, and its tower's MLP is padded."""
    return checkpoint("qwen2.5-vl", tied=tied)


def random_model(folder, **flags):
    """A tiny model that takes no PyTorch to write."""
    run(TRAIN, "init", preset="qwen2.5-vl-tiny", output_dir=folder, **flags)
    return Path(folder)


def narrow_model(folder):
    """Such a model cut to 65,000 parameters, for tests that take thousands of steps."""
    folder = random_model(folder, decoder_layers=1, tower_layers=1)
    sizes = {64: 8, 128: 16, 340: 20, 384: 48, 512: 64}

    def cut(tensors):
        for name, tensor in tensors.items():
            tensors[name] = tensor[tuple(slice(sizes.get(size)) for size in tensor.shape)].copy()

    edit_weights(folder, cut)
    config = json.loads((folder / "config.json").read_text())
    config |= dict(hidden_size=16, intermediate_size=48)
    config["rope_scaling"]["mrope_section"] = [2, 1, 1]
    config["vision_config"] |= dict(hidden_size=16, intermediate_size=20, out_hidden_size=16)
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@functools.cache
def shared_data(task="sft", count=13, name="train"):
    """Made once; copy it before changing it."""
    folder = Path(_scratch().name) / f"{task}-{count}"
    return (chat_data if task == "sft" else class_data)(folder, count, name=name)


class Job:
    """One launch line. Its methods take flags that replace or add to it."""

    def __init__(self, folder, **flags):
        self.folder = Path(folder)
        self.flags = {
            "model_name_or_path": flags.get("model_name_or_path") or tiny_model(),
            "data_path": shared_data(),
            "output_dir": self.folder,
            "device": "cpu",
            "threads": 1,
            "per_device_train_batch_size": 4,
            "learning_rate": 1e-3,
            "logging_steps": 1,
            "report_to": "none",
            **flags,
        }

    def line(self, **flags):
        return command(TRAIN, **{**self.flags, **flags})

    def run(self, status=0, **flags):
        self.log = run(TRAIN, status=status, **{**self.flags, **flags}).stderr
        return self

    def start(self, processes, ranks=1, env=lambda rank: {}, **flags):
        places = [rank_environment(rank, ranks) if ranks > 1 else {} for rank in range(ranks)]
        return [processes.add(Process(self.line(**flags), place | env(n))) for n, place in enumerate(places)]

    def run_ranks(self, ranks, status=0, env=lambda rank: {}, **flags):
        with Processes() as processes:
            self.log = "".join(rank.finish(status) for rank in self.start(processes, ranks, env, **flags))
        return self

    def state(self, inside="."):
        return json.loads((self.folder / inside / "trainer_state.json").read_text())

    def column(self, key):
        return [entry[key] for entry in self.state()["log_history"] if key in entry]

    def history(self):
        """The logged entries, without what depends on the clock or on where a process began."""
        entries = self.state()["log_history"]
        return [{key: entry[key] for key in entry.keys() - TIMES - {"tokens"}} for entry in entries]

    def logged(self):
        """The whole lines of metrics.jsonl, also while the run goes on."""
        path = self.folder / "metrics.jsonl"
        return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []

    def weights(self, inside="."):
        return read_weights(self.folder / inside)

    def checkpoints(self):
        names = [path.name.removeprefix("checkpoint-") for path in self.folder.glob("checkpoint-*")]
        return sorted(int(name) for name in names if name.isdigit())


def read_weights(folder):
    tensors = {}
    for path in Path(folder).glob("*.safetensors"):
        tensors.update(load_file(path))
    assert tensors, f"{folder} has no weights"
    return tensors


def edit_weights(folder, change):
    tensors = read_weights(folder)
    change(tensors)
    save_file(tensors, Path(folder) / "model.safetensors", {"format": "pt"})


def assert_identical(first, second):
    assert first.keys() == second.keys()
    assert [name for name in first if not np.array_equal(first[name], second[name])] == []


def assert_close(first, second, distance):
    assert first.keys() == second.keys()
    for name in first:
        np.testing.assert_allclose(first[name], second[name], rtol=0, atol=distance, err_msg=name)
