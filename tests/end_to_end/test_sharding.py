"""Any number of ranks, at any stage, trains as one process does on the same global batch."""

import json

import numpy as np
import pytest
from safetensors.numpy import load_file
from support.data import chat, picture, write_records
from support.hosts import Processes, rank_environment, samples_of
from support.launchers import LAUNCHERS, as_own_host
from support.programs import needs_gpu, run, train
from support.runs import (
    Job,
    assert_close,
    assert_identical,
    random_model,
    shared_data,
    tiny_model,
)

# 13 samples make steps of 6, 6 and 1. AdamW turns rounding noise into whole steps where a gradient is near
# its epsilon, so that is raised; 1e-6 is then a thousandth of one step.
COMMON = {
    "max_steps": 4,
    "adam_epsilon": 1e-4,
    "weight_decay": 0.1,
    "pack_tokens": 200,
    "save_strategy": "no",
}
BATCH, ROUNDING = 6, 1e-6
KINDS = {
    "full": {},
    "lora": {"lora_enable": True, "vision_lora": True, "lora_rank": 3, "lora_dropout": 0.2},
    "classify": {"task": "classify", "mlp_head_dim": 11},
    "qlora": {"lora_enable": True, "lora_rank": 3, "bits": 4},
}
UNEVEN = {"pack_tokens": 290, "max_steps": 2, "shuffle": False}
COLUMNS = {"loss": 5e-4, "eval_loss": 3e-3, "eval_samples": 0, "grad_norm": 2e-2}  # bounds on a GPU
LAYOUTS = [(ranks, stage) for ranks in (2, 3) for stage in range(4)]


