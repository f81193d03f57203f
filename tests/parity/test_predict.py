"""`predict` against transformers' generate()."""

import collections
import json
import shutil

import pytest
from support import reference
from support.checkpoints import FAMILIES, checkpoint
from support.data import chat, chat_data, clip, write_records
from support.programs import train
from support.quantised import quantise_layers

pytestmark = pytest.mark.reference


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return chat_data(tmp_path_factory.mktemp("data"), count=5)


def predict(folder, data, **flags):
    return [
        json.loads(line)
        for line in train("predict", model_name_or_path=folder, data_path=data, **flags).stdout.splitlines()
    ]


def prompt_of(model, sample):
    """The sample up to its last answer, with what transformers needs to make the positions itself."""
    untrained = (sample["labels"] == -100).nonzero()
    ids = sample["input_ids"][None, : int(untrained[-1]) + 1]
    media = {
        name: value for name, value in sample.items() if name.startswith("pixel") or name.endswith("thw")
    }
    kinds = (ids == model.config.image_token_id) + 2 * (ids == model.config.video_token_id)
    return dict(input_ids=ids, mm_token_type_ids=kinds.int(), **media)


def generated(model, folder, samples, **settings):
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    ends = model.generation_config.eos_token_id
    answers = []
    for sample in samples:
        prompt = prompt_of(model, sample)
        ids = model.generate(**prompt, do_sample=False, **settings)[
            0, prompt["input_ids"].shape[1] :
        ].tolist()
        ended = ids[-1] in (ends if isinstance(ends, list) else [ends])
        ids = ids[:-1] if ended else ids
        answers.append((tokenizer.decode(ids), len(ids), "stop" if ended else "length"))
    return answers


def answers(lines):
    return [(line["prediction"], line["tokens"], line["finish"]) for line in lines]


@pytest.mark.parametrize("family", FAMILIES)
def test_greedy(family, data, tmp_path):
    folder = checkpoint(family)
    lines = predict(folder, data, max_new_tokens=9)
    samples = reference.dump(folder, data, tmp_path)
    assert answers(lines) == generated(reference.load(folder), folder, samples, max_new_tokens=9)
    records = [json.loads(line) for line in data.read_text().splitlines()]
    assert [line["reference"] for line in lines] == [record["messages"][-1]["content"] for record in records]
    assert [line["record"] for line in lines] == list(range(len(records)))


def test_greedy_after_a_video_with_timestamps(tmp_path):
    clip(tmp_path / "a.mp4", frames=30, size=(128, 96))
    data = write_records(tmp_path / "a.jsonl", [chat("<video>What happens?", "Light.", videos=["a.mp4"])])
    folder = checkpoint("qwen3-vl")
    samples = reference.dump(folder, data, tmp_path / "dump")
    expected = generated(reference.load(folder), folder, samples, max_new_tokens=12)
    assert answers(predict(folder, data, max_new_tokens=12)) == expected


def test_an_adapter_with_the_checkpoints_penalty_and_answers_that_end_apart(data, tmp_path):
    folder = shutil.copytree(checkpoint(), tmp_path / "model")
    settings = json.loads((folder / "generation_config.json").read_text())
    settings.update(repetition_penalty=1.3, eos_token_id=[settings["eos_token_id"], *range(5, 390, 60)])
    (folder / "generation_config.json").write_text(json.dumps(settings))
    model = reference.with_adapter(
        reference.load(folder), tmp_path / "adapter", target_modules=["q_proj", "v_proj", "up_proj"]
    )
    samples = reference.dump(folder, data, tmp_path / "dump")
    expected = generated(model, folder, samples, max_new_tokens=30)
    assert len({tokens for _, tokens, _ in expected}) > 1
    for pack_tokens in (None, max(len(sample["input_ids"]) for sample in samples)):
        flags = dict(adapter=tmp_path / "adapter", max_new_tokens=30, pack_tokens=pack_tokens)
        assert answers(predict(folder, data, **flags)) == expected


