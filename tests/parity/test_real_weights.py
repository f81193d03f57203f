"""A trained decoder, with the outliers that random weights lack, in float32 and with --fp8.

SmolLM2 is a Llama model, and Llama's decoder is Qwen2's with zero biases. So its weights run in a Qwen2-VL
folder, beside a random tower that no record reaches. `pytest -s` shows the losses.
"""

import json
import math
import os
import re
import shutil
from pathlib import Path
from pydoc_data.topics import topics

import httpx
import huggingface_hub  # before conftest.py hides the user's cache, so that the model is fetched once
import pytest
from support import reference
from support.checkpoints import checkpoint
from support.data import chat, write_records
from support.programs import train

pytestmark = pytest.mark.reference

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"
RECORDS = int(os.environ.get("VLTUNE_REAL_RECORDS", 8))
DECODER_KEYS = [
    *("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads"),
    *("vocab_size", "rms_norm_eps", "rope_theta", "tie_word_embeddings", "bos_token_id", "eos_token_id"),
]
# Qwen's template needs these tokens. They take the ids of some that English text does not have.
RENAMED = {
    "<repo_name>": "<|vision_start|>",
    "<reponame>": "<|vision_end|>",
    "<file_sep>": "<|image_pad|>",
    "<filename>": "<|video_pad|>",
}


@pytest.fixture(scope="module")
def original():
    files = ["config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"]
    try:
        return [Path(huggingface_hub.hf_hub_download(REPOSITORY, file)) for file in files][0].parent
    except (OSError, httpx.HTTPError) as error:
        pytest.skip(f"cannot get {REPOSITORY}: {error}")


def write_tokenizer(original, folder):
    """Without the step that cuts numbers into digits, which vltune does not read. The text has none."""
    text = (original / "tokenizer.json").read_text()
    for old, new in RENAMED.items():
        text = text.replace(json.dumps(old), json.dumps(new))
    content = json.loads(text)
    _, content["pre_tokenizer"] = content["pre_tokenizer"]["pretokenizers"]
    (folder / "tokenizer.json").write_text(json.dumps(content))
    return content["model"]["vocab"]


