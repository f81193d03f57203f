"""--recipe llama-factory and ms-swift: batch, trained modules, data and pixels are the tools'.

Expected sizes were worked out with each tool's own functions."""

import json
import re

import numpy as np
import pytest
from PIL import Image
from safetensors import safe_open
from support.data import chat, clip, picture, write_records
from support.inspecting import pictures_in, tiny_model
from support.programs import PREP, TRAIN, run, train

SETTINGS = """
trust_remote_code: true
do_train: true
dataset: photos, sums  # a comment
template: qwen3_vl_nothink
cutoff_len: 900
max_samples: 3
image_max_pixels: 20000
preprocessing_num_workers: 3
plot_loss: true
output_dir: out
per_device_train_batch_size: 2
gradient_accumulation_steps: 3
num_train_epochs: 1.0
ddp_timeout: 180000000
resume_from_checkpoint: null
"""
TAGS = {"role_tag": "who", "content_tag": "said", "user_tag": "guest", "assistant_tag": "host"}
DATA_SETS = {
    "photos": {
        "file_name": "photos.json",
        "formatting": "sharegpt",
        "columns": {"messages": "talk", "images": "files"},
        "tags": TAGS,
    },
    "sums": {"file_name": "sums.jsonl"},
    "many": {"file_name": "sums.jsonl", "num_samples": 12},
    "clips": {"file_name": "clips.jsonl", "columns": {"prompt": "q", "response": "a", "videos": "v"}},
    "pairs": {
        "file_name": "pairs.jsonl",
        "ranking": True,
        "formatting": "sharegpt",
        "columns": {"messages": "talk", "images": "files", "chosen": "good", "rejected": "bad"},
        "tags": TAGS,
    },
    "elsewhere": {"ms_hub_url": "a/b"},
}
DECODER = {"q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    for number, size in enumerate([(333, 201), (29, 30), (60, 60), (60, 90)]):
        picture(folder / f"{number}.png", size)
    clip(folder / "a.mp4", frames=30, size=(320, 180))
    ask, answer = {"who": "guest", "said": "<image>What?"}, {"who": "host", "said": "A disc."}
    files = [[f"{number}.png"] for number in range(4)]
    write_records(
        folder / "photos.json", [{"talk": [ask, answer], "files": f, "system": "No."} for f in files]
    )
    sums = [{"instruction": "Add.", "input": f"{n} 1", "output": f"{n + 1}"} for n in range(5)]
    write_records(folder / "sums.jsonl", sums)
    write_records(folder / "clips.jsonl", [{"q": "<video>What?", "a": "Grey.", "v": ["a.mp4"]}])
    pair = {"talk": [ask], "good": answer, "bad": {"who": "host", "said": "A box."}}
    write_records(folder / "pairs.jsonl", [pair | {"files": f} for f in files[1:]])
    write_records(folder / "chats.jsonl", [chat("<image>What?", "A disc.", images=f) for f in files])
    write_records(folder / "videos.jsonl", [chat("<video>What?", "Grey.", videos=["a.mp4"])])
    swift_pairs = [chat("<image>What?", "A disc.", images=f, rejected_response="A box.") for f in files[1:]]
    write_records(folder / "rejected.jsonl", swift_pairs)
    (folder / "dataset_info.json").write_text(json.dumps(DATA_SETS))
    (folder / "run.yaml").write_text(f"{SETTINGS}dataset_dir: {folder}\n")
    return folder


def factory(data, *words, family="qwen3-vl"):
    return [
        "--recipe",
        "llama-factory",
        "train",
        data / "run.yaml",
        f"model_name_or_path={tiny_model(family)}",
        *words,
    ]


def swift(data, *words, family="qwen3-vl", verb="sft", file="chats.jsonl"):
    return ["--recipe", "ms-swift", verb, "--model", tiny_model(family), "--dataset", data / file, *words]


def trained(words, tmp_path):
    """Names of the tensors that get a gradient."""
    path = tmp_path / "gradients.safetensors"
    train(*words, max_steps=1, save_strategy="no", save_final_model=False, dump_gradients=path, cwd=tmp_path)
    with safe_open(path, "np") as file:
        return list(file.keys())


def parts(names):
    """Where the adapters are, and which parts train in full."""
    places = r"language_model|lm_head|blocks|deepstack_merger_list|merger|patch_embed|pos_embed"
    return {("lora " if "lora_" in name else "") + re.search(places, name)[0] for name in names}


def flags_of(words, **env):
    return dict(re.findall(r"^#   --(\w+)=(.*)", run(TRAIN, *words, "--print_config", env=env).stdout, re.M))


def planned(words, **env):
    done = run(TRAIN, *words, "--dry_run", "--device", "cpu", env=env)
    return int(re.search(r"Global batch: (\d+)", done.stderr)[1]), done.stderr


def test_a_llama_factory_file_trains_its_data_sets(data, tmp_path):
    log = train(*factory(data), cwd=tmp_path).stderr
    assert (
        "6 samples" in log
        and "Global batch: 6 samples (2 per device x 3" in log
        and "unused fields: system" in log
    )
    adapter = json.loads((tmp_path / "out/adapter_config.json").read_text())
    assert (adapter["r"], adapter["lora_alpha"], adapter["lora_dropout"]) == (8, 16, 0)
    with safe_open(tmp_path / "out/adapter_model.safetensors", "np") as file:
        assert {name.split(".")[-3] for name in file.keys()} == DECODER  # noqa: SIM118
    assert "already finished" in train(*factory(data), cwd=tmp_path).stderr
    tuned, base = (train("eval", *factory(data), cwd=folder).stdout for folder in (tmp_path, data))
    assert json.loads(tuned)["eval_loss"] < json.loads(base)["eval_loss"]
    assert "user\nAdd.\n0 1<|im_end|>" in run(PREP, "show", *factory(data), record=3).stdout
    assert "12 samples" in planned(factory(data, "dataset=many", "max_samples=100"))[1]


TOWER = {"patch_embed", "pos_embed", "blocks"}
MERGERS = {"merger", "deepstack_merger_list"}
FULL = "finetuning_type=full"


@pytest.mark.parametrize(
    ("tool", "words", "expected"),
    [
        (
            factory,
            ["freeze_vision_tower=false"],
            {"lora language_model", "lora blocks", "lora deepstack_merger_list"},
        ),
        (factory, [FULL], {"language_model"}),
        (factory, [FULL, "freeze_vision_tower=false"], {"language_model", "deepstack_merger_list"} | TOWER),
        (factory, [FULL, "freeze_multi_modal_projector=false", "freeze_language_model=true"], {"merger"}),
        (swift, [], {"lora language_model"}),
        (swift, ["--freeze_aligner", "false", "--freeze_llm", "true"], {f"lora {name}" for name in MERGERS}),
        (swift, ["--freeze_vit", "false"], {"lora language_model", "lora blocks"}),
        (swift, ["--tuner_type", "lora_llm"], {"lora language_model"} | TOWER | MERGERS),
        (swift, ["--train_type", "full", "--freeze_aligner", "false"], {"language_model"} | MERGERS),
    ],
)
def test_the_same_parts_train(data, tmp_path, tool, words, expected):
    assert parts(trained(tool(data, *words), tmp_path)) - {"lm_head"} == expected


def test_named_targets_and_experts_are_as_in_peft(data, tmp_path):
    named = swift(data, "--target_modules", "q_proj", "up_proj", "--max_pixels", 4000, family="qwen2.5-vl")
    assert parts(trained(named, tmp_path)) == {"lora language_model", "lora blocks"}
    names = trained(swift(data, "--output_dir", "experts", family="qwen3-vl-moe"), tmp_path)
    assert not [name for name in names if ".experts" in name or ".gate." in name]


def test_the_batch_is_the_tools(data):
    sharded = swift(
        data, "--gradient_accumulation_steps", 3, "--per_device_train_batch_size", 2, "--deepspeed", "zero2"
    )
    assert planned(swift(data))[0] == planned(swift(data, "--world_size", 4))[0] == 16
    assert planned(swift(data, "--per_device_train_batch_size", 3), NPROC_PER_NODE="2")[0] == 18
    assert planned(sharded)[0] == 6
    assert (
        planned(sharded, NPROC_PER_NODE="4")[0]
        == planned([*sharded, "--world_size", 4], NPROC_PER_NODE="4")[0]
        == 24
    )
    assert flags_of(sharded)["zero_stage"] == "2"
    assert (
        flags_of(factory(data, "deepspeed=configs/ds_z3_offload_config.json"))["offload_optimizer"] == "true"
    )

    packed = swift(
        data,
        "--packing",
        "true",
        "--max_length",
        400,
        "--gradient_accumulation_steps",
        2,
        file="sums.jsonl#50",
    )
    batch, log = planned(packed)
    assert "50 samples" in log and batch == 2 * round(400 * 50 / int(re.search(r"total (\d+)", log)[1])) > 4


def test_ms_swifts_defaults(data):
    flags = flags_of(swift(data, "--split_dataset_ratio", 0.25, "--save_steps", 7))
    expected = {
        "learning_rate": 1e-4,
        "weight_decay": 0.1,
        "adam_beta2": 0.95,
        "lora_alpha": 32,
        "eval_steps": 7,
    }
    assert {name: float(flags[name]) for name in expected} == expected
    assert float(flags_of(swift(data, "--tuner_type", "full"))["learning_rate"]) == 1e-5


def test_ms_swift_scores_generated_answers_and_ends_at_max_epochs(data, tmp_path):
    words = ["--streaming", "true", "--shuffle_buffer_size", 1000, "--max_steps", 100, "--max_epochs", 2]
    words += ["--predict_with_generate", "true", "--metric_for_best_model", "rouge-l", "--max_new_tokens", 2]
    words = swift(data, *words, "--val_dataset", data / "chats.jsonl", "--lr_scheduler_type", "linear")
    train(*words, logging_steps=1, cwd=tmp_path)
    state = json.loads((tmp_path / "output/trainer_state.json").read_text())
    *_, last = (entry for entry in state["log_history"] if "loss" in entry)
    assert last["epoch"] == 2 and last["learning_rate"] == pytest.approx(
        1e-4 * (1 - (last["step"] - 1) / 100)
    )
    assert any("eval_rouge_l" in entry for entry in state["log_history"])
    assert "already finished" in train(*words, logging_steps=1, cwd=tmp_path).stderr


def test_preference_pairs(data, tmp_path):
    """Before any update the model is its own reference, so DPO's loss is ln 2."""

    def first_loss(words, folder):
        train(*words, output_dir=tmp_path / folder, max_steps=1, logging_steps=1, save_strategy="no")
        return json.loads((tmp_path / folder / "metrics.jsonl").read_text().splitlines()[0])["loss"]

    pairs = factory(data, "stage=dpo", "dataset=pairs", "pref_beta=0.3")
    assert first_loss(pairs, "plain") == pytest.approx(np.log(2), abs=1e-5)
    assert float(flags_of(pairs)["beta"]) == 0.3 and float(flags_of(pairs)["learning_rate"]) == 5e-5
    chosen = first_loss(
        swift(data, "--columns", '{"rejected_response": null}', file="rejected.jsonl"), "chosen"
    )
    mixed = first_loss(swift(data, "--rpo_alpha", 0.1, verb="rlhf", file="rejected.jsonl"), "mixed")
    assert mixed == pytest.approx(np.log(2) + 0.1 * chosen, abs=5e-3)


def seen(words, tmp_path, record=0, **env):
    run(PREP, "show", *words, record=record, html=tmp_path / "seen.html", env=env)
    return pictures_in(tmp_path / "seen.html")


@pytest.mark.parametrize(
    ("record", "first", "second"),
    [(0, (182, 109), (168, 112)), (1, (31, 32), (56, 84))],
    ids=["large", "small"],
)
def test_llama_factory_resizes_twice(data, tmp_path, record, first, second):
    image = Image.open(data / f"{record}.png").resize(first)
    [ours] = seen(factory(data, family="qwen2-vl"), tmp_path, record)
    np.testing.assert_array_equal(ours, np.asarray(image.resize(second)))


@pytest.mark.parametrize(
    ("family", "words", "env", "size"),
    [
        ("qwen2-vl", [], {}, (196, 336)),
        ("qwen2-vl", [], {"MAX_PIXELS": "20000"}, (84, 168)),
        ("qwen3-vl", [], {"IMAGE_MAX_TOKEN_NUM": "16", "MAX_PIXELS": "99999"}, (96, 160)),
        ("qwen2-vl", ["--max_pixels", 20000], {}, (112, 168)),
    ],
)
def test_ms_swifts_pixel_limits(data, tmp_path, family, words, env, size):
    [ours] = seen(swift(data, *words, family=family), tmp_path, **env)
    assert ours.shape[:2] == size


def test_limits_on_video(data, tmp_path):
    frames = seen(factory(data, "dataset=clips", "video_max_pixels=16384", "video_fps=1"), tmp_path)
    assert [frame.shape[:2] for frame in frames] == [(96, 160)] * 4
    np.testing.assert_array_equal(frames[2], frames[3])
    limits = {"VIDEO_MAX_TOKEN_NUM": "128", "FPS_MAX_FRAMES": "4"}
    frames = seen(swift(data, file="videos.jsonl"), tmp_path, **limits)
    assert [frame.shape[:2] for frame in frames] == [(288, 512)] * 4


def test_only_the_last_round_can_be_trained(data, tmp_path):
    file = write_records(
        tmp_path / "turns.jsonl", [chat("a", "b", "c", "d"), {"problem": "e", "solution": "f"}]
    )
    shown = [
        run(PREP, "show", *swift(data, file=file), loss_scale="last_round", record=n).stdout for n in (0, 1)
    ]
    assert [re.findall(r"⟦(\w)", text) for text in shown] == [["d"], ["f"]]


def test_ms_swifts_boxes_and_system_file(data, tmp_path):
    record = chat("<image>Where?", "<bbox>", images=[str(data / "2.png")], objects={"bbox": [[6, 6, 30, 60]]})
    (tmp_path / "system.txt").write_text("Be brief.")
    words = swift(
        data, "--system", tmp_path / "system.txt", file=write_records(tmp_path / "a.jsonl", [record])
    )
    shown = run(PREP, "show", *words).stdout
    assert "system\nBe brief." in shown and "<|box_start|>(100,100),(500,1000)" in shown
    assert "[100, 100, 500, 1000]" in run(PREP, "show", *words, env={"QWENVL_BBOX_FORMAT": "new"}).stdout


def test_what_cannot_be_honoured_is_refused_at_once(data):
    message = run(
        TRAIN, *factory(data, "stage=ppo", "use_galore=true", "use_rslora=false", "a=1", "b=2"), status=2
    ).stderr
    assert all(part in message for part in ("2 unknown options: a, b", "stage: 'ppo'", "use_galore: 'true'"))
    assert "use_rslora" not in message
    for words, cause in [
        (factory(data, "dataset=absent"), "has no data set called absent"),
        (factory(data, "dataset=elsewhere"), "no other hub"),
        (swift(data, "--dataset", "owner/name:part#9"), "does not download from ModelScope"),
        (swift(data, verb="infer"), "only sft|rlhf"),
    ]:
        assert cause in run(TRAIN, *words, "--dry_run", status=2).stderr
    assert (
        flags_of(swift(data, "--dataset", "hf::owner/name:part#9"))["data_path"]
        == '["hf://datasets/owner/name/part"]'
    )
