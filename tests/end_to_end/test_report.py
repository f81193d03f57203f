"""`vltune-train report`."""

import json
from html.parser import HTMLParser

from support.data import chat, chat_data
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
