"""Losses, gradients and updated weights against transformers, for each Qwen family."""

import functools

import pytest
from support import reference
from support.checkpoints import FAMILIES, checkpoint
from support.data import chat, chat_data, clip, picture, write_records
from support.programs import train
from support.reference import assert_close, assert_same_step, our_step

pytestmark = pytest.mark.reference


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """Pictures whose windows are ragged, two pictures, two turns, and text alone."""
    return chat_data(tmp_path_factory.mktemp("data"), count=6)


@pytest.fixture(scope="module")
def samples(data, tmp_path_factory):
    return functools.cache(
        lambda family: reference.dump(checkpoint(family), data, tmp_path_factory.mktemp("dump"))
    )


@pytest.mark.parametrize("family", FAMILIES)
def test_every_gradient_at_every_degree_of_recomputation(family, data, samples, tmp_path):
    folder = checkpoint(family)
    ours = our_step(folder, data, tmp_path / "0", recomputation=0)
    assert_same_step(ours, reference.load(folder), samples(family))
    for degree in range(1, 5):
        loss, gradients = our_step(folder, data, tmp_path / str(degree), recomputation=degree)
        assert loss == ours[0]
        assert_close(gradients, ours[1], tolerance=0)


@pytest.mark.parametrize("family", FAMILIES)
def test_video_beside_a_picture(family, tmp_path):
    clip(tmp_path / "a.mp4", frames=30, size=(112, 84))
    picture(tmp_path / "a.png", (150, 100))
    records = [
        chat("<video>What happens?", "It grows light.", videos=["a.mp4"]),
        chat("<video><image>And here?", "A disc.", videos=["a.mp4"], images=["a.png"]),
    ]
    folder, data = checkpoint(family), write_records(tmp_path / "video.jsonl", records)
    samples = reference.dump(folder, data, tmp_path / "dump")
    assert samples[0]["video_grid_thw"][0, 0] > 1
    assert_same_step(our_step(folder, data, tmp_path / "out"), reference.load(folder), samples)


def is_merger(name):
    return "merger" in name


def is_tower(name):
    return "visual" in name and not is_merger(name)


def is_decoder(name):
    return "visual" not in name


FREEZES = {
    "merger": (dict(freeze_llm=True, freeze_vision_tower=True), is_merger),
    "tower": (dict(freeze_llm=True, freeze_merger=True), is_tower),
    "decoder": (dict(freeze_vision_tower=True, freeze_merger=True), is_decoder),
    "top layers": (
        dict(freeze_llm=True, freeze_vision_tower=True, unfreeze_topk_llm=1, unfreeze_topk_vision=2),
        lambda name: is_merger(name) or any(part in name for part in ("layers.2.", "blocks.1.", "blocks.2.")),
    ),
    "parts of fused matrices": (
        dict(
            freeze_llm=True,
            freeze_vision_tower=True,
            freeze_merger=True,
            modules_to_save="k_proj,up_proj,norm2",
        ),
        lambda name: any(part in name for part in ("k_proj", "up_proj", "norm2")),
    ),
}


@pytest.mark.parametrize("case", FREEZES)
def test_frozen_parts(case, data, samples, tmp_path):
    """In Qwen3-VL, whose mergers also read blocks that then go on in place."""
    flags, chosen = FREEZES[case]
    folder = checkpoint("qwen3-vl")
    model = reference.train_only(reference.load(folder), chosen)
    assert_same_step(our_step(folder, data, tmp_path / "out", **flags), model, samples("qwen3-vl"))


def test_features_that_join_after_the_last_layer(data, samples, tmp_path):
    folder = checkpoint("qwen3-vl", text={"num_hidden_layers": 2})
    assert_same_step(our_step(folder, data, tmp_path / "out"), reference.load(folder), samples("qwen3-vl"))