def test_sampling_follows_transformers_distribution_and_the_seed(tmp_path):
    import transformers

    folder, draws = checkpoint(), 600
    model, tokenizer = reference.load(folder), transformers.AutoTokenizer.from_pretrained(folder)
    one = write_records(tmp_path / "one.jsonl", [chat("Hi", "Yes")])
    prompt = prompt_of(model, reference.dump(folder, one, tmp_path / "dump")[0])
    flags = dict(do_sample=True, temperature=0.4, top_k=9, top_p=0.8, max_new_tokens=1)
    scores = model.generate(**prompt, **flags, output_scores=True, return_dict_in_generate=True).scores[0][0]
    expected = collections.Counter()
    for token in scores.isfinite().nonzero()[:, 0].tolist():
        expected[tokenizer.decode([token])] += scores.softmax(-1)[token].item()
    assert 2 < scores.isfinite().sum() < 9

    data = write_records(tmp_path / "prompts.jsonl", [chat("Hi")] * draws)
    lines = predict(folder, data, **flags)
    assert "reference" not in lines[0]
    counts = collections.Counter(line["prediction"] for line in lines)
    assert set(counts) == set(expected)
    for text, chance in expected.items():
        assert abs(counts[text] - draws * chance) < 4 * (draws * chance * (1 - chance)) ** 0.5
    assert predict(folder, data, pack_tokens=200, **flags) == lines
    assert predict(folder, data, seed=1, **flags) != lines


def test_a_picture_that_fails_when_decoded_keeps_its_line(data, tmp_path):
    copy = shutil.copytree(data.parent, tmp_path / "data")
    file = copy / "train-pictures/1.png"
    content = file.read_bytes()
    file.write_bytes(content[:200] + bytes(100) + content[300:])
    flags = dict(model_name_or_path=checkpoint(), data_path=copy / data.name, max_new_tokens=4)
    assert "train.jsonl:2" in train("predict", status=1, **flags).stderr
    lines = predict(checkpoint(), copy / data.name, max_new_tokens=4, on_bad_record="skip")
    whole = predict(checkpoint(), data, max_new_tokens=4)
    assert "1.png" in lines[1]["error"] and "prediction" not in lines[1]
    assert answers([lines[0], *lines[2:]]) == answers([whole[0], *whole[2:]])


def test_a_temperature_without_sampling_is_refused(data):
    done = train("predict", model_name_or_path=checkpoint(), data_path=data, temperature=0.5, status=2)
    assert "--temperature needs --do_sample" in done.stderr


def test_a_model_runs_in_four_bits_without_an_adapter(data, tmp_path):
    folder = checkpoint("qwen2.5-vl")
    samples = reference.dump(folder, data, tmp_path)
    model = quantise_layers(reference.load(folder), None, bits=4)
    ours = answers(predict(folder, data, bits=4, max_new_tokens=6))
    assert ours == generated(model, folder, samples, max_new_tokens=6)
    losses = {
        bits: json.loads(train("eval", model_name_or_path=folder, data_path=data, bits=bits).stdout)[
            "eval_loss"
        ]
        for bits in (4, 16)
    }
    assert abs(losses[4] - reference.backward(model, samples)) <= reference.LOSS_TOLERANCE
    assert abs(losses[4] - losses[16]) > 10 * reference.LOSS_TOLERANCE


def test_log_probabilities_of_several_answers(data, tmp_path):
    import torch
    from safetensors.torch import load_file

    folder = checkpoint()
    model, samples = reference.load(folder), reference.dump(folder, data, tmp_path)
    sampling = dict(do_sample=True, temperature=2, num_return_sequences=2, max_new_tokens=4)
    lines = predict(folder, data, logprobs=True, dump_logits=tmp_path / "logits", **sampling)
    assert len(lines) == 2 * len(samples)
    for line in lines:
        prompt, ids = prompt_of(model, samples[line["record"]]), torch.tensor([line["token_ids"]])
        prompt["input_ids"] = torch.cat([prompt["input_ids"], ids], 1)
        prompt["mm_token_type_ids"] = torch.cat([prompt["mm_token_type_ids"], 0 * ids.int()], 1)
        log_probs = model(**prompt).logits[0, -ids.shape[1] - 1 : -1].log_softmax(-1)
        assert line["logprobs"] == pytest.approx(log_probs.gather(1, ids.T)[:, 0].tolist(), abs=1e-4)
        dumped = load_file(tmp_path / f"logits/{line['record']}-{line['sequence']}.safetensors")
        assert dumped["ids"].tolist() == line["token_ids"]
        assert torch.allclose(dumped["logits"].log_softmax(-1), log_probs, atol=1e-4)