@pytest.fixture(scope="module")
def model(original, tmp_path_factory):
    import torch
    from safetensors.torch import load_file, save_file

    folder = tmp_path_factory.mktemp("model")
    vocabulary = write_tokenizer(original, folder)
    llama = json.loads((original / "config.json").read_text())
    width, head_size = llama["hidden_size"], llama["hidden_size"] // llama["num_attention_heads"]
    donor = checkpoint(published=True, vision={"hidden_size": width})
    config = json.loads((donor / "config.json").read_text())
    config = {key: config[key] for key in ("model_type", "architectures", "vision_config")}
    config |= {key: llama[key] for key in DECODER_KEYS}
    config["rope_scaling"] = {"type": "mrope", "mrope_section": [head_size // 8, *[head_size * 3 // 16] * 2]}
    config |= {f"{medium}_token_id": vocabulary[f"<|{medium}_pad|>"] for medium in ("image", "video")}
    (folder / "config.json").write_text(json.dumps(config))
    shutil.copy(donor / "chat_template.json", folder)

    tensors = load_file(original / "model.safetensors")
    for name in [name for name in tensors if re.search("[qkv]_proj", name)]:
        tensors[name.replace("weight", "bias")] = torch.zeros(len(tensors[name]), dtype=tensors[name].dtype)
    tensors |= {k: v for k, v in load_file(donor / "model.safetensors").items() if k.startswith("visual.")}
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    yield folder
    shutil.rmtree(folder)


@pytest.fixture(scope="module")
def records():
    """Paragraphs of Python's language reference, which comes with Python."""
    prose = {}
    for topic, text in sorted(topics.items()):
        for paragraph in (" ".join(lines.split()) for lines in text.split("\n\n")):
            if re.fullmatch(r'[A-Z][A-Za-z ,.;:()"“”’-]{250,600}\.', paragraph):
                prose.setdefault(paragraph, topic)
    assert len(prose) >= RECORDS
    chosen = list(prose)[:: len(prose) // RECORDS][:RECORDS]
    system = {"role": "system", "content": "You explain Python."}
    return [
        {"messages": [system, *chat(f"Tell me about {prose[text]}.", text)["messages"]]} for text in chosen
    ]


@pytest.fixture(scope="module")
def data(records, tmp_path_factory):
    return write_records(tmp_path_factory.mktemp("data") / "prose.jsonl", records)


def our_loss(model, data, **flags):
    return json.loads(train("eval", model_name_or_path=model, data_path=data, **flags).stdout)["eval_loss"]


@pytest.fixture(scope="module")
def exact_loss(model, data):
    return our_loss(model, data)


def test_float32_gives_the_loss_of_the_original(original, model, records, data, exact_loss, tmp_path):
    import torch
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(original)
    llama = transformers.LlamaForCausalLM.from_pretrained(original, dtype=torch.float32)
    total = labels = 0
    for record, sample in zip(records, reference.dump(model, data, tmp_path), strict=True):
        ids = tokenizer.apply_chat_template(record["messages"], return_tensors="pt")["input_ids"]
        assert sample["input_ids"].tolist() == ids[0].tolist()
        count = int((sample["labels"] != -100).sum())
        with torch.no_grad():
            total += count * llama(ids, labels=sample["labels"][None], use_cache=False).loss.item()
        labels += count
    print(f"\n{labels} labels: transformers {total / labels:.6f}, vltune {exact_loss:.6f}")
    assert exact_loss == pytest.approx(total / labels, abs=reference.LOSS_TOLERANCE)
    assert exact_loss < 4  # an untrained model has 10.8


def test_fp8_stays_near_float32(model, data, exact_loss):
    loss = our_loss(model, data, fp8=True)
    print(f"\nfloat32 {exact_loss:.6f}, --fp8 {loss:.6f}: {loss / exact_loss - 1:+.2%}")
    assert 1e-5 < abs(loss / exact_loss - 1) < 0.05


@pytest.mark.skipif("VLTUNE_REAL_RECORDS" not in os.environ, reason="slow; set VLTUNE_REAL_RECORDS")
def test_gradients_in_float32_and_fp8(model, records, tmp_path):
    """FP8 is judged over all tensors together. Outliers make a single norm's distance a matter of luck:
    PyTorch's own changes up to fourfold with a slightly different scale."""
    import torch
    from support.rounding import Yardstick

    data = write_records(tmp_path / "four.jsonl", records[:4])
    decoder = reference.train_only(reference.load(model), lambda name: "visual" not in name)
    yardstick = Yardstick(decoder, reference.dump(model, data, tmp_path / "dump"), torch.float32)
    frozen = {"freeze_vision_tower": True, "freeze_merger": True}
    reference.assert_close(reference.our_step(model, data, tmp_path / "exact", **frozen)[1], yardstick.exact)

    rounded = reference.our_step(model, data, tmp_path / "fp8", **frozen, fp8=True)[1]
    pairs = [(rounded[name].flatten(), tensor.flatten()) for name, tensor in yardstick.exact.items()]
    whole = torch.cosine_similarity(*(torch.cat(side).double() for side in zip(*pairs, strict=True)), dim=0)
    worst = min(torch.cosine_similarity(*pair, dim=0) for pair in pairs)
    print(f"\ncosine of the FP8 gradient with the float32 one: {whole:.3f} in all, {worst:.3f} at worst")
    ours, theirs = yardstick.distances(rounded), yardstick.pytorch_distances(fp8=True, repeats=1)
    ratio = math.hypot(*ours.values()) / math.hypot(*theirs.values())
    worst = max(ours[name] / theirs[name] for name in ours)
    print(f"its distance over that of PyTorch's FP8: {ratio:.2f} in all, {worst:.2f} at worst")
    assert ratio < 1.25
