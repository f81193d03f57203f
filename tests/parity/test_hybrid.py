"""Qwen3.5 and the mixtures of experts, against transformers. Its DeltaNet knows no boundaries between
samples, so it always gets one at a time."""

import functools
import json
import shutil

import pytest
from support import reference
from support.checkpoints import HYBRIDS, checkpoint
from support.data import chat, chat_data, picture, write_records
from support.inspecting import tiny_model
from support.jinja import CHATS, trl_templates
from support.programs import train
from support.reference import assert_close, assert_same_step, our_step
from support.templates import tokenizer_of

pytestmark = [pytest.mark.reference, pytest.mark.filterwarnings("ignore::UserWarning")]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """Pictures, two turns, text alone, and a video."""
    path = chat_data(tmp_path_factory.mktemp("data"), count=5)
    video = chat("<video>What happens?", "Nothing.", videos=[["train-pictures/0.jpg"] * 4])
    return write_records(path, [*path.read_text().splitlines()[2:], video])


@pytest.fixture(scope="module")
def samples(data, tmp_path_factory):
    return functools.cache(
        lambda family: reference.dump(checkpoint(family), data, tmp_path_factory.mktemp("dump"))
    )


@pytest.mark.parametrize("family", HYBRIDS)
def test_every_gradient_at_every_degree_of_recomputation(family, data, samples, tmp_path):
    ours = our_step(checkpoint(family), data, tmp_path / "0", recomputation=0)
    assert_same_step(ours, reference.load(checkpoint(family)), samples(family))
    for degree in range(1, 5):
        loss, gradients = our_step(checkpoint(family), data, tmp_path / str(degree), recomputation=degree)
        assert loss == ours[0]
        assert_close(gradients, ours[1], tolerance=0)


@pytest.mark.parametrize("family", HYBRIDS)
def test_lengths_around_a_chunk_and_far_beyond_in_one_pack(family, tmp_path):
    def digits(count):
        return chat("Hi", ("0123456789" * 300)[:count])

    folder, lengths = checkpoint(family), [63, 64, 65, 2100]
    shortest = reference.dump(folder, write_records(tmp_path / "one.jsonl", [digits(1)]), tmp_path / "one")[0]
    records = [digits(length - len(shortest["input_ids"]) + 1) for length in lengths]
    data = write_records(tmp_path / "digits.jsonl", records)
    samples = reference.dump(folder, data, tmp_path / "dump")
    assert [len(sample["input_ids"]) for sample in samples] == lengths
    ours = our_step(folder, data, tmp_path / "out", pack_tokens=sum(lengths))
    assert_same_step(ours, reference.load(folder), samples)


@pytest.mark.parametrize("family", HYBRIDS)
def test_a_sample_of_one_token_is_answered_as_in_transformers(family, tmp_path):
    """It has no label, so its logits are compared. The template leaves a prompt its one token."""
    from safetensors.torch import load_file

    folder, template = checkpoint(family), tmp_path / "bare.jinja"
    template.write_text("{% for m in messages %}{{ m.content + '' }}{% endfor %}")
    data = write_records(tmp_path / "a.jsonl", [chat(text) for text in ("7", "123", "4")])
    flags = dict(chat_template=template, max_new_tokens=1, dump_logits=tmp_path / "logits")
    train("predict", model_name_or_path=folder, data_path=data, **flags)
    model, tokenizer = reference.load(folder), tokenizer_of(folder)
    for record, text in enumerate(("7", "123", "4")):
        ids = model.lm_head.weight.new_tensor([tokenizer.encode(text).ids]).long()
        assert ids.shape == (1, len(text))
        ours = load_file(tmp_path / f"logits/{record}-0.safetensors")
        assert_close({"logits": ours["logits"]}, {"logits": model(input_ids=ids).logits[0, -1:]}, 1e-4)


def test_parts_of_a_layer_train_alone(data, samples, tmp_path):
    parts = ["A_log", "conv1d", "in_proj_b", "mlp.gate", "experts.down_proj", "shared_expert_gate"]
    folder, frozen = (
        checkpoint("qwen3.5-moe"),
        dict(freeze_llm=True, freeze_vision_tower=True, freeze_merger=True),
    )
    model = reference.train_only(
        reference.load(folder), lambda name: name.removesuffix(".weight").endswith(tuple(parts))
    )
    ours = our_step(folder, data, tmp_path / "out", modules_to_save=",".join(parts), **frozen)
    assert_same_step(ours, model, samples("qwen3.5-moe"))


@pytest.mark.parametrize("family", ["qwen3.5-moe", "qwen3-vl-moe"])
def test_the_balance_loss_is_each_samples_own(family, data, samples, tmp_path):
    """A sample's balance loss weighs as much as its labels do."""
    model, factor = reference.load(checkpoint(family)), 0.7
    counts = [int((sample["labels"] != -100).sum()) for sample in samples(family)]
    total = reference.backward(model, samples(family))
    for sample, count in zip(samples(family), counts, strict=True):
        loss = model(**reference.inputs(model, sample), output_router_logits=True, use_cache=False).aux_loss
        (factor * loss * count / sum(counts)).backward()
        total += factor * loss.item() * count / sum(counts)

    longest = max(len(sample["input_ids"]) for sample in samples(family))
    for name, flags in {"packed": {}, "apart": dict(pack_tokens=longest, recomputation=4)}.items():
        loss, gradients = our_step(
            checkpoint(family), data, tmp_path / name, router_aux_loss_coef=factor, **flags
        )
        assert loss == pytest.approx(total, abs=reference.LOSS_TOLERANCE)
        assert_close(gradients, reference.gradients(model))


