"""A model folder that is damaged, or that cannot be trained faithfully, gets one error before step 1."""

import json
import resource
import shutil
import signal
import struct
import subprocess

import pytest
from support.data import chat, chat_data, write_records
from support.programs import TRAIN, command, prep, train

WEIGHTS = "model.safetensors"
TENSOR = "model.layers.1.mlp.up_proj.weight"


@pytest.fixture(scope="module")
def intact(tmp_path_factory):
    folder = tmp_path_factory.mktemp("intact")
    train("init", preset="qwen2-vl-tiny", output_dir=folder / "model")
    return folder / "model", chat_data(folder, 2)


def edit(name, change):
    def damage(model):
        content = json.loads((model / name).read_text())
        change(content)
        (model / name).write_text(json.dumps(content))

    return damage


def config(**entries):
    return edit("config.json", lambda content: content.update(entries))


def processor(**entries):
    return edit("preprocessor_config.json", lambda content: content.update(entries))


def rewrite(name, change):
    return lambda model: (model / name).write_bytes(change((model / name).read_bytes()))


def header(change):
    def changed(data):
        end = 8 + struct.unpack_from("<Q", data)[0]
        entries = json.loads(data[8:end])
        change(entries)
        text = json.dumps(entries).encode()
        return struct.pack("<Q", len(text)) + text + data[end:]

    return rewrite(WEIGHTS, changed)


def entry(**fields):
    return header(lambda entries: entries[TENSOR].update(fields))


def renamed(name, old=TENSOR):
    return header(lambda entries: entries.update({name: entries.pop(old)}))


def indexed(**more):
    def damage(model):
        (model / WEIGHTS).rename(model / "first.safetensors")
        (model / f"{WEIGHTS}.index.json").write_text(
            json.dumps({"weight_map": {TENSOR: "first.safetensors", **more}})
        )

    return damage


def remove(name):
    return lambda model: (model / name).unlink()


CASES = {
    "no config": (remove("config.json"), "there is no config.json"),
    "cut config": (rewrite("config.json", lambda data: data[:200]), "config.json:", "malformed JSON"),
    "unknown type": (config(model_type="llava"), "config.json: model_type is llava", "qwen2_5_vl, qwen3_vl"),
    "another type": (config(model_type="gemma3"), "model_type is gemma3; supported are"),
    "yarn": (config(rope_scaling={"type": "yarn"}), "rope_scaling has the type yarn"),
    "sections": (config(rope_scaling={"mrope_section": [1, 2, 3]}), "add up to 32"),
    "windows": (config(use_sliding_window=True, max_window_layers=1), "sliding windows"),
    "dropout": (config(attention_dropout=0.1), "attention_dropout is not supported"),
    "quantised": (config(quantization_config={"quant_method": "awq"}), "use the original model with --bits"),
    "no heads": (config(num_attention_heads=0), "num_attention_heads must be a whole number"),
    "odd groups": (config(num_key_value_heads=3), "does not divide the 2 heads"),
    "text as size": (config(hidden_size="128"), "hidden_size must be a whole number"),
    "token outside": (config(image_token_id=5000), "image_token_id is 5000"),
    "other patches": (processor(patch_size=16), "preprocessor_config.json: patch_size is 16"),
    "crossed limits": (processor(min_pixels=9000, max_pixels=4000), "above max_pixels"),
    "no deviation": (processor(image_std=[0, 0, 0]), "image_std must be"),
    "no tokenizer": (remove("tokenizer.json"), "there is no tokenizer.json"),
    "bad merge": (
        edit("tokenizer.json", lambda c: c["model"]["merges"].append("a 中")),
        "tokenizer.json: merge 736",
    ),
    "unigram": (edit("tokenizer.json", lambda c: c["model"].update(type="Unigram")), "it must be BPE"),
    "no weights": (remove(WEIGHTS), "there is no model.safetensors"),
    "pickle": (lambda model: (model / WEIGHTS).rename(model / "pytorch_model.bin"), "vltune-convert-pickle"),
    "empty weights": (rewrite(WEIGHTS, lambda data: b""), f"{WEIGHTS}: the file is cut off"),
    "cut header": (rewrite(WEIGHTS, lambda data: data[:100]), "cut off inside its header"),
    "cut weights": (rewrite(WEIGHTS, lambda data: data[:-9]), f"{WEIGHTS}: tensor ", "cut off 9 bytes"),
    "stray bytes": (rewrite(WEIGHTS, lambda data: data + b"abc"), "3 stray bytes"),
    "pointer": (
        rewrite(WEIGHTS, lambda data: b"version https://git-lfs.github.com/spec/v1\n"),
        "git lfs pull",
    ),
    "web page": (rewrite(WEIGHTS, lambda data: b"<!DOCTYPE html>"), "not a safetensors file"),
    "transposed": (entry(shape=[128, 384]), f"{WEIGHTS}: tensor {TENSOR}", "[128, 384]", "needs [384, 128]"),
    "huge shape": (entry(shape=[1 << 40, 1 << 40]), TENSOR, "impossible size"),
    "wrong bytes": (entry(dtype="BF16"), TENSOR, "its shape and type need 98304"),
    "integers": (entry(dtype="I32"), TENSOR, "its type is I32"),
    "overlap": (entry(data_offsets=[0, 384 * 128 * 4]), "it overlaps another"),
    "foreign tensor": (renamed("model.extra.weight"), "tensor model.extra.weight", "no place for it"),
    "missing tensor": (config(tie_word_embeddings=False), "tensor lm_head.weight is missing"),
    "more layers": (config(num_hidden_layers=1), "tensor model.layers.1.", "no place for it"),
    "missing shard": (indexed(other="second.safetensors"), "second.safetensors: cannot open"),
    "wrong index": (indexed(other="first.safetensors"), "tensor other: it is not in first.safetensors"),
}


