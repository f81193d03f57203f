"""Idefics3, SmolVLM and SmolVLM2 on small models, against transformers and peft."""

import functools
import json

import pytest
from support import reference
from support.checkpoints import checkpoint
from support.data import chat, class_data, picture, write_records
from support.inspecting import tiny_model
from support.programs import train
from support.reference import PROJECTIONS, assert_close, assert_same_step, our_step
from support.tiled import FAMILIES, pillow_processor

pytestmark = [pytest.mark.reference, pytest.mark.filterwarnings("ignore::UserWarning")]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """For each family: tiles in a row and in a square, two pictures, two turns, and text alone. SmolVLM2 also
    gets a video."""
    folder = tmp_path_factory.mktemp("data")
    for seed, size in enumerate([(90, 40), (70, 80), (30, 100)]):
        picture(folder / f"{seed}.png", size, seed=seed)
    records = [
        chat("<image>What is it?", "A disc.", "Which colour?", "Red.", images=["1.png"]),
        chat("What is one and one?", "Two."),
        chat("Is <image> like <image>?", "It is wider.", images=["0.png", "2.png"]),
    ]
    video = chat("<video>What happens?", "Nothing.", videos=[["0.png", "0.png"]])
    return {
        "smolvlm": write_records(folder / "pictures.jsonl", records),
        "smolvlm2": write_records(folder / "video.jsonl", [*records, video]),
    }


@pytest.fixture(scope="module")
def samples(data, tmp_path_factory):
    return functools.cache(
        lambda family: reference.dump(checkpoint(family), data[family], tmp_path_factory.mktemp("dump"))
    )


@pytest.mark.parametrize("family", FAMILIES)
def test_every_gradient_with_and_without_recomputation(family, data, samples, tmp_path):
    folder = checkpoint(family, tied=family == "smolvlm2")
    ours = our_step(folder, data[family], tmp_path / "kept", recomputation=0)
    assert_same_step(ours, reference.load(folder), samples(family))
    assert_close(our_step(folder, data[family], tmp_path / "again", recomputation=4)[1], ours[1], tolerance=0)


@pytest.mark.parametrize("part", ["connector", "vision_model"])
def test_one_part_alone(part, data, samples, tmp_path):
    flags = dict(freeze_llm=True, freeze_vision_tower=part == "connector", freeze_merger=part != "connector")
    model = reference.train_only(reference.load(checkpoint("smolvlm")), lambda name: part in name)
    ours = our_step(checkpoint("smolvlm"), data["smolvlm"], tmp_path / "out", **flags)
    assert_same_step(ours, model, samples("smolvlm"))


@pytest.mark.parametrize("bits", [16, 4])
def test_an_adapter_from_peft(bits, data, samples, tmp_path):
    """peft's targets, as most scripts name them, reach the tower's attention too."""
    from support.adapters import quantise_decoder

    model = reference.load(checkpoint("smolvlm"))
    if bits == 4:
        quantise_decoder(model, bits)
    targets = [*PROJECTIONS, "out_proj", "fc1", "modality_projection.proj", "position_embedding"]
    model = reference.with_adapter(model, tmp_path / "adapter", target_modules=targets)
    flags = dict(adapter=tmp_path / "adapter", bits=bits)
    ours = our_step(checkpoint("smolvlm"), data["smolvlm"], tmp_path / "out", **flags)
    assert_same_step(ours, model, samples("smolvlm"))


def test_classification(tmp_path):
    import torch
    from safetensors.torch import load_file

    data, folder = class_data(tmp_path, 3), checkpoint("smolvlm")
    frozen = dict(freeze_llm=True, freeze_vision_tower=True, freeze_merger=True)
    flags = dict(data_path=data, task="classify", max_steps=1, learning_rate=0.03, **frozen)
    train(model_name_or_path=folder, output_dir=tmp_path / "start", **flags)
    model = torch.nn.Module()
    model.model, model.score = reference.load(folder).model, torch.nn.Linear(72, 3, bias=False)
    model.score.weight.data = load_file(tmp_path / "start/model.safetensors")["score.weight"]

    samples = reference.dump(folder, data, tmp_path / "dump", task="classify")
    rows = [model.model(**reference.inputs(model.model, s)).last_hidden_state[0, -1] for s in samples]
    loss = torch.nn.functional.cross_entropy(model.score(torch.stack(rows)), torch.tensor([2, 1, 0]))
    loss.backward()
    ours = our_step(tmp_path / "start", data, tmp_path / "out", task="classify")
    assert ours[0] == pytest.approx(loss.item(), abs=reference.LOSS_TOLERANCE)
    assert_close(ours[1], reference.gradients(model))


def served_answer(model, folder, image):
    """By the folder's own template, tokenizer and settings for pictures."""
    from PIL import Image

    processor = pillow_processor(folder)
    turn = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "What is it?"}]}
    text = processor.apply_chat_template([turn], add_generation_prompt=True)
    prompt = processor(text=[text], images=[[Image.open(image)]], return_tensors="pt")
    output = model.generate(**prompt, max_new_tokens=6, output_logits=True, return_dict_in_generate=True)
    return processor.decode(output.sequences[0, prompt["input_ids"].shape[1] :]), output.logits[0]


@pytest.mark.parametrize("family", FAMILIES)
def test_outputs_are_served_as_they_were_trained(family, data, tmp_path):
    import peft

    folder, image = checkpoint(family), data[family].with_name("1.png")
    flags = dict(model_name_or_path=folder, data_path=data[family], longest_edge=60, max_steps=1)
    train(**flags, output_dir=tmp_path / "full", learning_rate=1e-3)
    train(**flags, output_dir=tmp_path / "lora", learning_rate=0.03, lora_enable=True, vision_lora=True)
    train("merge", model_name_or_path=folder, adapter=tmp_path / "lora", output_dir=tmp_path / "merged")
    question = write_records(tmp_path / "one.jsonl", [chat("<image>What is it?", images=[str(image)])])

    def our_answer(**model):
        return json.loads(train("predict", data_path=question, max_new_tokens=6, **model).stdout)[
            "prediction"
        ]

    served = {
        name: served_answer(reference.load(tmp_path / name), tmp_path / name, image)
        for name in ("full", "merged")
    }
    adapted = peft.PeftModel.from_pretrained(reference.load(folder), tmp_path / "lora")
    answer, logits = served_answer(adapted, tmp_path / "lora", image)
    assert pillow_processor(tmp_path / "merged").image_processor.size["longest_edge"] == 60
    assert our_answer(model_name_or_path=tmp_path / "full") == served["full"][0]
    assert our_answer(model_name_or_path=folder, adapter=tmp_path / "lora") == answer
    assert (served["merged"][1] - logits).abs().max() < 1e-4 < 0.01 < (served["full"][1] - logits).abs().max()


@pytest.mark.parametrize("family", FAMILIES)
def test_init_writes_what_transformers_loads(family, data):
    folder = tiny_model(family)
    assert served_answer(reference.load(folder), folder, data[family].with_name("0.png"))[1].isfinite().all()
