"""`eval`, `predict` and `merge` find the model that the user means."""

import json
import shutil

import pytest
from support.data import chat, write_records
from support.programs import prep, train
from support.runs import assert_identical, random_model, read_weights

RUN = {"model_name_or_path": "models/base", "data_path": "data.jsonl", "max_steps": 4, "save_steps": 2}
RUN |= {"learning_rate": 0.02, "report_to": "none", "threads": 1}
KINDS = {"lora": {"lora_enable": True}, "full": {"final_model_folder": "final"}}


def write_config(project, name, **flags):
    (project / f"{name}.yaml").write_text(json.dumps({**RUN, "output_dir": name, **flags}))
    return f"{name}.yaml"


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """A folder in which two runs were made, with relative paths."""
    folder = tmp_path_factory.mktemp("project")
    random_model(folder / "models/base", decoder_layers=1, tower_layers=1)
    write_records(folder / "data.jsonl", [chat("One?", "Two <tag>.")])
    for name, flags in KINDS.items():
        train(config=write_config(folder, name, **flags), cwd=folder)
    return folder


def loss(cwd, **flags):
    return json.loads(train("eval", cwd=cwd, **flags).stdout)["eval_loss"]


def loss_of(project, model="models/base", **flags):
    return loss(project, model_name_or_path=model, data_path="data.jsonl", **flags)


def test_a_runs_own_flags_mean_its_result(project):
    untuned, adapted, tuned = (
        loss_of(project),
        loss_of(project, adapter="lora"),
        loss_of(project, "full/final"),
    )
    assert max(adapted, tuned) < untuned - 0.1
    assert loss(project, config="lora.yaml") == adapted
    assert loss(project, config="full.yaml") == tuned
    assert loss(project, **RUN, lora_enable=True, output_dir="lora") == adapted
    asking = {"cwd": project, "max_new_tokens": 4}
    expected = train("predict", model_name_or_path="full/final", data_path="data.jsonl", **asking).stdout
    assert train("predict", config="full.yaml", **asking).stdout == expected


def test_a_model_that_is_named_goes_before_the_result(project):
    earlier = loss_of(project, "full/checkpoint-2")
    assert loss(project, config="full.yaml", model_name_or_path="models/base") == loss_of(project)
    assert loss_of(project, "full/checkpoint-2", output_dir="full") == earlier
    assert loss_of(project, "full/checkpoint-2", output_dir="lora") == earlier
    adapter = {"adapter": "lora/checkpoint-2"}
    assert loss(project, config="lora.yaml", **adapter) == loss_of(project, **adapter)


def test_a_run_without_a_final_model_says_what_is_used(project):
    config = write_config(project, "unfinished", lora_enable=True)
    assert "warning: unfinished holds no result yet" in train("eval", config=config, cwd=project).stderr
    shutil.copytree(project / "lora/checkpoint-2", project / "unfinished/checkpoint-2")
    (project / "unfinished/checkpoint-3").mkdir()
    assert loss(project, config=config) == loss_of(project, adapter="lora/checkpoint-2")


def test_an_adapter_finds_its_base_from_any_folder(project, tmp_path):
    adapter, data = project / "lora/checkpoint-4", project / "data.jsonl"
    expected = loss_of(project, adapter="lora")
    assert loss(tmp_path, adapter=adapter, data_path=data) == expected
    assert loss(tmp_path, model_name_or_path=adapter, data_path=data) == expected
    prep("check", adapter=adapter, data_path=data, cwd=tmp_path)
    train("merge", adapter=adapter, output_dir="found", cwd=tmp_path)
    train(
        "merge", model_name_or_path=project / "models/base", adapter=adapter, output_dir="named", cwd=tmp_path
    )
    assert_identical(read_weights(tmp_path / "found"), read_weights(tmp_path / "named"))


@pytest.mark.parametrize(
    ("base", "message"),
    [
        ("/nowhere/base", "adapts /nowhere/base, which is not here; give that model as --model_name_or_path"),
        (None, "names no base model"),
        ("unsloth/tiny-unsloth-bnb-4bit", "is unsloth/tiny\n"),
    ],
)
def test_a_base_that_is_not_here_is_named(project, tmp_path, base, message):
    (tmp_path / "adapter_config.json").write_text(json.dumps({"base_model_name_or_path": base}))
    offline = {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path)}
    status = 1 if "unsloth" in message else 2
    assert message in prep("check", adapter=tmp_path, data_path="x", env=offline, status=status).stderr


def test_the_runs_cache_does_not_reset_the_tokens_that_it_learned(project):
    config = write_config(project, "tokens", additional_special_tokens="<tag>", lmdb="cache")
    prep("cache", config=config, cwd=project)
    train(config=config, cwd=project)
    assert loss(project, config=config) == pytest.approx(loss_of(project, "tokens"), rel=1e-6)
