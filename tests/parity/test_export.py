"""What vltune writes loads in transformers and peft, and what they write loads here."""

import json
import os
import pickle
import runpy
import shutil
import sys

import pytest
from support.checkpoints import FAMILIES, SPARE_ROWS, checkpoint
from support.data import chat, chat_data, class_data, write_records
from support.inspecting import dumped
from support.programs import ROOT, prep, train

pytestmark = pytest.mark.reference

EMBEDDING = "model.language_model.embed_tokens.weight"


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return chat_data(tmp_path_factory.mktemp("data"), 4)


def tune(model, data, output, **flags):
    defaults = dict(max_steps=2, per_device_train_batch_size=4, learning_rate=1e-2, save_strategy="no")
    done = train(model_name_or_path=model, data_path=data, output_dir=output, **{**defaults, **flags})
    return done.stdout + done.stderr


def merge(model, adapter, output, **flags):
    return train("merge", model_name_or_path=model, adapter=adapter, output_dir=output, **flags).stderr


def load(folder):
    """In transformers, with no missing or unexpected key."""
    from transformers import AutoModelForImageTextToText

    model, report = AutoModelForImageTextToText.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    return model.eval()


def adapted(model, adapter):
    """In peft, with every tensor of the file in use."""
    from peft import PeftConfig, PeftModel

    wrapped = PeftModel(model, PeftConfig.from_pretrained(adapter))
    report = wrapped.load_adapter(adapter, "default")
    assert not report.unexpected_keys and not report.missing_keys, report
    return wrapped.eval()


def stored(folder):
    from safetensors.torch import load_file

    return {name: tensor for path in folder.glob("*.safetensors") for name, tensor in load_file(path).items()}


def layout(folder):
    from safetensors.torch import load_file

    files = {path.name: load_file(path) for path in folder.glob("*.safetensors")}
    return {(file, name, t.dtype, t.shape) for file, tensors in files.items() for name, t in tensors.items()}


def read(folder, name):
    return json.loads((folder / name).read_text())


def logits(model, folder, text="Who?"):
    """Of a picture and a question, prepared by the folder's own processor."""
    import torch
    from PIL import Image
    from transformers import AutoProcessor

    processor = AutoProcessor.from_pretrained(folder)
    turn = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": text}]}
    picture = Image.radial_gradient("L").resize((96, 64)).convert("RGB")
    inputs = processor(text=processor.apply_chat_template([turn]), images=[picture], return_tensors="pt")
    with torch.no_grad():
        return model(**inputs).logits


def distance(one, other):
    return float((one - other).norm() / other.norm())


@pytest.mark.parametrize("family", FAMILIES)
def test_init_writes_what_transformers_loads(family, tmp_path):
    from transformers import AutoTokenizer

    train("init", preset=f"{family}-tiny", output_dir=tmp_path / "model", decoder_layers=3, tower_layers=4)
    model = load(tmp_path / "model")
    assert (len(model.model.language_model.layers), len(model.model.visual.blocks)) == (3, 4)
    assert logits(model, tmp_path / "model").isfinite().all()
    tensors = stored(tmp_path / "model")
    assert ("visual.merger.mlp.0.weight" in tensors) == (family != "qwen3-vl")
    assert model.state_dict()[EMBEDDING].std().item() == pytest.approx(0.02, rel=0.02)

    turns = chat("What is thé colour?", "It's red, 100%.")
    flags = dict(data_path=write_records(tmp_path / "one.jsonl", [turns]), output_dir=tmp_path / "dump")
    prep("dump", model_name_or_path=tmp_path / "model", **flags)
    expected = AutoTokenizer.from_pretrained(tmp_path / "model").apply_chat_template(turns["messages"])
    assert stored(tmp_path / "dump")["input_ids"].tolist() == expected["input_ids"]


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("qwen2-vl", dict(published=True, sharded=True, tied=True, dtype="bfloat16")),
        ("qwen2.5-vl", dict()),
        ("qwen3-vl", dict(published=True, dtype="float16")),
    ],
)
def test_the_output_keeps_the_layout_and_stands_alone(family, options, data, tmp_path):
    from transformers import AutoProcessor

    source = checkpoint(family, **options)
    tune(source, data, tmp_path, freeze_vision_tower=True, min_pixels=2048, max_pixels=9000)
    assert layout(tmp_path) == layout(source)
    assert read(tmp_path, "config.json") == read(source, "config.json")
    assert {path.name for path in source.iterdir()} <= {path.name for path in tmp_path.iterdir()}
    before, after = load(source).state_dict(), load(tmp_path).state_dict()
    for name in before:
        assert before[name].equal(after[name]) == (".visual." in name and "merger" not in name), name
    assert after["lm_head.weight"].equal(after[EMBEDDING]) == options.get("tied", False)
    processor = AutoProcessor.from_pretrained(tmp_path)
    size = processor.image_processor.size
    assert (size["shortest_edge"], size["longest_edge"]) == (2048, 9000)
    assert processor.chat_template == AutoProcessor.from_pretrained(source).chat_template


