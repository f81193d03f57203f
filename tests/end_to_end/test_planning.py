"""--dry_run's steps, tokens and disk against a real run, and its time against the benchmark's rows."""

import functools
import json
import re
import sys
import tempfile
from pathlib import Path

import pytest
from PIL import Image
from support.data import chat, chat_data, write_records
from support.inspecting import tiny_model
from support.programs import ROOT, TRAIN, run, train

sys.path.append(str(ROOT / "scripts/bench"))
from workloads import WORKLOADS

SHORT_QUESTION = 24


def forecast(*words, **flags):
    done = run(TRAIN, "--dry_run", *words, **flags)
    return json.loads(done.stdout), done.stderr


def size_of(folder):
    return sum(path.stat().st_size for path in folder.rglob("*.safetensors"))


@pytest.mark.parametrize("lora", [False, True])
def test_steps_tokens_and_disk_are_those_of_the_run(tmp_path, lora):
    flags = {"model_name_or_path": tiny_model(), "data_path": chat_data(tmp_path, 5), "lora_enable": lora}
    flags |= {"per_device_train_batch_size": 2, "num_train_epochs": 2, "save_steps": 4, "device": "cpu"}
    plan, log = forecast(**flags)
    train(**flags, output_dir=tmp_path / "out", logging_steps=1)
    lines = [json.loads(line) for line in (tmp_path / "out/metrics.jsonl").read_text().splitlines()]
    assert plan["steps"] == lines[-1]["step"] == 6
    assert plan["tokens"] == sum(line.get("tokens", 0) for line in lines)
    assert plan["checkpoint_bytes"] == pytest.approx(size_of(tmp_path / "out/checkpoint-4"), rel=0.1)
    assert plan["disk_bytes"] == pytest.approx(size_of(tmp_path / "out"), rel=0.1)
    assert "Time: no estimate" in log and "seconds" not in plan


@pytest.mark.parametrize(
    ("flags", "most"),
    [
        (dict(save_strategy="best", eval_steps=10), 10),
        (dict(load_best_model_at_end=True, eval_steps=10, save_steps=50), 10),
        (dict(load_best_model_at_end=True, eval_steps=40, save_steps=50), 4),  # 40, 50, 80 and 100
        (dict(load_best_model_at_end=True, eval_steps=10, save_strategy="no"), 10),
        (dict(save_strategy="best", eval_steps=10, save_total_limit=1), 3),  # the best, the newest, the next
        (dict(save_every_minutes=5, save_total_limit=3), 4),
    ],
)
def test_the_disk_has_room_for_every_new_best(flags, most):
    plan, _ = forecast(preset="qwen2-vl-tiny", max_steps=100, save_final_model=False, **flags)
    assert plan["disk_bytes"] == most * plan["checkpoint_bytes"]


def test_the_disk_names_the_checkpoints_that_it_cannot_count():
    _, log = forecast(preset="qwen2-vl-tiny", max_steps=100, save_every_minutes=5)
    assert "with 1 checkpoint, beside those of --save_every_minutes" in log


@pytest.mark.parametrize(("save_steps", "wants_copy"), [(1, True), (0, False)])
def test_only_a_run_that_saves_on_its_way_wants_a_copy_of_the_state(tmp_path, save_steps, wants_copy):
    flags = dict(model_name_or_path=tiny_model(), data_path=chat_data(tmp_path, 2), max_steps=2, device="cpu")
    tight = (forecast(**flags)[0]["total_bytes"] + 1024) / 2**30
    log = train(**flags, output_dir=tmp_path / "out", save_steps=save_steps, memory_limit_gib=tight).stderr
    assert ("the host cannot spare" in log) == wants_copy


def test_other_cards_are_a_guess():
    flags = {"preset": "qwen2-vl-2b", "lora_enable": True, "max_steps": 100}
    (h100, h100_log), (small, small_log) = forecast(**flags), forecast(**flags, gpu="RTX 4090")
    assert "guess" not in h100_log and "guess" in small_log and small["time_is_a_guess"]
    assert small["total_bytes"] < 24 << 30 < h100["total_bytes"]
    assert (
        3 < small["seconds"] / h100["seconds"] < 8
    )  # their peaks are 6 apart, and their memories' rates 3.3
    assert h100["seconds"] == pytest.approx(100 * h100["step_seconds"], rel=1e-3)
    assert "traffic between ranks" in forecast(**flags, world_size=8)[1]
    assert "is not one of h100|" in run(TRAIN, "--dry_run", **flags, gpu="t4", status=2).stderr
    assert "cannot run FP8" in run(TRAIN, "--dry_run", "--fp8", **flags, gpu="a100", status=2).stderr


