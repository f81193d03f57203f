"""Runs each libFuzzer target from well-formed inputs, seeded. VLTUNE_FUZZ_SECONDS makes it longer."""

import json
import os
import re

import pytest
from support.data import chat
from support.programs import BUILD, ROOT, run, train
from support.random_templates import random_template

pytestmark = pytest.mark.reference  # the targets have a sanitized build of their own

TARGETS = sorted(path.stem for path in ROOT.glob("tests/fuzz/*.c"))


def pictures(folder):
    return [path.read_bytes() for path in ROOT.glob("tests/fuzz/seeds/exif/*")]


def model_configs(folder):
    for family in ["qwen2-vl", "qwen2.5-vl", "qwen3-vl", "mplug-owl"]:
        train("init", preset=f"{family}-tiny", output_dir=folder / family)
        yield (folder / family / "config.json").read_bytes()


def tensor_files(folder):
    tensor = {"dtype": "BF16", "shape": [2, 1], "data_offsets": [0, 4]}
    yield json.dumps({"__metadata__": {"format": "pt"}, "a": tensor}).encode() + b"\0" + b"1234"


def texts(folder):
    yield "Don't  <|im_start|>\r\n 你好, e\u0301 👩‍👩‍👧 123\t".encode()
    train("init", preset="qwen2-vl-tiny", output_dir=folder / "model")
    tokenizer = json.loads((folder / "model/tokenizer.json").read_text())
    tokenizer["model"]["vocab"] = dict(list(tokenizer["model"]["vocab"].items())[:260])
    tokenizer["model"]["merges"] = tokenizer["model"]["merges"][:4]
    yield json.dumps(tokenizer, ensure_ascii=False, separators=",:").encode()


def data_files(folder):
    records = [
        chat('<image>"a\\]', "b", images=["a.png"]),
        {
            "conversations": [{"from": "human", "value": "<video>"}, {"from": "gpt", "value": "é"}],
            "video": "v",
        },
        chat([{"type": "image", "image": "a.png"}, {"type": "text", "text": "Who?"}], "Me."),
        {"image": "a.png", "text": "Hm.\nHuman: <image>\nAI: Me."},
        [{"content": [{"video": "v", "video_end": 2}]}, {"content": [{"text_stream": [[0, 1, "a"]]}]}],
    ]
    lines = "\r\n".join(map(json.dumps, records))
    yield from [json.dumps(records, indent=1).encode(), lines.encode("utf-8-sig"), lines.encode("utf-16")]
    yield from (path.read_bytes() for path in sorted(ROOT.glob("tests/fuzz/seeds/records/*")))


def messages(folder):
    return [path.read_bytes() for path in ROOT.glob("tests/fixtures/wire-*/*")]


def templates(folder):
    return [random_template(seed).encode() for seed in range(100)]


SEEDS = {
    "exif": pictures,
    "jinja": templates,
    "model_config": model_configs,
    "records": data_files,
    "safetensors": tensor_files,
    "tokenizer": texts,
    "wire": messages,
}


@pytest.mark.parametrize("target", TARGETS)
def test_target_runs_clean(target, tmp_path):
    corpus = tmp_path / "corpus"
    corpus.mkdir()
    for number, seed in enumerate(SEEDS[target](tmp_path)):
        (corpus / str(number)).write_bytes(seed)
    seconds = os.environ.get("VLTUNE_FUZZ_SECONDS")
    length = [f"-max_total_time={seconds}"] if seconds else ["-runs=30000", "-max_total_time=4"]
    log = run(
        BUILD / "fuzz/tests/fuzz" / target, corpus, "-seed=1", "-timeout=20", *length, cwd=tmp_path
    ).stderr
    assert int(re.search(r"DONE +cov: (\d+)", log)[1]) > 30
