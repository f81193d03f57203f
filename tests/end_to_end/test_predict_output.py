"""What `predict` writes: lines, a file that resumes, records that train, and the answer to one question."""

import base64
import fcntl
import json
import os
import shutil
import socket
import subprocess

import pytest
from safetensors.numpy import load_file
from support.data import chat, picture, write_records
from support.media import needs_pdf, write_pdf
from support.programs import TRAIN, command, prep, train
from support.runs import Job, assert_identical, edit_weights, random_model, shared_data

SAMPLING = dict(do_sample=True, num_return_sequences=2)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return random_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def records(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    inline = (
        "data:image/png;base64," + base64.b64encode(picture(folder / "a.png", (90, 60)).read_bytes()).decode()
    )
    parts = [
        {"type": "text", "text": "Is <image> text?"},
        {"type": "image", "image": "a.png", "max_pixels": 3200},
    ]
    return folder, [
        chat("<image>What is it?", images=["a.png"], id="первый"),
        chat("Hi", "Hello", "And now?", id=7, system="Be brief.", max_new_tokens=1),
        chat(parts, id=[1, "a"]),
        chat("Here: <image>", images=[inline]),
    ]


@pytest.fixture(scope="module")
def flags(model, records):
    data = write_records(records[0] / "questions.jsonl", records[1])
    return dict(model_name_or_path=model, data_path=data, max_new_tokens=4)


@pytest.fixture(scope="module")
def sampled(flags):
    return train("predict", **flags, **SAMPLING).stdout


def parsed(text):
    return [json.loads(line) for line in text.splitlines()]


def test_each_answer_has_a_line_with_its_records_id(sampled, records):
    lines = parsed(sampled)
    assert [(line.get("id"), line["sequence"]) for line in lines] == [
        (record.get("id"), copy) for record in records[1] for copy in range(2)
    ]
    assert {(line["record"], line["tokens"]) for line in lines if line["finish"] == "length"} == {
        (0, 4),
        (1, 1),
        (2, 4),
        (3, 4),
    }
    assert lines[0]["prediction"] != lines[1]["prediction"]


@pytest.mark.parametrize(("lines", "rest"), [(0, 5), (2, 0), (5, 30), (8, 0)])
def test_a_file_is_continued_wherever_it_stopped(lines, rest, flags, sampled, tmp_path):
    file = tmp_path / "answers.jsonl"
    file.write_text(sampled[: len("".join(sampled.splitlines(True)[:lines])) + rest])
    done = train("predict", **flags, **SAMPLING, output_file=file)
    assert (file.read_text(), done.stdout) == (sampled, "")
    assert (f"already answers {lines // 2} of the 4" in done.stderr) == (lines > 1)


def test_a_run_that_filled_the_disk_is_continued(model, tmp_path):
    data = write_records(tmp_path / "a.jsonl", [chat(f"{number}?") for number in range(70)])
    flags = dict(
        model_name_or_path=model, data_path=data, template="qwen3-vl", max_new_tokens=1, do_sample=True
    )
    whole, file = train("predict", **flags).stdout, tmp_path / "new/answers.jsonl"
    full_disk = ["prlimit", f"--fsize={len(whole) // 20 * 19}"]
    done = subprocess.run(
        [*full_disk, *command(TRAIN, "predict", **flags, device="cpu", output_file=file)],
        capture_output=True,
        text=True,
    )
    assert done.returncode == 1 and "answers.jsonl: cannot write" in done.stderr
    assert "already answers 66 of the 70" in train("predict", **flags, output_file=file).stderr
    assert file.read_text() == whole


def test_the_answers_of_another_run_are_never_mixed_in_or_lost(flags, model, sampled, tmp_path):
    file = tmp_path / "answers.jsonl"
    train("predict", **flags, output_file=file)
    retrained = shutil.copytree(model, tmp_path / "model")
    edit_weights(retrained, lambda tensors: tensors.update({min(tensors): tensors[min(tensors)] + 1}))

    def refusal(content, **changes):
        file.write_text(content)
        message = train("predict", **{**flags, **changes}, output_file=file, status=1).stderr
        assert file.read_text() == content
        return message

    own = file.read_text()
    assert "max_new_tokens is 4 in the file but 5 here" in refusal(own, max_new_tokens=5)
    assert "weights' hash" in refusal(own, model_name_or_path=retrained)
    assert "ends with record 3, where this data has record 0" in refusal(own.splitlines(True)[3] + '{"rec')
    for foreign in (flags["data_path"].read_text(), "notes", sampled):
        assert "this command would not write that line" in refusal(foreign)
    with file.open() as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        assert "another process is writing it" in refusal(own)


def dumped(model, data, folder):
    prep("dump", model_name_or_path=model, data_path=data, output_dir=folder)
    files = sorted(folder.glob("*.safetensors"))
    return {(file.name, name): tensor for file in files for name, tensor in load_file(file).items()}


def test_records_train_as_they_are(flags, model, records, sampled, tmp_path):
    folder, asked = records
    written = tmp_path / "labelled.jsonl"
    relative = {**flags, "data_path": "questions.jsonl"}
    train("predict", **relative, **SAMPLING, output_format="records", output_file=written, cwd=folder)
    expected = [
        {
            **asked[line["record"]],
            "messages": [
                *asked[line["record"]]["messages"],
                {"role": "assistant", "content": line["prediction"]},
            ],
        }
        for line in parsed(sampled)
    ]
    by_hand = write_records(folder / "expected.jsonl", expected)
    assert_identical(dumped(model, written, tmp_path / "ours"), dumped(model, by_hand, tmp_path / "theirs"))
    assert [line.get("id") for line in parsed(written.read_text())] == [
        record.get("id") for record in expected
    ]


def test_a_bad_picture_keeps_its_id_and_makes_no_record(model, tmp_path):
    content = picture(tmp_path / "a.png").read_bytes()
    (tmp_path / "a.png").write_bytes(content[:200] + bytes(100) + content[300:])
    data = write_records(
        tmp_path / "a.jsonl", [chat("<image>", images=["a.png"], id="a"), chat("B"), chat("C")]
    )
    flags = dict(model_name_or_path=model, data_path=data, max_new_tokens=1, on_bad_record="skip")
    assert parsed(train("predict", **flags).stdout)[0].keys() == {"record", "place", "id", "error"}
    flags.update(output_format="records", output_file=(file := tmp_path / "records.jsonl"))
    train("predict", **flags)
    whole = file.read_text()
    assert [line["record"] for line in parsed(whole)] == [1, 2]
    file.write_text(whole[:-9])
    train("predict", **flags)
    assert file.read_text() == whole


def test_one_question_gets_its_answer_as_it_is_written(flags, records, tmp_path):
    first = {**flags, "max_new_tokens": 60, "max_samples": 1, "do_sample": True}
    expected = json.loads(train("predict", **first).stdout)["prediction"]
    question = dict(image="a.png", prompt="What is it?", eval_path="absent.jsonl", device="cpu")
    line = command(TRAIN, "predict", **first, **question)
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)  # keeps the writes apart
    with ours, theirs:
        subprocess.run(
            line, cwd=records[0], env={**os.environ, "TMPDIR": str(tmp_path)}, stdout=theirs, check=True
        )
        theirs.close()
        pieces = [piece.decode() for piece in iter(lambda: ours.recv(4096), b"")]
    assert "".join(pieces) == expected + "\n" and len(pieces) > 10 and "\ufffd" in expected
    assert not list(tmp_path.iterdir())
    assert "b.png: cannot open" in train("predict", **flags, image="b.png", status=1).stderr


