"""What the first release wrote still opens, its flags still parse, and it works with today's programs."""

import re
import shutil

import pytest
from support.data import chat_data, class_data
from support.hosts import Process, Processes, rank_environment
from support.programs import BUILD, command, run
from support.released import COMMIT, git, released_programs
from support.runs import assert_identical, read_weights

TODAY = BUILD / "bin"
TRAINING = {
    "device": "cpu",
    "threads": 1,
    "max_steps": 3,
    "per_device_train_batch_size": 2,
    "learning_rate": 1e-3,
    "weight_decay": 0.1,
    "report_to": "none",
}


@pytest.fixture(scope="module")
def released():
    return released_programs()


@pytest.fixture(scope="module")
def inputs(released, tmp_path_factory):
    """The model and data flags of each task."""
    folder = tmp_path_factory.mktemp("inputs")
    run(released / "vltune-train", "init", preset="qwen2.5-vl-tiny", output_dir=folder / "model")
    model = {"model_name_or_path": folder / "model", "max_pixels": 3136}
    return {
        "sft": {**model, "data_path": chat_data(folder / "chats", 6)},
        "classify": {**model, "data_path": class_data(folder / "classes", 6), "task": "classify"},
    }


def train(programs, folder, ranks=1, **flags):
    """Returns the final weights and the messages."""
    line = command(programs / "vltune-train", **TRAINING, output_dir=folder, **flags)
    with Processes() as processes:
        places = [rank_environment(rank, ranks) if ranks > 1 else {} for rank in range(ranks)]
        started = [processes.add(Process(line, place)) for place in places]
        log = "".join(rank.finish() for rank in started)
    return read_weights(folder), log


@pytest.fixture(scope="module")
def expected(released, inputs, tmp_path_factory):
    """The final weights of each task, by the release alone."""
    return {task: train(released, tmp_path_factory.mktemp(task), **inputs[task])[0] for task in inputs}


@pytest.mark.parametrize(
    ("task", "flags"),
    [
        ("sft", {}),
        ("sft", {"lora_enable": True, "lora_dropout": 0.1}),
        ("classify", {"mlp_head_dim": 24, "loss_type": "class_balanced_cross_entropy"}),
        ("sft", {"ranks": 2, "zero_stage": 3}),
    ],
    ids=["full", "lora", "classify", "two ranks"],
)
def test_its_checkpoints_resume(released, inputs, tmp_path, task, flags):
    flags = {**inputs[task], **flags, "save_steps": 1}
    unbroken, _ = train(released, tmp_path / "old", **flags)
    shutil.copytree(tmp_path / "old/checkpoint-1", tmp_path / "new/checkpoint-1")
    resumed, log = train(TODAY, tmp_path / "new", **flags)
    assert "checkpoint-1: step 1" in log
    assert "other settings" not in log
    assert_identical(resumed, unbroken)


@pytest.mark.parametrize("task", ["sft", "classify"])
def test_its_caches_open(released, inputs, expected, tmp_path, task):
    run(released / "vltune-prep", "cache", **inputs[task], lmdb=tmp_path / "cache")
    weights, _ = train(TODAY, tmp_path / "run", **inputs[task], lmdb=tmp_path / "cache")
    assert_identical(weights, expected[task])


@pytest.mark.parametrize("task", ["sft", "classify"])
def test_its_indexes_open(released, inputs, expected, tmp_path, task):
    def stored():
        return {path.name: path.stat().st_ino for path in (tmp_path / "index").iterdir()}

    train(released, tmp_path / "old", **inputs[task], index_dir=tmp_path / "index")
    before = stored()
    weights, _ = train(TODAY, tmp_path / "run", **inputs[task], index_dir=tmp_path / "index")
    assert before
    assert stored() == before, "the data was indexed anew"
    assert_identical(weights, expected[task])


@pytest.mark.parametrize("task", ["sft", "classify"])
@pytest.mark.parametrize("older", ["vltune-prep", "vltune-train"])
def test_either_program_works_with_the_other_of_the_release(
    released, inputs, expected, tmp_path, older, task
):
    host, trainer = (released, TODAY) if older == "vltune-prep" else (TODAY, released)
    with Processes() as processes:
        serve = command(host / "vltune-prep", "serve", **inputs[task], bind="tcp://127.0.0.1:*", threads=1)
        server = processes.start(serve)
        address = server.stdout.readline().strip()
        assert address, server.log
        weights, _ = train(trainer, tmp_path, **inputs[task], prep=address)
    assert_identical(weights, expected[task])


def released_options():
    """For each option, words that give it by each of its names, and with each of its choices."""
    source = git("grep", "-h", "", COMMIT, "--", "shared/options/groups/*.c").decode()
    source = source.replace("ONLY_NONE", '"none"').replace("ONLY_FALSE", '"false"').replace('" "', "")
    options = {}
    for name, kind, rest in re.findall(r'\{"(\w+)", (VL_[A-Z]+)(.*?)\.help', source, re.S):
        listed = {key: text.split("|") for key, text in re.findall(r'\.(aliases|choices) = "(.*?)"', rest)}
        default = re.findall(r'FIELD\(\w+\), "(.*?)"', rest)
        values = listed.get("choices") or default or ["true" if kind == "VL_SWITCH" else "1"]
        options[name] = [
            f"--{flag}={value}" for flag in [name, *listed.get("aliases", [])] for value in values
        ]
    return options


@pytest.mark.parametrize("program", ["vltune-prep", "vltune-train"])
def test_its_flags_are_accepted(released, program):
    options = released_options()
    assert len(options) > 200
    commands = re.findall(r"^  ([a-z]+)  ", run(released / program, "--help").stdout, re.M)
    assert len(commands) >= 5
    assert set(commands) <= set(re.findall(r"^  ([a-z]+)  ", run(TODAY / program, "--help").stdout, re.M))
    listed = "".join(run(released / program, name, "--help").stdout for name in commands)
    described = re.findall(r"--(\w+)", run(TODAY / program, "--flag-reference").stdout)
    assert set(re.findall(r"^  --(\w+)", listed, re.M)) - set(described) == {"parent_fd"}
    names = sorted(set(options) - {"config", "recipe", "print_config"})
    flags = [flag for name in names for flag in options[name]]
    for programs in (released, TODAY):
        run(programs / program, commands[0], *flags, "--print_config")