@pytest.mark.parametrize(
    ("flags", "tokens"),
    [
        ({}, 24576),
        ({"memory_limit_gib": 50}, 12288),
        ({"recomputation": 1}, 12288),
        ({"pack_tokens": 4096}, 4096),
        ({"per_device_train_batch_size": 10}, 20480),
    ],
)
def test_packs_are_twice_as_large_only_in_spare_memory(flags, tokens):
    job = {"preset": "qwen2-vl-2b", "lora_enable": True, "max_steps": 1, "per_device_train_batch_size": 32}
    assert forecast(**job | flags)[0]["pack_tokens"] == tokens


@pytest.mark.parametrize(
    ("preset", "largest"), [("qwen2-vl-7b", 2 * 18944 * 3584), ("qwen3-vl-30b-a3b", 128 * 2 * 768 * 2048)]
)
@pytest.mark.parametrize("generates", [False, True])
def test_the_last_degree_has_no_room_for_a_whole_dequantised_matrix(preset, largest, generates, tmp_path):
    job = dict(preset=preset, lora_enable=True, bits=4, model_max_length=288, pack_tokens=288)
    if generates:
        job |= dict(task="grpo", reward_funcs="exact_match", max_completion_length=16, num_generations=2)
        job |= dict(data_path=write_records(tmp_path / "a.jsonl", [chat("Who?", "A cat.")] * 8))
    whole, slabs = (forecast(**job, recomputation=degree)[0]["activation_bytes"] for degree in (3, 4))
    assert slabs < 2 * largest < whole


def test_rewards_get_steps_but_no_time(tmp_path):
    flags = {"task": "grpo", "reward_funcs": "exact_match", "num_generations": 4, "num_train_epochs": 1}
    plan, log = forecast(model_name_or_path=tiny_model(), data_path=chat_data(tmp_path, 6), **flags)
    assert plan["steps"] == 3 and "depends on the answers" in log  # a batch of 8 answers has 2 prompts


def test_pairs_take_time_for_the_reference_only_if_every_pass_runs_it(tmp_path):
    pairs = [{"prompt": "Who? " * 100, "chosen": "A cat.", "rejected": "A dog."}] * 8
    flags = dict(preset="qwen2-vl-2b", data_path=write_records(tmp_path / "a.jsonl", pairs), task="dpo")
    rerun, none, stored = (
        forecast(**flags, lora_enable=True, gpu="h100", **more)[0]["tokens_per_second"]
        for more in [{}, {"loss_type": "simpo"}, {"precompute_ref_log_probs": True}]
    )
    assert none == stored > 1.2 * rerun


def measured_rows():
    """Tokens per second by workload: the first number with a comma in a row that starts with its name."""
    text = (ROOT / "docs/performance.md").read_text()
    rows = re.findall(r"^\| `([\w.+-]+)` \|(?:[^|\n]*\|)*? (\d{1,3},\d{3}) \|", text, re.M)
    return {name: int(rate.replace(",", "")) for name, rate in reversed(rows) if name in WORKLOADS}


def write_records_for(shapes, folder, question):
    """A preset's tokenizer has a token for each digit."""
    records = []
    for shape in shapes:
        name = f"{shape.width}x{shape.height}.jpg"
        Image.new("L", (shape.width, shape.height)).save(folder / name)
        medium = (
            {"type": "video", "video": [name] * shape.frames}
            if shape.frames
            else {"type": "image", "image": name}
        )
        user = {"role": "user", "content": [medium, {"type": "text", "text": "1" * question}]}
        records.append({"messages": [user, {"role": "assistant", "content": "1" * (shape.labelled - 2)}]})
    return write_records(folder / "step.jsonl", records)


@functools.cache
def question_length(preset, shape):
    """That which gives the sample its tokens."""
    if not shape.tokens:
        return SHORT_QUESTION
    with tempfile.TemporaryDirectory() as folder:
        data = write_records_for([shape], Path(folder), 1)
        plan, _ = forecast(preset=preset, data_path=data, num_train_epochs=1, lora_enable=True)
        return shape.tokens + 1 - plan["tokens"]


@pytest.mark.reference
@pytest.mark.parametrize("name", measured_rows())
def test_the_time_is_within_a_fifth_of_the_benchmarks(name, tmp_path):
    workload = WORKLOADS[name]
    shapes, batch = list(dict.fromkeys(workload.shapes)), len(workload.shapes)
    data = write_records_for(shapes, tmp_path, question_length(workload.preset, shapes[0]))
    flags = {
        "data_path": data,
        "data_weights": f"#{batch}",
        "per_device_train_batch_size": batch,
        "max_steps": 1,
    }
    estimate, _ = forecast(*workload.flags(), preset=workload.preset, **flags)
    assert not shapes[0].tokens or estimate["tokens"] == shapes[0].tokens * batch
    ratio = measured_rows()[name] / estimate["tokens_per_second"]
    print(f"{name}: the estimated time is {ratio:.2f} of the measured")
    assert ratio == pytest.approx(1, abs=0.2)


def test_the_benchmarks_rows_are_found():
    assert len(measured_rows()) >= 10