def test_a_balance_loss_without_experts_is_refused(data, tmp_path):
    flags = dict(model_name_or_path=tiny_model("qwen3.5"), data_path=data, output_dir=tmp_path, status=2)
    assert "has no experts" in train(router_aux_loss_coef=0.01, **flags).stderr


@pytest.mark.parametrize("family", HYBRIDS)
def test_greedy_answers(family, data, samples):
    """All prompts are answered together, and then in a batch that they join in turn."""
    import transformers

    folder = checkpoint(family)
    model, tokenizer = reference.load(folder), transformers.AutoTokenizer.from_pretrained(folder)
    expected = []
    for sample in samples(family):
        ids = sample["input_ids"][None, : int((sample["labels"] == -100).nonzero()[-1]) + 1]
        media = {name: x for name, x in sample.items() if name.startswith("pixel") or name.endswith("thw")}
        kinds = (ids == model.config.image_token_id) + 2 * (ids == model.config.video_token_id)
        answer = model.generate(input_ids=ids, mm_token_type_ids=kinds.int(), **media, max_new_tokens=7)
        expected.append(tokenizer.decode(answer[0, ids.shape[1] :]).removesuffix("<|im_end|>"))
    for most in (None, 2):
        done = train(
            "predict", model_name_or_path=folder, data_path=data, max_new_tokens=7, max_num_seqs=most
        )
        assert [json.loads(line)["prediction"] for line in done.stdout.splitlines()] == expected


def test_a_prompt_of_one_token_starts_from_an_empty_state(tmp_path):
    """It gets the slot of the longer prompt before it, and no pass over prompts."""
    import torch
    import transformers

    folder, template = checkpoint("qwen3.5"), tmp_path / "plain.jinja"
    template.write_text(
        "{% for turn in messages %}"
        "{{ turn.content if turn.content is string else turn.content[0].text }}"
        "{{ '<|im_end|>' if turn.role == 'assistant' }}"
        "{% endfor %}"
    )
    texts = ["7 8 9 10", "7", "78"]
    data = write_records(tmp_path / "a.jsonl", map(chat, texts))
    flags = dict(chat_template=template, max_new_tokens=3, max_num_seqs=1, logprobs=True)
    lines = train("predict", model_name_or_path=folder, data_path=data, **flags).stdout.splitlines()
    model, tokenizer = reference.load(folder), transformers.AutoTokenizer.from_pretrained(folder)
    assert len(tokenizer.encode("7")) == 1
    for text, line in zip(texts, map(json.loads, lines), strict=True):
        ids = line["token_ids"]
        logits = model(input_ids=torch.tensor([tokenizer.encode(text) + ids[:-1]])).logits[0, -len(ids) :]
        expected = logits.log_softmax(-1)[range(len(ids)), ids]
        assert line["logprobs"] == pytest.approx(expected.tolist(), abs=1e-4)


@pytest.mark.parametrize("family", HYBRIDS)
def test_init_writes_what_transformers_loads(family, data, tmp_path):
    folder = tiny_model(family)
    model, samples = reference.load(folder), reference.dump(folder, data, tmp_path)
    loss = json.loads(train("eval", model_name_or_path=folder, data_path=data).stdout)["eval_loss"]
    assert loss == pytest.approx(reference.backward(model.requires_grad_(False), samples), abs=1e-4)
    assert model.model.language_model.norm.weight.unique().tolist() == [0 if "3.5" in family else 1]


@pytest.mark.parametrize("name", ["qwen3_5_think", "qwen3_5_nothink", "qwen3_6", "qwen3_8"])
def test_the_published_templates_give_transformers_tokens(name, tmp_path):
    """With thinking, tools and pictures, and with the tags as added tokens, as they are published."""
    import transformers
    from PIL import Image

    processor = transformers.AutoProcessor.from_pretrained(checkpoint("qwen3.5"))
    processor.tokenizer.add_tokens(["<think>", "</think>", "<tool_call>", "</tool_call>"])
    processor.chat_template = trl_templates()[name]
    processor.save_pretrained(tmp_path)
    shutil.copy(checkpoint("qwen3.5") / "config.json", tmp_path)
    # As published, two line ends are one token, which straddles a prompt's end where the thinking is empty.
    content = json.loads((tmp_path / "tokenizer.json").read_text())
    model = content["model"]
    model["vocab"]["ĊĊ"] = model["vocab"].pop("".join(model["merges"].pop()))
    model["merges"].append(["Ċ", "Ċ"])
    (tmp_path / "tokenizer.json").write_text(json.dumps(content))
    processor = transformers.AutoProcessor.from_pretrained(tmp_path)
    assert len(processor.tokenizer.encode("\n\n")) == 1
    file, chats = picture(tmp_path / "a.png", (96, 64)), [it for kind, it in CHATS.items() if kind != "video"]
    records = [it | {"images": [file.name] * str(it).count("{'type': 'image'}")} for it in chats]
    samples = reference.dump(tmp_path, write_records(tmp_path / "chats.jsonl", records), tmp_path / "dump")
    for record, sample in zip(records, samples, strict=True):
        text = processor.apply_chat_template(record["messages"], tools=record.get("tools"))
        expected = processor(text=[text], images=[Image.open(file) for _ in record["images"]] or None)
        ours, theirs = (
            processor.tokenizer.convert_ids_to_tokens(ids)
            for ids in (sample["input_ids"], expected["input_ids"][0])
        )
        assert "|".join(ours) == "|".join(theirs)
    labels = samples[0]["labels"]
    start = "" if name.endswith("nothink") else "</think>\n\n"
    assert processor.decode(labels[labels >= 0]) == f"{start}Four.<|im_end|>\n"