@pytest.mark.parametrize("count", [2, SPARE_ROWS + 2])
def test_added_tokens_start_as_the_mean_row(count, data, tmp_path):
    from transformers import AutoTokenizer

    source = checkpoint("qwen2.5-vl")
    tokens = [f"<|new{number}|>" for number in range(count)]
    tune(source, data, tmp_path, additional_special_tokens=tokens, learning_rate=0)
    first = len(AutoTokenizer.from_pretrained(source))
    ids = AutoTokenizer.from_pretrained(tmp_path).encode("".join(tokens))
    assert ids == list(range(first, first + count))
    before, after = load(source).state_dict(), load(tmp_path).state_dict()
    for name in (EMBEDDING, "lm_head.weight"):
        assert len(after[name]) == first + max(count, SPARE_ROWS)
        assert after[name][:first].equal(before[name][:first])
        assert after[name][first + count :].equal(before[name][first + count :])
        assert (after[name][ids] - before[name][:first].mean(0)).abs().max() < 1e-7


def test_new_tokens_follow_those_that_only_the_tokenizer_config_lists(data, tmp_path):
    from tokenizers import Tokenizer
    from transformers import AutoTokenizer

    model = shutil.copytree(checkpoint("qwen2.5-vl"), tmp_path / "model")
    listed = {str(token.pop("id")): token for token in read(model, "tokenizer.json")["added_tokens"]}
    first = max(map(int, listed)) + 1
    listed[str(first)] = {**listed[str(first - 1)], "content": "<tool_call>", "special": False}
    config = {**read(model, "tokenizer_config.json"), "added_tokens_decoder": listed}
    (model / "tokenizer_config.json").write_text(json.dumps(config))
    tune(model, data, tmp_path / "out", additional_special_tokens=["<|new|>"])
    text, expected = "<tool_call><|new|>", [first, first + 1]
    assert AutoTokenizer.from_pretrained(tmp_path / "out").encode(text) == expected
    assert Tokenizer.from_file(str(tmp_path / "out/tokenizer.json")).encode(text).ids == expected


def test_new_tokens_join_a_tokenizer_of_vocabulary_and_merges(data, tmp_path):
    from transformers import AutoTokenizer

    model = shutil.copytree(checkpoint("qwen2.5-vl"), tmp_path / "model")
    whole = read(model, "tokenizer.json")
    (model / "tokenizer.json").unlink()
    (model / "vocab.json").write_text(json.dumps(whole["model"]["vocab"]))
    (model / "merges.txt").write_text("\n".join(["#version: 0.2", *map(" ".join, whole["model"]["merges"])]))
    added = {token["content"]: token["id"] for token in whole["added_tokens"]}
    (model / "added_tokens.json").write_text(json.dumps(added))
    tune(model, data, tmp_path / "out", additional_special_tokens=["<|new|>"], lora_enable=True)
    expected = [added["<|image_pad|>"], max(added.values()) + 1]
    assert AutoTokenizer.from_pretrained(tmp_path / "out").encode("<|image_pad|><|new|>") == expected
    records = write_records(tmp_path / "new.jsonl", [chat("Hi", "<|new|>")])
    dump = dumped(records, model_name_or_path=model, adapter=tmp_path / "out")
    assert expected[1] in dump[0]["labels"]


def test_a_tied_table_stored_twice_must_agree(data, tmp_path):
    from safetensors.torch import save_file

    model = shutil.copytree(checkpoint("qwen2-vl", tied=True), tmp_path / "model")
    tensors = stored(model)
    save_file({**tensors, "lm_head.weight": tensors[EMBEDDING].clone()}, model / "model.safetensors")
    tune(model, data, tmp_path / "out")
    assert set(stored(tmp_path / "out")) == set(tensors)
    save_file({**tensors, "lm_head.weight": tensors[EMBEDDING] * 2}, model / "model.safetensors")
    assert "set tie_word_embeddings to false" in tune(model, data, tmp_path / "refused", status=1)


