"""`eval` and `predict` run a model without training it."""

import json
import re

import pytest
from support.programs import train
from support.runs import Job, random_model, shared_data


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return random_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module", params=["sft", "classify"])
def tuned(request, model, tmp_path_factory):
    """A QLoRA run whose top layer trains in full, and so is not quantised; and the flags for its result."""
    data = {"task": request.param, "data_path": shared_data(request.param, 4), "bits": 4}
    flags = {"lora_enable": True, "unfreeze_topk_llm": 1, "max_steps": 1, "eval_path": data["data_path"]}
    job = Job(tmp_path_factory.mktemp("out"), model_name_or_path=model, **data, **flags).run()
    return job, {"model_name_or_path": model, "adapter": job.folder, **data}


def assert_nothing_about_training(log):
    assert "Memory plan" in log
    assert not re.findall(r"train(?!\.jsonl)|gradient|optimizer|recomputation", re.sub(r"/\S+", "", log))


def test_eval_gives_the_metrics_of_the_run(tuned):
    job, flags = tuned
    done = train("eval", **flags)
    assert json.loads(done.stdout)["eval_loss"] == pytest.approx(job.column("eval_loss")[-1], rel=1e-6)
    assert_nothing_about_training(done.stderr)


def test_predict_answers_every_record(tuned):
    done = train("predict", **tuned[1], max_new_tokens=2)
    assert ["prediction" in json.loads(line) for line in done.stdout.splitlines()] == [True] * 4
    assert_nothing_about_training(done.stderr)


@pytest.mark.parametrize("command", ["eval", "predict"])
@pytest.mark.parametrize(
    "flags",
    [
        {"bits": 4},
        {"bits": 8, "freeze_llm": False},
        {"bits": 4, "quantize_vision_tower": True},
        {"freeze_llm": True, "freeze_vision_tower": True, "freeze_merger": True},
        {"additional_special_tokens": "<new>", "freeze_llm": True},
    ],
    ids=str,
)
def test_flags_that_training_refuses_are_no_obstacle(model, command, flags):
    limit = {"max_new_tokens": 2} if command == "predict" else {}
    done = train(command, model_name_or_path=model, data_path=shared_data("sft", 4), **flags, **limit)
    assert done.stdout
    assert_nothing_about_training(done.stderr)


def test_pictures_are_not_augmented(model):
    def loss(**flags):
        return json.loads(
            train("eval", model_name_or_path=model, data_path=shared_data("sft", 4), **flags).stdout
        )["eval_loss"]

    assert loss(random_crop=0.3, random_flip=True, rand_augment=True) == loss()
