"""The classification head and its losses, against their formulas in PyTorch."""

import json
import shutil

import pytest
from support import reference
from support.checkpoints import checkpoint
from support.data import class_data, write_records
from support.programs import train
from support.reference import assert_close, our_step

pytestmark = pytest.mark.reference

CLASSES = ["blue", "green", "red"]
COUNTS = [2, 2, 3]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return class_data(tmp_path_factory.mktemp("data"), count=sum(COUNTS))


@pytest.fixture(scope="module")
def samples(data, tmp_path_factory):
    return reference.dump(checkpoint(), data, tmp_path_factory.mktemp("dump"), task="classify")


def records(data):
    return [json.loads(line) for line in data.read_text().splitlines()]


def trained_classifier(data, folder, **flags):
    """A checkpoint whose head has left its tiny initial weights, and the same in PyTorch."""
    import torch
    from safetensors.torch import load_file

    frozen = dict(freeze_llm=True, freeze_vision_tower=True, freeze_merger=True)
    flags = dict(flags, task="classify", max_steps=2, learning_rate=0.03)
    train(model_name_or_path=checkpoint(), data_path=data, output_dir=folder, **frozen, **flags)

    stored = load_file(folder / "model.safetensors")
    assert "lm_head.weight" not in stored
    model = torch.nn.Module()
    model.model = reference.load(checkpoint()).model
    model.score = torch.nn.Linear(*reversed(stored["score.weight"].shape), bias=False)
    model.bridge = torch.nn.Sequential()
    if "bridge.0.weight" in stored:
        model.bridge.extend([torch.nn.Linear(*reversed(stored["bridge.0.weight"].shape)), torch.nn.GELU()])
    for name, tensor in model.named_parameters():
        if not name.startswith("model."):
            tensor.data = stored[name]
    return model


def scores(model, samples):
    import torch

    rows = [model.model(**reference.inputs(model, sample)).last_hidden_state[0, -1] for sample in samples]
    return model.score(model.bridge(torch.stack(rows)))


def assert_same(ours, model, loss):
    model.zero_grad()
    loss.backward()
    assert ours[0] == pytest.approx(loss.item(), abs=reference.LOSS_TOLERANCE)
    assert_close(ours[1], reference.gradients(model))


@pytest.fixture(scope="module")
def classifier(data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("classifier")
    return folder, trained_classifier(data, folder, mlp_head_dim=13)


BALANCED = [0.1 / (1 - 0.9**count) for count in COUNTS]
LOSSES = [
    (dict(loss_type="cross_entropy"), [1, 1, 1]),
    (dict(loss_type="focal_loss", focal_gamma=1.5, focal_alpha="0.2,1,3"), [0.2, 1, 3]),
    (dict(loss_type="class_balanced_cross_entropy", class_balanced_beta=0.9), BALANCED),
    (dict(loss_type="class_balanced_focal_loss", class_balanced_beta=0.9, focal_gamma=2), BALANCED),
]


@pytest.mark.parametrize(("flags", "weights"), LOSSES, ids=[flags["loss_type"] for flags, _ in LOSSES])
def test_losses(flags, weights, classifier, data, samples, tmp_path):
    import torch

    folder, model = classifier
    targets = torch.tensor([CLASSES.index(record["label"]) for record in records(data)])
    p = scores(model, samples).softmax(-1)[range(len(targets)), targets]
    weight = torch.tensor(weights)[targets]
    loss = (weight * (1 - p) ** flags.get("focal_gamma", 0) * -p.log()).sum() / weight.sum()
    assert_same(our_step(folder, data, tmp_path / "out", task="classify", **flags), model, loss)


def test_regression_with_a_plain_head(data, samples, tmp_path):
    import torch

    targets = torch.linspace(-1.5, 2.25, len(samples))
    valued = [
        dict(record, label=value) for record, value in zip(records(data), targets.tolist(), strict=True)
    ]
    data = write_records(data.with_name("values.jsonl"), valued)
    model = trained_classifier(data, tmp_path / "start", num_labels=1)
    ours = our_step(tmp_path / "start", data, tmp_path / "out", task="classify", num_labels=1)
    assert_same(ours, model, torch.nn.functional.mse_loss(scores(model, samples)[:, 0], targets))


def test_head_dropout_has_the_gradient_of_its_own_loss(classifier, data, tmp_path):
    flags = dict(task="classify", freeze_llm=True, freeze_vision_tower=True, freeze_merger=True)
    loss, gradients = our_step(classifier[0], data, tmp_path / "out", mlp_head_dropout=0.4, **flags)
    assert abs(our_step(classifier[0], data, tmp_path / "without", **flags)[0] - loss) > 1e-3

    def loss_after(change):
        moved = shutil.copytree(classifier[0], tmp_path / "moved", dirs_exist_ok=True)
        reference.move_weights(moved / "model.safetensors", change)
        shutil.rmtree(tmp_path / "moved-out", ignore_errors=True)
        return our_step(moved, data, tmp_path / "moved-out", mlp_head_dropout=0.4, **flags)[0]

    reference.assert_slope(loss_after, gradients)


def test_predict_names_the_classes_also_without_labels(classifier, data, samples):
    folder, model = classifier
    unlabelled = [{key: record[key] for key in ("image", "prompt")} for record in records(data)]
    data = write_records(data.with_name("unlabelled.jsonl"), unlabelled)
    done = train("predict", model_name_or_path=folder, data_path=data, task="classify")
    predictions = [json.loads(line)["prediction"] for line in done.stdout.splitlines()]
    assert predictions == [CLASSES[best] for best in scores(model, samples).argmax(-1)]


REFUSALS = [
    (dict(loss_type="focal_loss", focal_alpha="1,2"), "2 weights, but there are 3 classes"),
    (dict(loss_type="focal_loss", focal_alpha="1,2,x"), "'x' is not a weight"),
    (
        dict(loss_type="class_balanced_focal_loss", labels="blue,green,red,pink"),
        "'pink' has no training record",
    ),
    (dict(mlp_head_dropout=0.1), "needs --mlp_head_dim"),
]


@pytest.mark.parametrize(("flags", "message"), REFUSALS)
def test_refusals(flags, message, data, tmp_path):
    flags = dict(flags, task="classify", status=2)
    assert (
        message in train(model_name_or_path=checkpoint(), data_path=data, output_dir=tmp_path, **flags).stderr
    )


def test_predict_refuses_a_model_without_a_head(data):
    done = train("predict", model_name_or_path=checkpoint(), data_path=data, task="classify", status=2)
    assert "has no classification head" in done.stderr
