"""--metrics: scores of generated answers, in `eval` and during training."""

import json
import re
import unicodedata

import jiwer
import pytest
from support.data import chat, picture, write_records
from support.hosts import Process, Processes, rank_environment
from support.inspecting import tiny_model
from support.programs import TRAIN, command, prep, train
from support.runs import Job, assert_identical, random_model, shared_data

REFERENCES = [["красный круг"], ["Зелёный", "a green disc", "緑"], ["It is\nblue."], ["12"], ["no idea", "?"]]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return random_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def held_out(tmp_path_factory):
    folder = tmp_path_factory.mktemp("held-out")
    picture(folder / "a.png")
    records = [
        {"image": "a.png", "question": f"What is {number}?", "answer": answers}
        if len(answers) > 1
        else chat(f"Say {number}.", answers[0])
        for number, answers in enumerate(REFERENCES)
    ]
    return write_records(folder / "held-out.jsonl", records)


@pytest.fixture(scope="module")
def flags(model, held_out):
    return dict(
        model_name_or_path=model,
        data_path=held_out,
        max_new_tokens=6,
        do_sample=True,
        metrics="cer,wer,exact_match",
    )


def scores(output):
    return {
        key: value for key, value in json.loads(output).items() if key not in ("eval_runtime", "eval_loss")
    }


@pytest.fixture(scope="module")
def evaluated(flags):
    return scores(train("eval", **flags).stdout)


def test_eval_scores_the_answers_that_predict_gives(flags, evaluated):
    lines = [json.loads(line) for line in train("predict", **flags).stdout.splitlines()]
    assert [line.get("references", [line["reference"]]) for line in lines] == REFERENCES
    answers = [line["prediction"] for line in lines]
    for name, rate in [("cer", jiwer.cer), ("wer", jiwer.wer)]:
        nearest = [
            min(REFERENCES[i], key=lambda text: rate(text, answer)) for i, answer in enumerate(answers)
        ]
        assert evaluated[f"eval_{name}"] == pytest.approx(rate(nearest, answers), abs=1e-12)
        assert [line["scores"][name] for line in lines] == pytest.approx(list(map(rate, nearest, answers)))
    assert (evaluated["eval_exact_match"], evaluated["eval_samples"]) == (0, len(REFERENCES))


def test_two_ranks_give_the_same_scores_and_page(flags, evaluated, tmp_path):
    train("eval", **flags, html=tmp_path / "1.html")
    line = command(TRAIN, "eval", **flags, device="cpu", html=tmp_path / "2.html", output_dir=tmp_path)
    with Processes() as processes:
        ranks = [processes.add(Process(line, rank_environment(rank, 2))) for rank in range(2)]
        first, second = (rank.stdout.read() for rank in ranks)
        assert (scores(first), second) == (evaluated, "")
        for rank in ranks:
            rank.finish()
    assert (tmp_path / "1.html").read_text() == (tmp_path / "2.html").read_text()


def test_a_cache_keeps_the_references(flags, evaluated, model, held_out, tmp_path):
    prep("cache", model_name_or_path=model, data_path=held_out, lmdb=tmp_path / "cache")
    assert scores(train("eval", **{**flags, "data_path": None}, lmdb=tmp_path / "cache").stdout) == evaluated


def references_of(model, path, records, **flags):
    done = train(
        "predict", model_name_or_path=model, data_path=write_records(path, records), max_new_tokens=1, **flags
    )
    return [line.get("references", [line["reference"]]) for line in map(json.loads, done.stdout.splitlines())]


def test_a_reference_is_composed_as_the_tokenizer_does_it_in_every_shape(tmp_path):
    text = "cafe\u0301 \u095b\u0930"
    records = [chat("Hi", text), {"question": "Hi", "answer": text}]
    assert (
        references_of(tiny_model(), tmp_path / "a.jsonl", records)
        == [[unicodedata.normalize("NFC", text)]] * 2
    )


def test_several_references_get_the_boxes_of_objects(tmp_path):
    picture(tmp_path / "a.png", (100, 50))
    objects = {"ref": ["cat"], "bbox": [[0, 0, 10, 10], [50, 25, 100, 50]]}
    answers = ["<bbox>", "It is at <bbox>.", "[1, 2, 3, 4]"]
    record = {
        "image": "a.png",
        "question": "Which <ref-object> is near <bbox>?",
        "answer": answers,
        "objects": objects,
    }
    box = "[500, 500, 1000, 1000]"
    assert references_of(tiny_model("qwen3-vl"), tmp_path / "a.jsonl", [record]) == [
        [box, f"It is at {box}.", answers[2]]
    ]


def test_the_boxes_of_objects_are_drawn_in_their_frame_in_a_family_without_one(tmp_path):
    picture(tmp_path / "a.png", (100, 50))
    record = {
        "image": "a.png",
        "question": "Where?",
        "answer": "<bbox>",
        "objects": {"bbox": [[25, 10, 50, 20]]},
    }
    data = write_records(tmp_path / "a.jsonl", [record])
    flags = dict(model_name_or_path=tiny_model("smolvlm"), data_path=data, eval_path=data, box_format="list")
    train(**flags, output_dir=tmp_path / "out", max_steps=1, metrics="iou", max_new_tokens=1)
    (example,) = json.loads((tmp_path / "out/eval_answers.json").read_text())["examples"]
    assert example["pictures"][0]["frame"] == [1000, 1000]