def test_the_padding_row_learns_only_through_the_head(data, samples, tmp_path):
    padding = int(samples("qwen2-vl")[0]["input_ids"][1])
    folder = checkpoint(tied=True, text={"pad_token_id": padding})
    assert_same_step(our_step(folder, data, tmp_path / "out"), reference.load(folder), samples("qwen2-vl"))


def test_label_smoothing(data, samples, tmp_path):
    ours = our_step(checkpoint(), data, tmp_path / "out", label_smoothing_factor=0.1)
    assert_same_step(ours, reference.load(checkpoint()), samples("qwen2-vl"), label_smoothing=0.1)


def test_text_alone_with_more_labels_than_a_chunk_of_logits(tmp_path):
    """Answers of very different lengths weigh by their tokens, in one batch and in two micro-batches."""
    data = write_records(tmp_path / "text.jsonl", [chat("Go on.", "0123456789" * 55), chat("Short?", "A")])
    folder = checkpoint(tied=True, published=True)
    samples = reference.dump(folder, data, tmp_path / "dump")
    assert (samples[0]["labels"] != -100).sum() > 512
    whole = our_step(folder, data, tmp_path / "whole", recomputation=2)
    assert_same_step(whole, reference.load(folder), samples)
    loss, gradients = our_step(
        folder, data, tmp_path / "halves", per_device_train_batch_size=1, gradient_accumulation_steps=2
    )
    assert loss == pytest.approx(whole[0], abs=1e-6)
    assert_close(gradients, whole[1], tolerance=1e-5)


@pytest.mark.parametrize("family", FAMILIES)
def test_packed_equals_unpacked(family, data, samples, tmp_path):
    lengths = sorted(len(sample["input_ids"]) for sample in samples(family))
    packed = our_step(checkpoint(family), data, tmp_path / "packed", pack_tokens=sum(lengths))
    apart = our_step(checkpoint(family), data, tmp_path / "apart", pack_tokens=lengths[-1])
    assert apart[0] == pytest.approx(packed[0], abs=1e-6)
    assert_close(apart[1], packed[1], tolerance=2e-5)


@pytest.mark.parametrize(
    ("family", "tied", "batch"),
    [("qwen2-vl", True, 3), ("qwen2.5-vl", False, 3), ("qwen3-vl", False, 3), ("qwen2-vl", False, 1)],
)
def test_same_weights_after_several_steps(family, tied, batch, data, samples, tmp_path):
    """With a batch of 1, some steps have only text, and PyTorch gives the tower no update in those."""
    import torch
    import transformers

    assert any("pixel_values" not in sample for sample in samples(family))

    folder = checkpoint(family, tied=True, published=True) if tied else checkpoint(family)
    train(
        model_name_or_path=folder,
        data_path=data,
        output_dir=tmp_path / "out",
        shuffle=False,
        per_device_train_batch_size=batch,
        num_train_epochs=2,
        learning_rate=1e-3,
        adam_epsilon=1e-6,
        lr_scheduler_type="constant",
        weight_decay=0.1,
        logging_steps=1,
    )

    model = reference.load(folder)
    start = {name: tensor.detach().clone() for name, tensor in model.named_parameters()}
    decayed = transformers.Trainer.get_decay_parameter_names(None, model)
    groups = [
        {"params": [t], "weight_decay": 0.1 * (name in decayed)} for name, t in model.named_parameters()
    ]
    optimizer = torch.optim.AdamW(groups, lr=1e-3, eps=1e-6)
    losses, norms = [], []
    for first in 2 * list(range(0, len(samples(family)), batch)):
        losses.append(reference.backward(model, samples(family)[first : first + batch]))
        norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0).item())
        optimizer.step()

    assert reference.log(tmp_path / "out") == pytest.approx(losses, abs=reference.LOSS_TOLERANCE)
    assert reference.log(tmp_path / "out", "grad_norm") == pytest.approx(norms, rel=1e-4)

    def changes(trained):
        return {name: tensor.detach() - start[name] for name, tensor in trained.named_parameters()}

    assert_close(changes(reference.load(tmp_path / "out")), changes(model))
