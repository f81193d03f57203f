"""Evaluation while training and alone, the best model, early stopping, and TensorBoard's files."""

import json
import shutil

import pytest
from support.data import chat, write_records
from support.programs import train
from support.runs import Job, assert_identical, shared_data, tiny_model


def evaluate(model, **flags):
    return json.loads(train("eval", model_name_or_path=model, threads=1, **flags).stdout)


def evaluated_steps(job):
    return [entry["step"] for entry in job.logged() if "eval_loss" in entry]


def test_evaluation_is_the_mean_over_labels_and_leaves_training_alone(tmp_path):
    held_out = shared_data("sft", 5, "eval")
    job = Job(tmp_path / "a", eval_path=held_out, max_steps=6, eval_on_start=True).run()
    assert evaluated_steps(job) == [0, 4, 6]
    assert_identical(job.weights(), Job(tmp_path / "b", max_steps=6).run().weights())
    as_a_step = Job(tmp_path / "c", data_path=held_out, per_device_train_batch_size=5, max_steps=1).run()
    assert job.column("eval_loss")[0] == pytest.approx(as_a_step.column("loss")[0], rel=1e-6)
    for flags in ({"data_path": held_out}, {"eval_path": held_out}):
        alone = evaluate(job.folder, per_device_eval_batch_size=2, **flags)
        assert alone["eval_loss"] == pytest.approx(job.column("eval_loss")[-1], rel=1e-6)
        assert alone["eval_samples"] == 5


def test_evaluation_by_steps_after_a_delay(tmp_path):
    job = Job(tmp_path, val_size=0.3, max_steps=7, eval_strategy="steps", eval_steps=2, eval_delay=3).run()
    assert evaluated_steps(job) == [4, 6, 7]


@pytest.fixture(scope="module")
def overfitted(tmp_path_factory):
    """The held-out answer starts and ends as the trained one does, so its loss falls, then rises."""
    folder = tmp_path_factory.mktemp("overfitted")
    flags = {
        "data_path": write_records(folder / "train.jsonl", [chat("Count", "1234")] * 2),
        "eval_path": write_records(folder / "eval.jsonl", [chat("Count", "19876")]),
        "per_device_train_batch_size": 1,
        "learning_rate": 3e-3,
        "max_steps": 40,
        "eval_steps": 1,
        "save_steps": 1,
        "load_best_model_at_end": True,
        "early_stopping_patience": 3,
    }
    return Job(folder / "out", **flags).run()


def test_early_stopping_ends_with_the_best_model(overfitted):
    losses, state = overfitted.column("eval_loss"), overfitted.state()
    best = losses.index(min(losses)) + 1
    assert 1 < best == state["best_global_step"] == state["global_step"] - 3
    assert state["best_metric"] == min(losses)
    assert state["best_model_checkpoint"] == str(overfitted.folder / f"checkpoint-{best}")
    assert_identical(overfitted.weights(), overfitted.weights(f"checkpoint-{best}"))


def test_resume_keeps_the_patience_and_the_limit_keeps_the_best(tmp_path, overfitted):
    best = overfitted.state()["best_global_step"]
    for step in (best, best + 1):
        shutil.copytree(overfitted.folder / f"checkpoint-{step}", tmp_path / f"checkpoint-{step}")
    job = Job(tmp_path, **{**overfitted.flags, "output_dir": tmp_path}).run(save_total_limit=1)
    assert job.history() == overfitted.history()
    assert job.checkpoints() == [best, best + 3]
    assert_identical(job.weights(), overfitted.weights())


def test_ranks_stop_together_and_reload_sharded_weights(tmp_path, overfitted):
    flags = {**overfitted.flags, "output_dir": tmp_path, "save_strategy": "best", "save_only_model": True}
    job = Job(tmp_path, **flags).run_ranks(2, zero_stage=3)
    best = overfitted.state()["best_global_step"]
    assert job.checkpoints()[-1] == best and job.state()["global_step"] == best + 3
    assert_identical(job.weights(), job.weights(f"checkpoint-{best}"))


def test_threshold_and_direction(tmp_path, overfitted):
    for name, flags in {"a": {"early_stopping_threshold": 100}, "b": {"greater_is_better": True}}.items():
        job = Job(tmp_path / name, **{**overfitted.flags, "output_dir": tmp_path / name})
        assert job.run(early_stopping_patience=1, **flags).state()["global_step"] == 2


@pytest.mark.reference
def test_class_metrics_equal_scikit_learns(tmp_path):
    from sklearn import metrics

    def records(name, prompts, labels):
        pairs = zip(prompts, labels, strict=True)
        return write_records(
            tmp_path / name, [{"prompt": 9 * prompt, "label": label} for prompt, label in pairs]
        )

    # The model learns to name the prompt's letter. Class d is present but never predicted, and e is neither.
    truth = list("aaabbbccadbb")
    held_out = records("eval.jsonl", "aaaaabbccccb", truth)
    flags = {"task": "classify", "labels": list("abcde")}
    job = Job(tmp_path / "out", **flags, data_path=records("train.jsonl", "abc", "abc"), eval_path=held_out)
    job.run(max_steps=30, eval_steps=10, metric_for_best_model="f1")
    lines = train("predict", model_name_or_path=job.folder, data_path=held_out, **flags).stdout.splitlines()
    predicted = [json.loads(line)["prediction"] for line in lines]
    assert set(predicted) == set("abc")
    found = job.logged()[-1]
    assert found["eval_accuracy"] == pytest.approx(metrics.accuracy_score(truth, predicted))
    for average, ending in (("weighted", ""), ("macro", "_macro")):
        expected = metrics.precision_recall_fscore_support(truth, predicted, average=average, zero_division=0)
        assert [found[f"eval_{name}{ending}"] for name in ("precision", "recall", "f1")] == pytest.approx(
            expected[:3]
        )
    assert job.state()["best_metric"] == max(job.column("eval_f1"))


def test_regression_reports_its_errors(tmp_path):
    data = write_records(tmp_path / "a.jsonl", [{"prompt": "Same", "label": value} for value in (10.5, 12.5)])
    found = evaluate(tiny_model(), data_path=data, task="classify", num_labels=1)
    assert found["eval_mse"] == pytest.approx(found["eval_loss"], rel=1e-5)
    assert found["eval_mse"] == pytest.approx(found["eval_mae"] ** 2 + 1, rel=1e-5)


@pytest.mark.reference
def test_tensorboard_reads_the_events_once_after_a_resume(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    job = Job(tmp_path, report_to="tensorboard", val_size=0.3, max_steps=5, save_steps=3).run()
    shutil.rmtree(tmp_path / "checkpoint-5")
    (tmp_path / "trainer_state.json").unlink()
    assert "checkpoint-3: step 3" in job.run().log
    events = EventAccumulator(str(tmp_path / "runs")).Reload()
    assert [event.step for event in events.Scalars("train/loss")] == [1, 2, 3, 4, 5]
    for tag, key in {
        "train/loss": "loss",
        "train/learning_rate": "learning_rate",
        "eval/loss": "eval_loss",
    }.items():
        assert [event.value for event in events.Scalars(tag)] == pytest.approx(job.column(key), rel=1e-6)
