"""What the flags of the loop mean, what it logs, and how it plans memory."""

import json
import re

import numpy as np
import pytest
from safetensors.numpy import load_file
from support.data import chat, picture, write_records
from support.programs import needs_gpu, train
from support.runs import Job, assert_close, assert_identical, random_model, read_weights, tiny_model

GIB = 1 << 30


def norm(tensors):
    return np.sqrt(sum(np.square(tensor, dtype=np.float64).sum() for tensor in tensors))


def test_default_run_reports_and_saves(tmp_path):
    job = Job(tmp_path / "my run", logging_steps=None, report_to=None, bf16=True, tf32=True).run()
    for line in (
        "13 records",
        "pixel limits",
        "Global batch: 4",
        "Memory plan",
        "tokens/s",
        "--bf16 has no effect",
        "--tf32 has no effect",
    ):
        assert line in job.log
    assert f"vllm serve '{job.folder}'" in job.log
    assert job.column("step") == [10, 12] and job.checkpoints() == [12]
    assert job.column("epoch") == [2 + 8 / 13, 3]
    assert job.logged() == job.state()["log_history"]
    assert {"loss", "grad_norm", "learning_rate", "tokens_per_second", "data_wait_seconds"} < job.logged()[
        0
    ].keys()
    assert_identical(job.weights("checkpoint-12"), job.weights())

    each = Job(tmp_path / "each", save_strategy="no", save_final_model=False).run()
    losses = each.column("loss")
    assert job.column("loss") == pytest.approx([np.mean(losses[:10]), np.mean(losses[10:])], rel=1e-12)
    assert sorted(path.name for path in each.folder.iterdir()) == ["metrics.jsonl", "trainer_state.json"]


def test_first_update_follows_adamw_by_part(tmp_path):
    """From zero moments, AdamW moves a weight by rate * g / (|g| + epsilon), after its decay."""
    rates = {"learning_rate": 1e-2, "vision_lr": 1e-3, "merger_lr": 3e-3}
    file = tmp_path / "gradients.safetensors"
    flags = {"max_steps": 1, "weight_decay": 0.5, "max_grad_norm": 0.25, "adam_epsilon": 1e-3}
    job = Job(tmp_path / "out", **rates, **flags, dump_gradients=file).run()
    gradients, before = load_file(file), read_weights(tiny_model())
    total = norm(gradients.values())
    assert job.column("grad_norm") == [pytest.approx(total, rel=1e-6)] and total > 0.25
    merger = [gradient for name, gradient in gradients.items() if ".merger." in name]
    assert job.column("grad_norm_merger") == [pytest.approx(norm(merger), rel=1e-6)]
    expected = {}
    for name, gradient in gradients.items():
        rate = rates[
            "merger_lr" if ".merger." in name else "vision_lr" if "visual" in name else "learning_rate"
        ]
        clipped = gradient * 0.25 / (total + 1e-6)
        decay = 0.5 if gradient.ndim > 1 or ("visual" in name and "bias" not in name) else 0
        expected[name] = before[name] * (1 - rate * decay) - rate * clipped / (np.abs(clipped) + 1e-3)
    assert_close(job.weights(), expected, 3e-7)


def test_loss_reductions(tmp_path):
    """Answers of very different lengths, as two micro-batches of two on each of two ranks."""
    lengths = [1, 40, 3, 9, 25, 2, 2, 14]
    data = write_records(tmp_path / "a.jsonl", [chat("Count", "7" * n) for n in lengths])
    flags = {"data_path": data, "shuffle": False, "learning_rate": 0, "save_strategy": "no"}
    means = np.array(
        Job(tmp_path / "one", **flags, per_device_train_batch_size=1, max_steps=8).run().column("loss")
    )
    labels = np.array(lengths) + 2

    def mean_of(*groups):
        return np.mean([np.average(means[group], weights=labels[group]) for group in groups])

    expected = {
        "tokens": mean_of(list(range(8))),
        "samples": means.mean(),
        "micro_batch": mean_of([0, 1], [2, 3], [4, 5], [6, 7]),
        "rank": mean_of([0, 1, 4, 5], [2, 3, 6, 7]),
    }
    flags.update(per_device_train_batch_size=2, gradient_accumulation_steps=2, max_steps=1)
    for reduction, loss in expected.items():
        job = Job(tmp_path / reduction, **flags, loss_reduction=reduction).run_ranks(2)
        assert job.column("loss") == [pytest.approx(loss, rel=1e-6)], reduction