@pytest.mark.parametrize("family", ["qwen2-vl", "qwen3-vl"])
@pytest.mark.parametrize("head_factor", [None, 1, 2], ids=["no head", "a copy", "another head"])
def test_a_tie_that_only_text_config_states(family, head_factor, data, tmp_path):
    from safetensors.torch import save_file

    model = shutil.copytree(checkpoint(family, tied=True), tmp_path / "model")
    config = json.loads((model / "config.json").read_text())
    del config["tie_word_embeddings"]
    config["text_config"]["tie_word_embeddings"] = True
    (model / "config.json").write_text(json.dumps(config))
    if head_factor:
        tensors = stored(model)
        save_file(
            {**tensors, "lm_head.weight": tensors[EMBEDDING] * head_factor}, model / "model.safetensors"
        )

    def is_tied(loaded):
        return loaded.lm_head.weight is loaded.get_input_embeddings().weight

    tune(model, data, tmp_path / "out", max_steps=1, learning_rate=0)
    # Without a head, transformers 5.17 would give this Qwen3-VL a random one.
    ours, theirs = load(tmp_path / "out"), load(model if head_factor else checkpoint(family, tied=True))
    assert is_tied(ours) == is_tied(theirs)
    assert ours.lm_head.weight.equal(theirs.lm_head.weight)


@pytest.mark.parametrize(
    ("family", "tied", "flags"),
    [
        ("qwen2-vl", True, dict()),
        ("qwen2-vl", True, dict(lora_target_modules=["embed_tokens", "v_proj"])),
        ("qwen2-vl", False, dict(lora_target_modules=["patch_embed.proj", "v_proj"])),
        ("qwen2.5-vl", False, dict(vision_lora=True, lora_bias="all", lora_alpha=5.5)),
        (
            "qwen3-vl",
            False,
            dict(freeze_merger=False, unfreeze_topk_vision=1, lora_target_modules=["lm_head"]),
        ),
    ],
)
def test_an_adapter_loads_in_peft_and_merges_to_its_logits(family, tied, flags, data, tmp_path):
    source, adapter, merged = checkpoint(family, tied=tied), tmp_path / "adapter", tmp_path / "merged"
    said = tune(source, data, adapter, lora_enable=True, lora_rank=3, max_pixels=9000, **flags)
    assert ("merge" in said.replace("merger", "").replace(str(tmp_path), "")) == bool(flags)
    expected = logits(adapted(load(source), adapter), adapter)
    assert distance(logits(load(source), adapter), expected) > 0.01
    assert "unquantised weights" in merge(source, adapter, merged)
    assert distance(logits(load(merged), merged), expected) < 1e-5
    assert ("lm_head.weight" in stored(merged)) == (not tied or bool(flags))
    assert read(merged, "processor_config.json")["image_processor"]["size"]["longest_edge"] == 9000


@pytest.mark.parametrize(("tied", "count"), [(True, 2), (False, SPARE_ROWS + 1)])
def test_tokens_added_under_lora_survive_merging(tied, count, tmp_path):
    from transformers import AutoTokenizer

    source, adapter, merged = checkpoint("qwen2-vl", tied=tied), tmp_path / "adapter", tmp_path / "merged"
    tokens = [f"<|new{number}|>" for number in range(count)]
    records = write_records(tmp_path / "new.jsonl", [chat(f"Say {tokens[0]}", tokens[-1] + tokens[0])] * 4)
    tune(source, records, adapter, lora_enable=True, additional_special_tokens=tokens)
    merge(source, adapter, merged)
    prep("dump", model_name_or_path=source, adapter=adapter, data_path=records, output_dir=tmp_path / "dump")
    base, model = load(source), load(merged)
    first = base.config.text_config.vocab_size - SPARE_ROWS
    assert AutoTokenizer.from_pretrained(merged).encode(tokens[0]) == [first]
    assert first in stored(tmp_path / "dump")["labels"]
    for name in (EMBEDDING, "lm_head.weight"):
        assert distance(model.state_dict()[name][first], base.state_dict()[name][:first].mean(0)) > 0.1
    base.resize_token_embeddings(first + max(count, SPARE_ROWS), mean_resizing=False)
    assert (
        distance(logits(model, merged, tokens[0]), logits(adapted(base, adapter), adapter, tokens[0])) < 1e-5
    )