def job_of(folder, kind, ranks=1, **flags):
    task = KINDS[kind].get("task", "sft")
    data = {"data_path": shared_data(task), "eval_path": shared_data(task, 5, "eval")}
    return Job(
        folder, **{**COMMON, **KINDS[kind], **data, "per_device_train_batch_size": BATCH // ranks, **flags}
    )


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    done = {}

    def of(kind):
        if kind not in done:
            done[kind] = job_of(tmp_path_factory.mktemp(kind), kind).run()
        return done[kind]

    return of


def assert_same_training(job, expected):
    for key in ("loss", "grad_norm", "eval_loss", "eval_samples", "eval_accuracy"):
        assert job.column(key) == pytest.approx(expected.column(key), rel=2e-5), key
    assert_close(job.weights(), expected.weights(), ROUNDING)


@pytest.mark.parametrize(
    ("kind", "ranks", "stage"),
    [(kind, *layout) for kind in ("full", "lora", "classify") for layout in LAYOUTS] + [("qlora", 3, 3)],
)
def test_ranks_agree_with_one_process(tmp_path, alone, kind, ranks, stage):
    job = job_of(tmp_path, kind, ranks, zero_stage=stage).run_ranks(ranks)
    assert f"each of {ranks} ranks, ZeRO stage {stage}" in job.log
    assert_same_training(job, alone(kind))


@pytest.mark.parametrize("kind", ["full", "lora", "classify"])
@pytest.mark.parametrize("stage", [1, 2, 3])
def test_one_rank_shards_nothing(tmp_path, alone, kind, stage):
    job = job_of(tmp_path, kind, zero_stage=stage).run()
    assert job.history() == alone(kind).history()
    assert job.state()["planned_memory_bytes"] == alone(kind).state()["planned_memory_bytes"]
    assert_identical(job.weights(), alone(kind).weights())


def uneven_data(folder, task):
    """One sample with a picture costs more than three texts, and a fifth is left for the second step."""
    picture(folder / "large.png", (420, 420))
    texts = [f"{n} " + "7" * 150 for n in range(4)]
    if task == "classify":
        records = [{"image": "large.png", "prompt": "?", "label": "red"}]
        records += [{"prompt": text, "label": "grey"} for text in texts]
    else:
        records = [chat("<image>?", "Red.", images=["large.png"]), *(chat(text, "Yes.") for text in texts)]
    path = write_records(folder / "uneven.jsonl", records)
    return {"data_path": path, "task": task, "max_pixels": 420 * 420}


def dealt(data, model):
    """How many samples each rank has in each step. The feed's tool leaves the evaluation data in order."""
    flags = {**data, "model_name_or_path": model, "eval_path": data["data_path"]}
    with Processes() as processes:
        feeds = [processes.feed(env=rank_environment(rank, 2), **flags) for rank in range(2)]
        routes = [feed.start(2, split=1, batch=2) for feed in feeds]
        return [[len(samples_of(route.steps(1))) for _ in range(2)] for route in routes]


@pytest.mark.parametrize("kind", ["full", "lora", "classify"])
def test_uneven_ranks(tmp_path, kind):
    """In step 1 one rank runs three packs of text alone, and the other one pack and two empty ones. In
    step 2 one rank has no sample, and none has a picture."""
    data = uneven_data(tmp_path, KINDS[kind].get("task", "sft"))
    flags = {**COMMON, **KINDS[kind], **data, **UNEVEN}
    expected = Job(tmp_path / "alone", **flags).run()
    assert dealt(data, tiny_model()) == [[1, 1], [3, 0]]
    assert 2 * expected.column("tokens")[1] > flags["pack_tokens"]  # no two texts share a pack
    for stage in range(4):
        job = Job(tmp_path / str(stage), **flags, per_device_train_batch_size=2, zero_stage=stage)
        assert_same_training(job.run_ranks(2), expected)


def test_sharded_gradients_are_dumped_whole(tmp_path):
    files = [tmp_path / f"{ranks}.safetensors" for ranks in (1, 3)]
    job_of(tmp_path / "1", "full", max_steps=1, dump_gradients=files[0]).run()
    job_of(tmp_path / "3", "full", 3, max_steps=1, dump_gradients=files[1], zero_stage=3).run_ranks(3)
    assert_close(load_file(files[1]), load_file(files[0]), 1e-5)


def test_resume_on_other_ranks_and_stage(tmp_path, alone):
    job = job_of(tmp_path, "full")
    job.run_ranks(2, 75, per_device_train_batch_size=3, zero_stage=3, max_run_minutes=1e-9)
    assert job.checkpoints() == [1]
    job.run_ranks(3, per_device_train_batch_size=2, zero_stage=1)
    assert "Resuming from" in job.log and "cannot be kept" in job.log
    assert_same_training(job, alone("full"))


def test_deepspeed_file_gives_stage_and_offload(tmp_path, alone):
    file = tmp_path / "zero2.json"
    zero = {"stage": 2, "offload_optimizer": {"device": "cpu"}}
    file.write_text(json.dumps({"zero_optimization": zero, "gradient_clipping": "auto"}))
    job = (
        job_of(tmp_path / "out", "full", 2, deepspeed=file)
        .run_ranks(2, 75, max_run_minutes=1e-9)
        .run_ranks(2)
    )
    assert "ZeRO stage 2" in job.log and "in host memory" in job.log
    assert_same_training(job, alone("full"))


@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_real_launchers(tmp_path, alone, launcher):
    job = job_of(tmp_path, "full", 2, zero_stage=3)
    assert "each of 2 ranks" in run(*launcher(), *job.line()).stderr
    assert_same_training(job, alone("full"))


def test_dry_run_takes_the_lowest_stage_that_fits_without_recomputation():
    def plan(**flags):
        done = train(dry_run=True, device=None, preset="qwen2-vl-7b", world_size=8, **flags)
        assert "Traffic:" in done.stderr
        return json.loads(done.stdout)

    plans = [plan(memory_limit_gib=limit) for limit in (400, 110, 75, 60)]
    assert [p["zero_stage"] for p in plans] == [0, 1, 2, 3]
    assert all(p["state_precision"] == "fp32" and p["recomputation"] <= 1 for p in plans)
    for stage, limit in enumerate((110, 75, 60)):
        below = plan(memory_limit_gib=limit, zero_stage=stage)
        assert below["state_precision"] == "bf16" or below["recomputation"] > 0


@needs_gpu
@pytest.mark.gpu
@pytest.mark.parametrize("data", ["even", "uneven"])
@pytest.mark.parametrize("kind", KINDS)
def test_two_nccl_ranks_on_one_gpu(tmp_path, kind, data):
    """The first step agrees as on the CPU. Later ones read the weights in bf16, where a float32 rounding can
    tip the last bit. Run with -s to see the distances."""
    flags = {"device": "cuda", "full_determinism": True, "memory_limit_gib": 8, "save_strategy": "steps"}
    flags["model_name_or_path"] = model = random_model(tmp_path / "model")
    batch = BATCH
    if data == "uneven":
        uneven, batch = uneven_data(tmp_path, KINDS[kind].get("task", "sft")), 4
        assert dealt(uneven, model) == [[1, 1], [3, 0]]
        flags |= {**uneven, **UNEVEN, "eval_path": uneven["data_path"]}

    def job_on(ranks, name, **more):
        more |= {"per_device_train_batch_size": batch // ranks, "dump_gradients": tmp_path / f"{name}.first"}
        return job_of(tmp_path / name, kind, **flags, **more)

    if "lora" in kind:  # a new adapter's first factor has no gradient
        flags["adapter"] = job_on(1, "adapter").run().folder
    start, expected = job_on(1, "start", learning_rate=0).run().weights(), job_on(1, "alone").run()

    def change(job):
        weights = job.weights()
        return np.concatenate([(weights[name] - start[name]).ravel() for name in sorted(start)])

    def distances(job):
        ours, theirs = (load_file(side.flags["dump_gradients"]) for side in (job, expected))
        found = {key: abs(np.array(job.column(key)) / expected.column(key) - 1).max() for key in COLUMNS}
        found["first gradient"] = max(
            np.linalg.norm(ours[name] - tensor) / max(np.linalg.norm(tensor), 1e-30)
            for name, tensor in theirs.items()
        )
        found["update"] = np.linalg.norm(change(job) - change(expected)) / np.linalg.norm(change(expected))
        return found

    stages = []
    for stage, offload in [(0, False), (1, False), (2, True), (3, False)]:
        job = job_on(2, str(stage), zero_stage=stage, offload_optimizer=offload)
        job.run_ranks(2, env=as_own_host, save_steps=2)
        assert f"each of 2 ranks, ZeRO stage {stage}" in job.log
        stages.append(distances(job))
        print(f"\n{kind}, {data}, stage {stage}:", *(f"{key} {x:.1e};" for key, x in stages[-1].items()))
    for key, bound in {**COLUMNS, "first gradient": 2e-5, "update": 0.01}.items():
        assert all(found[key] <= bound for found in stages), key


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=[pytest.mark.gpu, needs_gpu])])
def test_memory_of_a_rank_falls_as_planned(tmp_path, device):
    model = random_model(tmp_path / "model", decoder_layers=12)
    flags = {"model_name_or_path": model, "device": device, "max_steps": 1, "save_final_model": False}
    taken = []
    for stage in range(4):
        job = job_of(tmp_path / str(stage), "full", 2, **flags, zero_stage=stage, eval_path=None)
        state = job.run_ranks(2, env=as_own_host, memory_limit_gib=8).state()
        taken.append(state["allocated_memory_bytes"])
        print(f"\nstage {stage}:", {key: value for key, value in state.items() if "memory_bytes" in key})
        assert state["peak_memory_bytes"] >= taken[-1] or device == "cpu"
        assert taken[-1] == pytest.approx(state["planned_memory_bytes"], rel=1e-3)
    assert taken[0] > taken[1] > taken[2] > taken[3]