def test_drop_last_leaves_out_the_unfilled_micro_batch(tmp_path):
    data = write_records(tmp_path / "a.jsonl", [chat("Count", "7" * n) for n in range(1, 8)])
    six = write_records(tmp_path / "b.jsonl", data.read_text().splitlines()[:6])
    flags = {"shuffle": False, "per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
    dropped = Job(tmp_path / "a", **flags, data_path=data, dataloader_drop_last=True).run()
    assert dropped.history() == Job(tmp_path / "b", **flags, data_path=six).run().history()


def test_saving_by_epoch_time_and_limit(tmp_path):
    assert Job(tmp_path / "a", save_strategy="epoch", save_total_limit=2).run().checkpoints() == [8, 12]
    rising = {"val_size": 0.3, "max_steps": 3, "eval_steps": 1, "save_steps": 1, "greater_is_better": True}
    assert Job(tmp_path / "unasked", **rising, save_total_limit=1).run().checkpoints() == [3]
    assert Job(tmp_path / "b", max_steps=3, save_every_minutes=1e-9).run().checkpoints() == [1, 2, 3]
    job = Job(tmp_path / "c", max_steps=4, save_steps=0.5, save_only_model=True).run()
    assert job.checkpoints() == [2, 4] and not list(job.folder.rglob("state"))
    assert_identical(job.weights("checkpoint-4"), job.weights())


def test_bf16_state_follows_float32(tmp_path):
    exact, rounded = (Job(tmp_path / p, state_precision=p, pack_tokens=150).run() for p in ("fp32", "bf16"))
    assert rounded.column("loss") == pytest.approx(exact.column("loss"), rel=0.01)
    assert rounded.column("loss") != exact.column("loss")


def test_profile_lists_operations(tmp_path):
    log = Job(tmp_path, max_steps=2, profile=True, save_strategy="no").run().log
    assert "Profile of step 2" in log and "adamw" in log and "attention" in log


@pytest.mark.parametrize(
    "flags",
    [{}, {"bits": 4}, {"lora_target_modules": "all", "vision_lora": True}],
    ids=["blocks", "quantised", "merger and output layer"],
)
def test_adapters_make_the_same_matmuls_for_a_pack_of_any_size(tmp_path, flags):
    """A GPU rounds each matmul to bf16, so others would make the result depend on how samples are dealt."""

    def matmuls(side, words):
        picture(tmp_path / f"{side}.png", (side, side))
        record = chat("<image>?", "So. " * words, images=[f"{side}.png"])
        data = {"data_path": write_records(tmp_path / f"{side}.jsonl", [record]), "max_pixels": side * side}
        job = Job(tmp_path / str(side), **data, **flags, lora_enable=True, max_steps=1, profile=True)
        return sum(int(calls) for calls in re.findall(r"^matmul.{42} +(\d+) ", job.run().log, re.MULTILINE))

    assert matmuls(56, 1) == matmuls(448, 60) > 0


def plan(status=0, **flags):
    workload = {"model_max_length": 1536, "per_device_train_batch_size": 32, "freeze_vision_tower": True}
    done = train(dry_run=True, device=None, status=status, **{**workload, **flags})
    return json.loads(done.stdout) if status == 0 else done.stderr


def test_plan_gives_up_speed_in_order():
    roomy, small, tight, least = (plan(preset="qwen2-vl-2b", memory_limit_gib=n) for n in (140, 45, 31, 16.3))
    assert roomy["pack_tokens"] == 24576 and roomy["total_bytes"] < 78 * GIB
    assert small["pack_tokens"] < 12288 and small["recomputation"] == 0
    assert tight["recomputation"] > 0 and tight["state_precision"] == "fp32"
    assert least["state_precision"] == "bf16" and least["total_bytes"] <= 16.3 * GIB
    large = plan(preset="qwen2-vl-7b", memory_limit_gib=78)
    assert (large["state_precision"], large["recomputation"], large["pack_tokens"]) == ("bf16", 1, 6144)


def test_what_a_refusal_names_does_fit():
    flags = {"preset": "qwen2-vl-7b", "memory_limit_gib": 78, "state_precision": "fp32"}
    advice = re.findall(r"it would fit with ([^;\n]+)", plan(1, **flags))
    assert advice == ["--state_precision bf16", "--offload_optimizer", "2 GPUs", "--lora_enable"]
    for change in (
        {"state_precision": "bf16"},
        {"offload_optimizer": True},
        {"world_size": 2},
        {"lora_enable": True},
    ):
        assert plan(**{**flags, **change})["total_bytes"] <= 78 * GIB
    assert "--bits 4" in plan(1, preset="qwen2-vl-7b", memory_limit_gib=12)


def test_largest_sample_last_is_planned_for_or_refused(tmp_path):
    picture(tmp_path / "large.png", (560, 560))
    records = [chat("Hi", "Ho")] * 7 + [chat("<image>", "Red.", images=["large.png"])]
    flags = {
        "data_path": write_records(tmp_path / "a.jsonl", records),
        "shuffle": False,
        "max_pixels": 560 * 560,
    }
    flags.update(num_train_epochs=1, state_precision="fp32")
    refused = Job(tmp_path / "out", **flags, memory_limit_gib=0.004).run(1)
    assert re.search(r"the largest sample has 4\d\d", refused.log) and not refused.folder.exists()
    needed = float(re.search(r"the smallest plan takes ([\d.]+) MiB", refused.log)[1]) + 0.1
    job = Job(tmp_path / "out", **flags, memory_limit_gib=needed / 1024).run()
    assert job.column("step") == [1, 2] and job.state()["planned_memory_bytes"] <= needed * (1 << 20)


@pytest.mark.parametrize(
    "device",
    [
        pytest.param("cpu", marks=pytest.mark.reference),
        pytest.param("cuda", marks=[pytest.mark.gpu, needs_gpu]),
    ],
)
def test_plan_is_within_3_percent_of_the_peak(tmp_path, device):
    """On the CPU the peak is the whole process's, so what a tiny run takes beside its plan is taken off."""
    model = tmp_path / "model"
    layers = (
        {"preset": "qwen2-vl-2b", "decoder_layers": 12}
        if device == "cuda"
        else {"preset": "qwen2-vl-tiny", "decoder_layers": 100}
    )
    train("init", device=None, **layers, tower_layers=2, output_dir=model)
    data = write_records(tmp_path / "a.jsonl", [chat("Count", "7" * 40)] * 4)
    flags = {
        "data_path": data,
        "device": device,
        "max_steps": 1,
        "save_strategy": "no",
        "save_final_model": False,
    }
    state = Job(tmp_path / "large", **flags, model_name_or_path=model).run().state()
    peak = state["peak_memory_bytes"]
    if device == "cpu":
        tiny = Job(tmp_path / "tiny", **flags).run().state()
        peak -= tiny["peak_memory_bytes"] - tiny["planned_memory_bytes"]
    assert peak == pytest.approx(state["planned_memory_bytes"], rel=0.03)


@needs_gpu
@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_gpu_resumes_bit_for_bit_with_full_determinism(tmp_path, precision):
    flags = {"device": "cuda", "full_determinism": True, "state_precision": precision, "max_steps": 4}
    flags["model_name_or_path"] = random_model(tmp_path / "model")
    expected = Job(tmp_path / "a", **flags, pack_tokens=150, save_steps=2).run()
    job = Job(tmp_path / "b", **flags, pack_tokens=150, offload_optimizer=True)
    assert_identical(job.run(75, max_run_minutes=1e-9).run().weights(), expected.weights())
