"""The commands of `make example`, on a tiny model that lies under the published one's name."""

import json
import re
import sys

import pytest
from support.inspecting import tiny_model
from support.programs import BUILD, ROOT, run


@pytest.mark.reference
def test_the_example_runs_again_and_fails_where_nothing_is_learned(tmp_path):
    (tmp_path / "HuggingFaceTB").mkdir()
    (tmp_path / "HuggingFaceTB/SmolVLM-256M-Instruct").symlink_to(tiny_model("smolvlm"))
    line = [ROOT / "scripts/example/run.sh", BUILD / "bin", "example"]
    environment = {"PYTHON": sys.executable, "HF_HUB_OFFLINE": "1", "CUDA_VISIBLE_DEVICES": ""}
    first, second = (run(*line, cwd=tmp_path, env=environment, status=1) for _ in range(2))
    assert re.search(r"json_match +0% +0%", first.stdout) and second.stdout == first.stdout
    assert "already finished" in second.stderr

    def shops(name):
        records = map(json.loads, (tmp_path / f"example/data/{name}.jsonl").read_text().splitlines())
        return {json.loads(record["messages"][1]["content"])["shop"] for record in records}

    assert shops("unseen") and not shops("unseen") & shops("train")
