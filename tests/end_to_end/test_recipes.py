"""Each example of scripts/recipes/, run as it is on a tiny model; only its length and its model change.

VLTUNE_TEST_DEVICE=cuda runs them on a GPU. On a host without FFmpeg, VLTUNE_STREAMING_CACHE names an LMDB
cache of the streaming-vlm example's data.
"""

import json
import math
import os
import shutil

import pytest
from support import recipes
from support.inspecting import tiny_model
from support.programs import BUILD, ROOT, TRAIN, run

DEVICE = os.environ.get("VLTUNE_TEST_DEVICE", "cpu")
CACHE = os.environ.get("VLTUNE_STREAMING_CACHE")


def example(recipe, folder, *words, env=None, **flags):
    env = {"PATH": f"{BUILD / 'bin'}:{os.environ['PATH']}", "LAUNCHER": "", **(env or {})}
    script = ROOT / f"scripts/recipes/{recipe}.sh"
    return run(script, *words, cwd=folder, env=env, device=DEVICE, **flags)


def read(folder, name="config.json"):
    return json.loads((folder / name).read_text())


def column(folder, key):
    values = [entry[key] for entry in read(folder, "trainer_state.json")["log_history"] if key in entry]
    assert values and all(math.isfinite(value) for value in values)
    return values


def tensors(folder):
    """Each tensor's shape and bytes, by name; NumPy has no bf16."""
    found = {}
    for path in folder.glob("*.safetensors"):
        content = path.read_bytes()
        start = 8 + int.from_bytes(content[:8], "little")
        for name, entry in json.loads(content[8:start]).items():
            if name != "__metadata__":
                first, end = entry["data_offsets"]
                found[name] = (entry["shape"], content[start + first : start + end])
    return found


def changed(model, tuned):
    before = tensors(model)
    return {name for name, tensor in tensors(tuned).items() if tensor != before.get(name)}


def test_aguvis(tmp_path):
    recipes.aguvis(tmp_path)
    model, out = tiny_model("qwen2-vl"), tmp_path / "out"
    log = example("aguvis", tmp_path, model_name_or_path=model, output_dir=out, learning_rate=1e-3).stderr
    assert "training: 5 samples" in log and len(column(out, "loss")) == 3

    added = {token["content"]: token["id"] for token in read(out, "tokenizer.json")["added_tokens"]}
    end = added["<|diff_marker|>"]
    assert added["<|recipient|>"] == end - 1 and tensors(out)["model.embed_tokens.weight"][0][0] == end + 1
    assert read(out)["eos_token_id"] == read(out, "generation_config.json")["eos_token_id"] == [end]
    assert read(out, "tokenizer_config.json")["eos_token"] == "<|diff_marker|>"
    assert {name.split(".")[1] for name in changed(model, out) if name.startswith("visual")} == {"merger"}

    second = tmp_path / "second"
    example("aguvis", tmp_path, model_name_or_path=out, output_dir=second, max_steps=1)
    assert read(second, "tokenizer.json") == read(out, "tokenizer.json")


def test_streaming_vlm_resumes_by_run_name(tmp_path):
    recipes.streaming_vlm(tmp_path)
    model = shutil.copytree(tiny_model("qwen2.5-vl"), tmp_path / "base")
    (model / "chat_template.json").write_text(json.dumps({"chat_template": "{{ messages }}"}))
    flags = {"pretrained_model_name_or_path": model, "env": {"DATASET_PATH": "streams"}, "lmdb": CACHE}
    flags |= {
        "gradient_accumulation_steps": 3,
        "learning_rate": 1e-3,
        "report_to": "none",
        "video_min_pixels": 3136,
        "run_name": "pw512",
    }
    first, other, last = (
        tmp_path / name for name in ("pw512_20250101_000000", "pw5120_20250102_000000", "last")
    )

    example("streaming-vlm", tmp_path, **flags, output_dir=first, max_run_minutes=1e-9, status=75)
    (saved,) = first.glob("checkpoint-*")
    shutil.copytree(saved, other / "checkpoint-2")
    log = example("streaming-vlm", tmp_path, **flags, output_dir=last, eval_steps=3).stderr
    assert f"Resuming from {saved}" in log and "training: 7 samples" in log
    assert len(column(last, "loss")) == 3 and column(last, "eval_loss")
    assert {name.split(".")[0] for name in changed(model, last)} <= {"model", "lm_head"} and changed(
        model, last
    )
    assert read(last, "chat_template.json") == read(tiny_model("qwen2.5-vl"), "chat_template.json")


