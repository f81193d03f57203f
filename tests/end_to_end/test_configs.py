"""Files of options, as people and other tools write them."""

import json
import resource

import pytest
from support.data import chat, write_records
from support.programs import TRAIN, run, train
from support.runs import random_model, read_weights


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("job")
    write_records(folder / "data.jsonl", [chat(f"Say {i}", f"It is {i}") for i in range(8)])
    return {
        "model_name_or_path": random_model(folder / "model"),
        "data_path": folder / "data.jsonl",
        "per_device_train_batch_size": 1,
        "max_steps": 2,
        "threads": 1,
        "report_to": "none",
    }


def flags_of(folder, text, *words, name="run.yaml", **more):
    (folder / name).write_text(text)
    lines = run(TRAIN, "--print_config", *words, config=folder / name, **more).stdout.splitlines()
    return dict(line.removeprefix("#   --").split("=", 1) for line in lines if line.startswith("#   --"))


def logged(folder):
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def test_a_mapping_is_the_json_of_its_flag(tmp_path):
    text = "lr-scheduler-kwargs: {a: 1e-1, b: 3, c: '3', d: True, e: [x, 2], f: {g: null}}\nrun_name: 1.10\n"
    flags = flags_of(tmp_path, text + "gradient_checkpointing_kwargs:\n  use_reentrant: false\n")
    expected = {"a": 0.1, "b": 3, "c": "3", "d": True, "e": ["x", 2], "f": {"g": None}}
    assert repr(json.loads(flags["lr_scheduler_kwargs"])) == repr(expected)
    assert flags["run_name"] == "1.10"


@pytest.mark.reference
def test_the_json_of_training_arguments_trains(tmp_path, job):
    from transformers import TrainingArguments

    arguments = TrainingArguments(
        output_dir=str(tmp_path / "out"),
        learning_rate=0.01,
        lr_scheduler_type="cosine_with_min_lr",
        lr_scheduler_kwargs={"min_lr_rate": 0.2},
        gradient_checkpointing_kwargs={"use_reentrant": False},
        logging_steps=1,
        run_name="try \U0001f680",
        ddp_timeout=180000000,
    )
    (tmp_path / "run.json").write_text(arguments.to_json_string())
    train(**job, config=tmp_path / "run.json")
    assert [line["learning_rate"] for line in logged(tmp_path / "out")[:2]] == pytest.approx([0.01, 0.006])
    assert flags_of(tmp_path, arguments.to_json_string())["run_name"] == "try \U0001f680"


def test_accelerates_split_batches_is_refused(tmp_path):
    (tmp_path / "run.yaml").write_text("accelerator_config: {split_batches: true}")
    assert "The batch size is per rank" in run(TRAIN, config=tmp_path / "run.yaml", status=2).stderr


def test_deepspeed_may_stand_in_the_file(tmp_path, job):
    (tmp_path / "run.yaml").write_text("deepspeed:\n  zero_optimization:\n    stage: 7\n")
    said = train(**job, config=tmp_path / "run.yaml", output_dir=tmp_path / "out", status=2).stderr
    assert "--deepspeed: zero_optimization.stage must be 0, 1, 2 or 3" in said


def test_a_tilde_is_the_home_folder(tmp_path):
    text = "output_dir: ~/run\ndata_path: [~/a.json, ~b~.json, c/~]\nrun_name: ~/name\n"
    flags = flags_of(tmp_path, text, "--index_dir=~", env={"HOME": "/home/some one"})
    assert (flags["output_dir"], flags["index_dir"]) == ("/home/some one/run", "/home/some one")
    assert json.loads(flags["data_path"]) == ["/home/some one/a.json", "~b~.json", "c/~"]
    assert flags["run_name"] == "~/name"
    assert "/run" in run(TRAIN, "--config=~/run.yaml", "--print_config", env={"HOME": str(tmp_path)}).stdout


def test_minus_one_means_off(tmp_path, job):
    off = dict.fromkeys(["eval_steps", "save_steps", "save_total_limit", "max_grad_norm"], -1)
    train(**job, **off, val_size=2, logging_steps=1, output_dir=tmp_path / "off")
    assert not list((tmp_path / "off").glob("checkpoint-*"))
    assert not any("eval_loss" in line for line in logged(tmp_path / "off"))
    assert "below the least value" in train(**job, max_grad_norm=-2, status=2).stderr


def test_a_comma_in_brackets_belongs_to_the_pattern(tmp_path, job):
    train(
        **job,
        lora_enable=True,
        lora_target_modules=r".*layers\.[0,5]{1,}\..*q_proj,v_proj",
        output_dir=tmp_path,
    )
    adapted = {
        name.split("layers.")[1].removesuffix(".lora_A.weight")
        for name in read_weights(tmp_path)
        if "lora_A" in name
    }
    assert adapted == {"0.self_attn.q_proj", "0.self_attn.v_proj", "1.self_attn.v_proj"}


def test_a_second_document_is_refused(tmp_path):
    assert flags_of(tmp_path, "---\nmax_steps: 5\n---\n# nothing\n")["max_steps"] == "5"
    (tmp_path / "run.yaml").write_text("---\nmax_steps: 5\n---\nlearning_rate: 0.25\n")
    assert "run.yaml:4: a second YAML document" in run(TRAIN, config=tmp_path / "run.yaml", status=1).stderr


def test_several_mappings_merge(tmp_path):
    flags = flags_of(tmp_path, "<<: [{seed: 1}, {seed: 2, max_steps: 3}]\n")
    assert (flags["seed"], flags["max_steps"]) == ("1", "3")


def test_deep_nesting_is_refused_at_once(tmp_path):
    (tmp_path / "run.yaml").write_text("a: " + "[" * 100000 + "]" * 100000)
    before = resource.getrusage(resource.RUSAGE_CHILDREN).ru_utime
    assert "run.yaml:1: nested more than 64" in run(TRAIN, config=tmp_path / "run.yaml", status=1).stderr
    assert resource.getrusage(resource.RUSAGE_CHILDREN).ru_utime - before < 2


def test_the_later_mplug_owl_script_is_told_how_it_differs():
    line = {"recipe": "mplug-owl", "pretrained_ckpt": "model", "print_config": True}
    assert "add --freeze_merger" in run(TRAIN, **line).stderr
    assert "warning" not in run(TRAIN, **line, freeze_merger=True, lr_scheduler_type="linear").stderr