@pytest.fixture
def foreign(tmp_path):
    """A model, an adapter that peft wrote for it, and their logits."""
    import torch
    from peft import LoraConfig, get_peft_model

    source = checkpoint("qwen2.5-vl")
    targets = r".*(q_proj|down_proj|qkv|embed_tokens)"
    config = LoraConfig(
        r=5, lora_alpha=3, target_modules=targets, modules_to_save=["merger"], use_rslora=True
    )
    model = get_peft_model(load(source), config).eval()
    generator = torch.Generator().manual_seed(0)
    for tensor in model.parameters():
        if tensor.requires_grad:
            tensor.data += 0.05 * torch.randn(tensor.shape, generator=generator)
    model.save_pretrained(tmp_path / "foreign", save_embedding_layers=True)
    return source, tmp_path / "foreign", logits(model, source)


def rewrite_adapter(adapter, rename):
    from safetensors.torch import save_file

    tensors = {rename(name): tensor.clone() for name, tensor in stored(adapter).items() if rename(name)}
    save_file(tensors, adapter / "adapter_model.safetensors")


def test_adapters_from_peft_load_under_old_and_new_names(foreign, data, tmp_path):
    source, adapter, expected = foreign
    merge(source, adapter, tmp_path / "new")
    assert distance(logits(load(tmp_path / "new"), source), expected) < 1e-5
    rewrite_adapter(
        adapter, lambda name: name.replace("model.language_model", "model").replace("model.visual", "visual")
    )
    tune(source, data, tmp_path / "again", adapter=adapter, learning_rate=0)
    assert distance(logits(adapted(load(source), tmp_path / "again"), source), expected) < 1e-5


@pytest.mark.parametrize("module", ["embed_tokens", "lm_head"])
def test_a_copy_that_peft_trained_unties_the_table(module, data, tmp_path):
    from peft import LoraConfig, get_peft_model

    source, adapter = checkpoint("qwen2-vl", tied=True), tmp_path / "adapter"
    model = get_peft_model(
        load(source), LoraConfig(target_modules=["q_proj"], modules_to_save=[module])
    ).eval()
    for name, tensor in model.named_parameters():
        if "modules_to_save" in name:
            tensor.data = tensor.data.flip(1)
    model.save_pretrained(adapter, save_embedding_layers=False)
    tune(source, data, tmp_path / "again", adapter=adapter, learning_rate=0)
    assert "no longer tied" in merge(source, tmp_path / "again", tmp_path / "merged")
    assert distance(logits(load(tmp_path / "merged"), source), logits(model, source)) < 1e-5


def test_an_adapter_that_does_not_fit_is_refused(foreign, tmp_path):
    source, adapter, _ = foreign
    output = tmp_path / "merged"
    assert "--lora_rank is 4, but the adapter" in merge(source, adapter, output, lora_rank=4, status=2)
    assert "give it as --adapter" in merge(adapter, adapter, output, status=1)
    assert "its own input" in merge(source, adapter, adapter, status=2)
    rewrite_adapter(adapter, lambda name: None if "layers.1.self_attn.q_proj.lora_B" in name else name)
    assert "layers.1.self_attn.q_proj.lora_B.weight is missing" in merge(source, adapter, output, status=1)
    rewrite_adapter(adapter, lambda name: name.replace("merger.ln_q", "projector"))
    assert "projector" in merge(source, adapter, output, status=1)
    (adapter / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "use_dora": True}))
    assert "adapter_config.json: use_dora is set" in merge(source, adapter, output, status=1)
    assert not output.exists()


def convert(monkeypatch, *arguments):
    monkeypatch.setattr(sys, "argv", ["convert_pickle.py", *map(str, arguments)])
    runpy.run_path(str(ROOT / "scripts/convert_pickle.py"), run_name="__main__")


def test_a_classifier_keeps_its_head_through_adapter_pickle_and_merge(monkeypatch, tmp_path):
    import torch

    source, adapter = checkpoint("qwen2-vl", published=True), tmp_path / "adapter"
    flags = dict(task="classify", mlp_head_dim=11, mlp_head_dropout=0.25, lora_enable=True)
    tune(source, class_data(tmp_path), adapter, **flags)
    head = {name: tensor.clone() for name, tensor in stored(adapter).items() if "lora_" not in name}
    torch.save(head, adapter / "non_lora_state_dict.bin")
    rewrite_adapter(adapter, lambda name: None if name in head else name)
    assert "vltune-convert-pickle" in merge(source, adapter, tmp_path / "merged", status=1)
    convert(monkeypatch, adapter, tmp_path / "converted")
    merge(source, tmp_path / "converted", tmp_path / "merged")

    merged, config = stored(tmp_path / "merged"), read(tmp_path / "merged", "config.json")
    assert set(merged) == set(stored(source)) - {"lm_head.weight"} | {
        "score.weight",
        "bridge.0.weight",
        "bridge.0.bias",
    }
    assert all(merged[name.removeprefix("base_model.model.")].equal(tensor) for name, tensor in head.items())
    assert config["architectures"] == ["Qwen2VLForSequenceClassification"]
    assert list(config["id2label"].values()) == ["blue", "green", "red"]
    assert (config["mlp_head_hidden_dim"], config["mlp_head_dropout"]) == (11, 0.25)
    assert config["pad_token_id"] == config["bos_token_id"]