def test_qwen_vl_finetune(tmp_path):
    recipes.qwen_vl_finetune(tmp_path, video=not CACHE)
    model, out = tiny_model("qwen2.5-vl"), tmp_path / "output/testing_lora"
    example("qwen-vl-finetune", tmp_path, model_id=model, num_train_epochs=2, image_min_pixels=3136)
    assert len(column(out, "loss")) == 2
    assert [read(out, "adapter_config.json")[key] for key in ("r", "lora_alpha", "lora_dropout")] == [
        64,
        64,
        0.05,
    ]
    adapted = {name.split(".")[-3] for name in tensors(out) if "lora_" in name}
    assert adapted == {f"{name}_proj" for name in ("q", "k", "v", "o", "gate", "up", "down")}
    assert not any("visual" in name and "lora_" in name for name in tensors(out))
    flags = {"recipe": "qwen-vl-finetune", "data_path": "data/train.json", "image_folder": "data/images"}
    evaluated = run(TRAIN, "eval", model_id=model, adapter=out, cwd=tmp_path, device=DEVICE, **flags)
    assert math.isfinite(json.loads(evaluated.stdout)["eval_loss"])
    run(TRAIN, "merge", model_name_or_path=model, adapter=out, output_dir=tmp_path / "merged")
    assert any("merger" in name for name in changed(model, tmp_path / "merged"))


@pytest.mark.parametrize("lora", [False, True])
def test_qwen_vl_cls(tmp_path, lora):
    recipes.qwen_vl_cls(tmp_path)
    model, out = tiny_model("qwen2.5-vl"), tmp_path / "output/qwen_cls"
    example("qwen-vl-cls", tmp_path, model_id=model, lora_enable=lora, mlp_head_dim=24)
    assert len(column(out, "eval_f1")) == 3
    assert read(out)["id2label"] == {"0": "A", "1": "B"} and read(out)["mlp_head_hidden_dim"] == 24
    assert [shape for name, (shape, _) in tensors(out).items() if name.endswith("score.weight")] == [[2, 24]]

    where = {"model_id": model, "adapter": out} if lora else {"model_id": out}
    flags = {"recipe": "qwen-vl-cls", "data_path": "data/eval.json", "image_folder": "data/images", **where}
    lines = run(TRAIN, "predict", cwd=tmp_path, device=DEVICE, **flags).stdout.splitlines()
    assert [json.loads(line)["reference"] for line in lines] == ["B", "A", "A"]


def test_olmocr(tmp_path):
    recipes.olmocr(tmp_path)
    secrets = {"aws.secret_access_key": "hidden-1", "wandb.wandb_api_key": "hidden-2"}
    flags = {"model.name_or_path": tiny_model("qwen2-vl"), "hparams.max_steps": 4, **secrets}
    flags |= {"hparams.eval_every_steps": 2, "hparams.log_every_steps": 1}
    done = example("olmocr", tmp_path, **flags)
    (out,) = (tmp_path / "results").iterdir()
    assert sorted(path.name for path in out.glob("checkpoint-*")) == ["checkpoint-2", "checkpoint-4"]
    assert read(out / "best", "adapter_config.json")["r"] == 32 and not list(out.glob("*.safetensors"))
    assert len(column(out, "eval_loss")) == 2
    assert column(out, "learning_rate") == pytest.approx([0, 3e-4, 2.25e-4, 0.75e-4])
    causes = [json.loads(line)["cause"] for line in (out / "skipped.jsonl").read_text().splitlines()]
    assert causes == ['its result\'s finish_reason is not "stop"', "the request has no result"]

    assert "hidden-" not in done.stdout + done.stderr
    assert not any(b"hidden-" in path.read_bytes() for path in out.rglob("*") if path.is_file())
    assert "already finished" in run(TRAIN, "-c", out / "config.yaml", cwd=tmp_path).stderr


@pytest.mark.parametrize("lora", [True, False])
def test_mplug_owl(tmp_path, lora):
    recipes.mplug_owl(tmp_path)
    model, out = tiny_model("mplug-owl"), tmp_path / "output/sft"
    flags = {"use-lora": lora, "train-epochs": 6, "train-iters": 5, "lr-warmup-iters": 2, "eval-iters": 3}
    example("mplug-owl", tmp_path, model_name_or_path=model, lr=1e-2, **flags, **{"min-lr": 1e-3})
    cosine = [0.1 + 0.9 * (1 + math.cos(math.pi * step / 3)) / 2 for step in range(4)]
    assert column(out, "learning_rate") == pytest.approx([1e-2 * share for share in [0.1, 0.55, *cosine]])
    assert len(column(out, "eval_loss")) == 2
    if lora:
        assert {name.split(".")[-3] for name in tensors(out)} == {"q_proj", "v_proj"}
        assert [read(out, "adapter_config.json")[key] for key in ("r", "lora_alpha")] == [8, 32]
    else:
        assert {name.split(".")[0] for name in changed(model, out)} == {
            "query_tokens",
            "abstractor",
            "language_model",
        }