@pytest.mark.parametrize("case", CASES)
def test_the_error_names_the_file_and_the_cause(case, intact, tmp_path):
    damage, *phrases = CASES[case]
    model = shutil.copytree(intact[0], tmp_path / "model")
    damage(model)
    said = train(model_name_or_path=model, data_path=intact[1], output_dir=tmp_path / "out", status=1).stderr
    errors = [line for line in said.splitlines() if line.startswith("error")]
    assert len(errors) == 1, said
    assert all(phrase in errors[0] for phrase in [str(model), *phrases]), said
    assert not list(tmp_path.glob("out/**/*.safetensors*"))


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (
            edit("tokenizer.json", lambda c: c["model"]["vocab"].pop("~")),
            "tokenizer.json has no token for the byte 0x7e",
        ),
        (
            edit("tokenizer.json", lambda c: c["added_tokens"].append({"id": 1024, "content": "~~"})),
            "the id 1024, but config.json's vocab_size is 1024",
        ),
    ],
)
def test_text_that_the_model_cannot_take_is_found_before_step_1(damage, cause, intact, tmp_path):
    model = shutil.copytree(intact[0], tmp_path / "model")
    damage(model)
    data = write_records(tmp_path / "a.jsonl", [chat("Hi", "Ho"), chat("Hi", "~~")])
    said = train(model_name_or_path=model, data_path=data, output_dir=tmp_path / "out", status=1).stderr
    assert "a.jsonl:2" in said and cause in said
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("name", "advice"), [("a.pth", "vltune-convert-pickle"), (WEIGHTS, "model's folder")]
)
def test_a_file_in_place_of_the_folder(name, advice, intact, tmp_path):
    (tmp_path / name).touch()
    flags = {"model_name_or_path": name, "data_path": intact[1], "output_dir": "out"}
    assert advice in train(cwd=tmp_path, status=1, **flags).stderr


def test_unused_token_ids_may_lie_outside_a_small_vocabulary(intact, tmp_path):
    """transformers writes these defaults whatever the vocabulary."""
    model = shutil.copytree(intact[0], tmp_path / "model")
    config(video_token_id=151656, vision_end_token_id=151653, bos_token_id=151643, eos_token_id=151645)(model)
    assert "error" not in prep("check", model_name_or_path=model, data_path=intact[1]).stderr


def test_init_replaces_only_random_weights(intact, tmp_path):
    model = shutil.copytree(intact[0], tmp_path / "model")
    (model / "notes.txt").write_text("mine")
    train("init", preset="mplug-owl-tiny", output_dir=model)
    files = {path.name for path in model.iterdir()}
    assert files == {"config.json", WEIGHTS, "tokenizer.model", "tokenizer_config.json", "notes.txt"}
    edit("config.json", lambda content: content.pop("vltune_preset"))(model)
    assert (
        "there is a model here already"
        in train("init", preset="qwen2-vl-tiny", output_dir=model, status=1).stderr
    )
    assert "qwen2.5-vl-3b" in train("init", preset="qwen9", output_dir=tmp_path / "new", status=2).stderr


def test_a_write_that_fails_changes_nothing(intact, tmp_path):
    def limit_file_size():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))

    model = shutil.copytree(intact[0], tmp_path / "model")
    before = {path: path.read_bytes() for path in model.iterdir()}
    for folder in (model, tmp_path / "new"):
        line = command(TRAIN, "init", preset="qwen3-vl-tiny", output_dir=folder)
        done = subprocess.run(line, preexec_fn=limit_file_size, capture_output=True, text=True)
        assert done.returncode == 1 and f"{WEIGHTS}: cannot write" in done.stderr
    assert list(tmp_path.iterdir()) == [model]
    assert {path: path.read_bytes() for path in model.iterdir()} == before