def test_a_truncated_answer_is_scored_whole(model, tmp_path):
    data = write_records(tmp_path / "a.jsonl", [chat("Hi", "long " * 60)])
    limits = dict(model_max_length=100, on_overlength="truncate", max_new_tokens=1)
    line = json.loads(train("predict", model_name_or_path=model, data_path=data, **limits).stdout)
    assert line["reference"] == "long " * 60


def test_what_makes_a_score_meaningless_is_reported(flags):
    done = train("eval", **{**flags, "metrics": "iou", "max_new_tokens": 1, "do_sample": False})
    assert json.loads(done.stdout)["eval_iou"] is None
    assert "iou leaves out 5 of 5 records, which have no reference with a box" in done.stderr
    assert "gave all 5 records the same answer" in done.stderr and "cut 5 of 5 answers short" in done.stderr


def job_in(folder, model, held_out, **flags):
    small = dict(data_path=shared_data("sft", 4), per_device_train_batch_size=1, save_strategy="no")
    return Job(folder, model_name_or_path=model, eval_path=held_out, eval_steps=1, **{**small, **flags})


@pytest.mark.parametrize(
    ("ranks", "tuning"),
    [(1, dict(lora_enable=True, lora_dropout=0.1, bits=4)), (1, dict(fp8=True)), (2, dict(zero_stage=2))],
    ids=str,
)
def test_scoring_changes_no_training_result(ranks, tuning, model, held_out, tmp_path):
    plain, scored = (job_in(tmp_path / name, model, held_out, max_steps=2, **tuning) for name in "ab")
    plain.run_ranks(ranks)
    scored.run_ranks(ranks, metrics="cer", max_new_tokens=3, do_sample=True)
    assert_identical(plain.weights(), scored.weights())
    assert len(scored.column("eval_cer")) == 2
    assert [
        {k: v for k, v in entry.items() if k != "eval_cer"} for entry in scored.history()
    ] == plain.history()


def test_a_rank_may_have_no_record_to_answer(model, tmp_path):
    one = write_records(tmp_path / "one.jsonl", [chat("Hi", "Yes")])
    flags = dict(metrics="cer", max_new_tokens=5)
    job = job_in(tmp_path / "out", model, one, max_steps=1, zero_stage=1, offload_optimizer=True, **flags)
    job.run_ranks(2)
    alone = train("eval", model_name_or_path=job.folder, data_path=one, **flags)
    assert job.column("eval_cer") == [json.loads(alone.stdout)["eval_cer"]]


def test_the_cache_takes_only_idle_memory_unless_it_is_given_a_size(model, held_out, tmp_path):
    def answers_at_once(**flags):
        job = job_in(tmp_path, model, held_out, metrics="cer", max_new_tokens=50000, dry_run=True, **flags)
        return int(re.search(r"for (\d+) answers? at once", job.run().log)[1])

    assert (answers_at_once(), answers_at_once(max_num_seqs=4)) == (1, 4)


def test_a_cache_that_does_not_fit_gets_another_plan_which_a_resume_keeps(model, tmp_path):
    one = write_records(tmp_path / "one.jsonl", [chat("Hi", "Yes", max_new_tokens=3)])
    flags = dict(metrics="cer", max_new_tokens=50000, max_steps=2, save_strategy="steps", save_steps=1)
    flags |= dict(per_device_train_batch_size=4)
    job = job_in(tmp_path / "out", model, one, **flags)
    roomy = job.run(dry_run=True).log
    job.flags["memory_limit_gib"] = (float(re.search(r"total +([\d.]+) MiB", roomy)[1]) - 0.2) / 1024
    assert "another memory plan" not in roomy and "another memory plan" in job.run().log
    weights, history = job.weights(), job.history()
    assert len(job.column("eval_cer")) == 2
    job.run(resume_from_checkpoint=job.folder / "checkpoint-1", output_dir=tmp_path / "resumed")
    job.folder = tmp_path / "resumed"
    assert "Resuming from" in job.log and job.history() == history
    assert_identical(job.weights(), weights)


def test_a_score_chooses_the_best_model_and_stops_the_run(model, held_out, tmp_path):
    choice = dict(metric_for_best_model="cer", load_best_model_at_end=True, early_stopping_patience=2)
    job = job_in(
        tmp_path, model, held_out, max_steps=20, learning_rate=3e-3, max_new_tokens=6, **choice
    ).run()
    rates = job.column("eval_cer")
    assert len(set(rates)) > 1 and job.state()["best_metric"] == min(rates)
    assert len(rates) == rates.index(min(rates)) + 3 < 20
    again = train("eval", model_name_or_path=tmp_path, data_path=held_out, metrics="cer", max_new_tokens=6)
    assert json.loads(again.stdout)["eval_cer"] == min(rates)
    assert "max_new_tokens is 6" in job.run(status=1, max_new_tokens=7).log


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        (dict(metrics="bleu"), "'bleu' is none of exact_match, cer"),
        (dict(eval_path=None, eval_steps=None), "--metrics needs evaluation data"),
        (dict(temperature=0.5), "--temperature needs --do_sample"),
        (
            dict(dry_run=True, world_size=2, zero_stage=3),
            "--metrics: generating answers needs the whole model",
        ),
        (
            dict(task="classify", data_path=shared_data("classify", 4), eval_path=None, val_size=1),
            "generates none",
        ),
    ],
)
def test_what_cannot_be_scored_is_refused_before_step_1(wrong, message, model, held_out, tmp_path):
    assert message in job_in(tmp_path, model, held_out, metrics="cer").run(status=2, **wrong).log
