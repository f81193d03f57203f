"""mPLUG-Owl, in both releases' forms, against support/mplug_owl.py."""

import json
import shutil

import numpy as np
import pytest
from support import reference
from support.data import chat_data
from support.programs import ROOT, train
from support.reference import assert_close, assert_same_step, our_step

pytestmark = pytest.mark.reference


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return chat_data(tmp_path_factory.mktemp("data"), count=5)


def write_checkpoint(folder, dropout=0.0, **abstractor):
    from support import mplug_owl

    return mplug_owl.write_checkpoint(folder, attention_probs_dropout_prob=dropout, **abstractor)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def samples(folder, data, tmp_path_factory):
    return reference.dump(folder, data, tmp_path_factory.mktemp("dump"))


RELEASES = {"first": dict(add_bias_kv=True, intermediate_size=256), "hugging-face": {}}


def probe():
    """Ids, in which zeros stand for two pictures, and those pictures."""
    import torch

    ids = [1, 300, *[0] * 6, 17, 901, *[0] * 6, 44, 512, 77, 2]
    return torch.tensor([ids]), torch.arange(2 * 3 * 42 * 42).double().square().sin().float().view(
        2, 3, 42, 42
    )


@pytest.mark.parametrize("release", RELEASES)
def test_the_reference_gives_the_projects_own_outputs(release, tmp_path):
    """The fixture has what X-PLUG/mPLUG-Owl's model gave for these weights under transformers 4.28.1,
    at the commits bd42183 and 0f3068f: every 16th logit, and each gradient's norm in the order of names."""
    import torch

    model = reference.load(write_checkpoint(tmp_path / "model", **RELEASES[release]))
    ids, pixels = probe()
    logits = model(ids, pixels).logits[0]
    torch.nn.functional.cross_entropy(logits[-5:-1], ids[0, -4:]).backward()
    norms = [gradient.norm().item() for _, gradient in sorted(reference.gradients(model).items())]
    expected = np.load(ROOT / "tests/fixtures/mplug-owl-outputs.npz")
    np.testing.assert_allclose(logits.detach()[:, ::16], expected[f"{release}/logits"], rtol=0, atol=2e-5)
    np.testing.assert_allclose(norms, expected[f"{release}/gradient_norms"], rtol=1e-4, atol=1e-6)


def test_every_gradient(folder, data, samples, tmp_path):
    ours = our_step(folder, data, tmp_path / "out")
    assert_same_step(ours, reference.load(folder), samples)
    for degree in (2, 4):
        assert_close(
            our_step(folder, data, tmp_path / str(degree), recomputation=degree)[1], ours[1], tolerance=0
        )
    longest = max(len(sample["input_ids"]) for sample in samples)
    assert_same_step(
        our_step(folder, data, tmp_path / "apart", pack_tokens=longest), reference.load(folder), samples
    )


def test_the_first_releases_extra_key_and_value_under_a_frozen_tower(data, samples, tmp_path):
    folder = write_checkpoint(tmp_path / "model", add_bias_kv=True)
    model = reference.train_only(reference.load(folder), lambda name: not name.startswith("vision_model"))
    assert_same_step(our_step(folder, data, tmp_path / "out", freeze_vision_tower=True), model, samples)


@pytest.mark.parametrize(
    "targets", [["q_proj", "v_proj"], ["query_key_value", "value", "w3", "visual_fc"]], ids=str
)
def test_adapters(targets, folder, data, samples, tmp_path):
    model = reference.with_adapter(reference.load(folder), tmp_path / "adapter", target_modules=targets)
    assert_same_step(our_step(folder, data, tmp_path / "out", adapter=tmp_path / "adapter"), model, samples)


def test_attention_dropout_has_the_gradient_of_its_own_loss(folder, data, tmp_path):
    dropping = write_checkpoint(tmp_path / "model", dropout=0.3)
    flags = dict(freeze_llm=True, freeze_vision_tower=True)
    loss, gradients = our_step(dropping, data, tmp_path / "out", **flags)
    assert abs(our_step(folder, data, tmp_path / "without", **flags)[0] - loss) > 1e-4

    def loss_after(change):
        moved = shutil.copytree(dropping, tmp_path / "moved", dirs_exist_ok=True)
        reference.move_weights(moved / "model.safetensors", change)
        shutil.rmtree(tmp_path / "moved-out", ignore_errors=True)
        return our_step(moved, data, tmp_path / "moved-out", **flags)[0]

    reference.assert_slope(loss_after, gradients)


def test_greedy_answers(folder, data, samples):
    import sentencepiece

    tokenizer = sentencepiece.SentencePieceProcessor(model_file=str(folder / "tokenizer.model"))
    model, expected = reference.load(folder), []
    for sample in samples:
        prompt = sample["input_ids"][None, : int((sample["labels"] == -100).nonzero()[-1]) + 1]
        embedded = model.embed(prompt, sample.get("pixel_values"))
        ids = model.language_model.generate(inputs_embeds=embedded, do_sample=False, max_new_tokens=6)[
            0
        ].tolist()
        expected.append(tokenizer.decode([token for token in ids if token < len(tokenizer)]))
    done = train("predict", model_name_or_path=folder, data_path=data, max_new_tokens=6)
    assert [json.loads(line)["prediction"] for line in done.stdout.splitlines()] == expected