@pytest.fixture
def owl(tmp_path):
    train("init", preset="mplug-owl-tiny", output_dir=tmp_path / "owl")
    return tmp_path / "owl"


def assert_same_tensors(one, other):
    assert one.keys() == other.keys()
    assert all(one[name].equal(other[name]) for name in one)


def test_mplug_owl_converts_from_its_hugging_face_layout(owl, monkeypatch, tmp_path):
    import sentencepiece
    import torch

    pieces = sentencepiece.SentencePieceProcessor(str(owl / "tokenizer.model"))
    assert pieces.encode("ab é", out_type=str) == ["▁ab", "▁", "<0xC3>", "<0xA9>"] and len(pieces) == 1024
    tensors, config = {name: t.clone() for name, t in stored(owl).items()}, read(owl, "config.json")
    torch.save({**tensors, "language_model.rotary_emb.inv_freq": torch.ones(3)}, owl / "pytorch_model.bin")
    (owl / "model.safetensors").unlink()
    wrong = {**config["visual_abstractor_config"], "intermediate_size": 4096}
    (owl / "config.json").write_text(json.dumps({**config, "visual_abstractor_config": wrong}))
    convert(monkeypatch, owl, tmp_path / "converted")
    assert_same_tensors(stored(tmp_path / "converted"), tensors)
    assert read(tmp_path / "converted", "config.json") == config


def as_first_release(tensors, heads):
    old = {}
    for name, tensor in tensors.items():
        if "query_key_value" in name:
            rows = tensor.unflatten(0, (heads, 3, -1))
            old |= {
                name.replace("query_key_value", f"{p}_proj"): rows[:, i].flatten(0, 1)
                for i, p in enumerate("qkv")
            }
        elif name.startswith("vision_model"):
            name = name.replace("input_layernorm", "layer_norm1").replace(
                "post_attention_layernorm", "layer_norm2"
            )
            name = name.replace("dense", "out_proj").replace("embeddings.pre_", "pre_")
            name = name.replace("cls_token", "class_embedding").replace("patch_embed", "patch_embedding")
            old[name] = tensor.flatten(1) if tensor.ndim == 4 else tensor.squeeze()
        else:
            old[name] = tensor
    return old


def test_mplug_owl_converts_from_its_first_release(owl, data, monkeypatch, tmp_path):
    import torch

    tensors = stored(owl)
    for name in (
        f"abstractor.encoder.layers.{n}.crossattention.attention.bias_{p}" for n in (0, 1) for p in "kv"
    ):
        tensors[name] = torch.randn(1, 1, 128)
    module, a, b = "language_model.model.layers.0.self_attn.q_proj", torch.randn(8, 128), torch.randn(128, 8)
    old = {
        **as_first_release(tensors, 4),
        f"{module}.lora_A.default.weight": a,
        f"{module}.lora_B.default.weight": b,
    }
    torch.save({f"base_model.model.{name}": tensor for name, tensor in old.items()}, tmp_path / "tuned.pth")
    options = ["--tokenizer", owl / "tokenizer.model", "--heads", 4, "--decoder_heads", 2]
    convert(monkeypatch, tmp_path / "tuned.pth", tmp_path / "converted", *options)
    tensors[f"{module}.weight"] = tensors[f"{module}.weight"] + 32 / 8 * b @ a
    assert_same_tensors(stored(tmp_path / "converted"), tensors)
    tune(tmp_path / "converted", data, tmp_path / "out")
    assert layout(tmp_path / "out") == layout(tmp_path / "converted")


def test_the_converter_runs_no_code_from_a_pickle(monkeypatch, tmp_path):
    class Call:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    (tmp_path / "pytorch_model.bin").write_bytes(pickle.dumps(Call(), protocol=2))
    with pytest.raises(SystemExit, match="not plain tensors"):
        convert(monkeypatch, tmp_path, tmp_path / "out")
    assert [path.name for path in tmp_path.iterdir()] == ["pytorch_model.bin"]
