"""`vltune-train report`."""

import json
import shutil
from html.parser import HTMLParser

import jiwer
import numpy as np
import pytest
from PIL import Image
from support.data import chat, chat_data, write_records
from support.programs import ROOT, TRAIN, run, train


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


def test_the_page_shows_the_run_and_keeps_text_as_text(tmp_path):
    train("init", preset="qwen2-vl-tiny", output_dir=tmp_path / "model")
    data = chat_data(tmp_path, count=12)
    with open(data, "a") as records:
        print(json.dumps(chat("<image>", "a", images=["<script>alert('x')<&amp;.png"])), file=records)
    flags = {"max_steps": 4, "logging_steps": 1, "val_size": 2, "eval_steps": 2, "on_bad_record": "skip"}
    train(model_name_or_path=tmp_path / "model", data_path=data, output_dir=tmp_path / "out", **flags)

    assert run(TRAIN, "report", tmp_path / "out").stdout == f"{tmp_path}/out/report.html\n"
    page = Page(tmp_path / "out/report.html")
    for title in [
        "Loss",
        "Gradient norm",
        "Learning rate",
        "Tokens per second",
        "Waiting for data",
        "eval_loss",
    ]:
        assert title in page.text
    history = json.loads((tmp_path / "out/trainer_state.json").read_text())["log_history"]
    assert all(
        f"step {entry['step']}: {entry['loss']:.6g}" in page.text for entry in history if "loss" in entry
    )
    assert "Skipped records: 1" in page.text and "<script>alert('x')<&amp;.png" in page.text
    assert not [tag for tag, attributes in page.tags if tag == "script" or {"src", "href"} & set(attributes)]


def test_a_long_run_under_way_makes_a_small_page_that_keeps_its_spike(tmp_path):
    entries = [
        {"step": step, "loss": 50 if step == 777 else 1, "grad_norm": None} for step in range(1, 100_001)
    ]
    (tmp_path / "metrics.jsonl").write_text("".join(json.dumps(entry) + "\n" for entry in entries) + '{"ste')
    run(TRAIN, "report", tmp_path, html=tmp_path / "page.html")
    assert (tmp_path / "page.html").stat().st_size < 20_000
    (line,) = (
        attributes["points"] for tag, attributes in Page(tmp_path / "page.html").tags if tag == "polyline"
    )
    assert len({point.split(",")[1] for point in line.split()}) == 2


def test_a_small_change_fills_the_chart(tmp_path):
    (tmp_path / "metrics.jsonl").write_text('{"step": 1, "loss": 1.2}\n{"step": 2, "loss": 1.1}\n')
    run(TRAIN, "report", tmp_path)
    first, last = (float(dot["cy"]) for tag, dot in Page(tmp_path / "report.html").tags if tag == "circle")
    assert last - first > 100


def test_the_first_releases_logs(tmp_path):
    run(TRAIN, "report", ROOT / "tests/fixtures/logs-1", html=tmp_path / "page.html")
    text = Page(tmp_path / "page.html").text
    assert "step 10: 4.571" in text and "step 10: 3.920" in text and "train.jsonl:26" in text


def test_a_damaged_log_is_named(tmp_path):
    assert "metrics.jsonl" in run(TRAIN, "report", tmp_path, status=1).stderr
    (tmp_path / "metrics.jsonl").write_text('{"step": 1}\n{"step": \n')
    assert "metrics.jsonl:2: not valid JSON" in run(TRAIN, "report", tmp_path, status=1).stderr


MARKUP = "</p><script>document.title = 1</script><img src=x>&amp;'\""
GROUND, REFERENCE, ANSWER = (0, 200, 0), (0x0B, 0x62, 0xD6), (0xC2, 0x41, 0x0C)


def grounding_run(folder, family, answers, **flags):
    """One step, and the scores of these references to a picture of 448 x 224, seen at half its size."""
    train("init", preset=f"{family}-tiny", output_dir=folder / "model")
    Image.new("RGB", (448, 224), GROUND).save(folder / "a.png")
    records = [chat(f"<image>{MARKUP}", answer, images=["a.png"], id=MARKUP) for answer in answers]
    data = write_records(folder / "a.jsonl", records)
    flags.update(max_pixels=224 * 112, max_steps=1, max_new_tokens=4, save_strategy="no")
    train(
        model_name_or_path=folder / "model",
        data_path=data,
        eval_path=data,
        output_dir=folder / "out",
        **flags,
    )
    return folder / "out"


def test_the_worst_answers_come_first_and_stay_text(tmp_path):
    out = grounding_run(tmp_path, "qwen2-vl", [MARKUP, "猫猫猫", "猫"], metrics="cer,anls", do_sample=True)
    examples = json.loads((out / "eval_answers.json").read_text())["examples"]
    rates = [jiwer.cer(example["references"][0], example["answer"]) for example in examples]
    assert rates == sorted(rates, reverse=True) and rates[0] > rates[-1] and examples[0]["index"] > 0
    run(TRAIN, "report", out)
    page = Page(out / "report.html")
    assert all(
        words in page.text for words in ["eval_cer", "eval_anls", "Answers at step 1", "Different ones: 3."]
    )
    assert examples == sorted(examples, key=lambda example: page.text.index(example["place"]))
    assert page.text.count(MARKUP) == 7
    sources = [attributes["src"][:23] for _, attributes in page.tags if "src" in attributes]
    assert sources == ["data:image/jpeg;base64,"] * 3
    assert not {"script", "rect"} & {tag for tag, _ in page.tags}


def bounds(pixels, colour):
    rows, columns = (np.abs(pixels - colour).max(-1) < 12).nonzero()
    return np.array([columns.min(), rows.min(), columns.max() + 1, rows.max() + 1])


@pytest.mark.reference
@pytest.mark.skipif(not shutil.which("chromium-headless-shell"), reason="no browser")
@pytest.mark.parametrize(
    ("family", "reference", "answer"),
    [
        ("qwen2-vl", "<|box_start|>(250,250),(500,750)<|box_end|>", "(750,500)"),
        ("qwen2.5-vl", '[{"bbox_2d": [56, 28, 112, 84], "label": "a"}]', "click(x=0.75, y=0.5)"),
    ],
)
def test_a_browser_draws_boxes_where_they_lie_in_the_picture(family, reference, answer, tmp_path):
    out = grounding_run(tmp_path, family, [reference], metrics="point_in_box")
    review = json.loads((out / "eval_answers.json").read_text())
    review["examples"][0]["answer"] = answer
    (out / "eval_answers.json").write_text(json.dumps(review))
    run(TRAIN, "report", out)
    shot = [
        f"--screenshot={tmp_path}/page.png",
        "--window-size=1200,2400",
        f"--user-data-dir={tmp_path}/browser",
    ]
    run(
        "chromium-headless-shell",
        "--no-sandbox",
        "--disable-background-networking",
        *shot,
        (out / "report.html").as_uri(),
    )

    pixels = np.array(Image.open(tmp_path / "page.png").convert("RGB")).astype(int)
    left, top, right, bottom = bounds(pixels, GROUND)
    assert (right - left) / (bottom - top) == pytest.approx(2, abs=0.02)
    inside, sides = pixels[top:bottom, left:right], [right - left, bottom - top] * 2
    assert bounds(inside, REFERENCE) / sides == pytest.approx([0.25, 0.25, 0.5, 0.75], abs=0.02)
    assert bounds(inside, ANSWER) / sides == pytest.approx([0.75, 0.5, 0.75, 0.5], abs=0.04)