@needs_pdf
def test_a_question_may_be_about_a_page_of_a_pdf(model, tmp_path):
    page = f"{write_pdf(tmp_path / 'a.pdf', ('One', ''), ('Two', ''))}#page=2"
    flags = dict(model_name_or_path=model, max_new_tokens=2, logprobs=True)
    data = write_records(tmp_path / "a.jsonl", [chat("<image>Which?", "This.", images=[page])])
    asked = json.loads(train("predict", **flags, image=page, prompt="Which?").stdout)
    assert asked["logprobs"] == json.loads(train("predict", **flags, data_path=data).stdout)["logprobs"]


def test_several_greedy_answers_are_refused(flags):
    assert "needs --do_sample" in train("predict", **flags, num_return_sequences=2, status=2).stderr


def test_classes_come_as_records_and_as_text(model, tmp_path):
    data = shared_data("classify", 4)
    Job(
        tmp_path, model_name_or_path=model, data_path=data, task="classify", max_steps=1, save_strategy="no"
    ).run()
    flags = dict(model_name_or_path=tmp_path, task="classify")
    classes = [line["prediction"] for line in parsed(train("predict", **flags, data_path=data).stdout)]
    records = parsed(train("predict", **flags, data_path=data, output_format="records").stdout)
    assert [record["label"] for record in records] == classes
    done = train("eval", **flags, data_path=write_records(tmp_path / "labelled.jsonl", records))
    assert json.loads(done.stdout)["eval_accuracy"] == 1
    assert (
        train("predict", **flags, image=records[0]["images"], prompt="What colour?").stdout
        == classes[0] + "\n"
    )
