"""Which tensors decay, against transformers' Trainer, in every family and kind of tuning."""

import pytest
from support import reference
from support.checkpoints import FAMILIES, checkpoint
from support.data import chat_data, class_data
from support.programs import train
from support.reference import plain_name
from support.runs import read_weights

pytestmark = [pytest.mark.reference, pytest.mark.filterwarnings("ignore::UserWarning")]

# So large an epsilon leaves nothing of a step but its decay, which halves a tensor.
DECAY_ALONE = dict(max_steps=1, learning_rate=1, weight_decay=0.5, adam_epsilon=1e30, save_strategy="no")
EVERYTHING = dict(freeze_llm=False, freeze_vision_tower=False, freeze_merger=False)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return chat_data(tmp_path_factory.mktemp("data"), count=2)


def model_folder(family, tmp_path):
    from support import mplug_owl

    if family == "mplug-owl":
        return mplug_owl.write_checkpoint(tmp_path / "model", add_bias_kv=True)
    return checkpoint(family)


def assert_decays_as_in_trainer(model, output):
    import transformers

    decayed = transformers.Trainer.get_decay_parameter_names(None, model)
    after = {plain_name(name): tensor for name, tensor in read_weights(output).items()}
    trained = {name: tensor.detach() for name, tensor in model.named_parameters() if tensor.requires_grad}
    ours = {
        name: after[plain_name(name)].std() / tensor.std(correction=0).item()
        for name, tensor in trained.items()
    }
    assert ours == pytest.approx({name: 0.5 if name in decayed else 1 for name in trained}, rel=1e-4)


@pytest.mark.parametrize("family", [*FAMILIES, "mplug-owl", "smolvlm", "qwen3.5-moe"])
def test_a_whole_model(family, data, tmp_path):
    folder = model_folder(family, tmp_path)
    train(model_name_or_path=folder, data_path=data, output_dir=tmp_path / "out", **DECAY_ALONE, **EVERYTHING)
    assert_decays_as_in_trainer(reference.load(folder), tmp_path / "out")


@pytest.mark.parametrize(
    "family, saved",
    [
        ("qwen2-vl", ["ln_q", "input_layernorm"]),
        ("qwen2.5-vl", ["ln_q", "norm1", "input_layernorm"]),
        ("qwen3-vl", ["norm2", "q_norm"]),
        ("mplug-owl", ["ffn_ln", "post_attention_layernorm"]),
    ],
)
def test_an_adapter_with_biases_and_norms(family, saved, data, tmp_path):
    import torch

    folder, adapter = model_folder(family, tmp_path), tmp_path / "adapter"
    model = reference.load(folder)
    adaptable = (torch.nn.Linear, torch.nn.Embedding)
    targets = [name for name, module in model.named_modules() if isinstance(module, adaptable)]
    model = reference.with_adapter(
        model, adapter, target_modules=targets, modules_to_save=saved, bias="lora_only"
    )
    train(
        model_name_or_path=folder, adapter=adapter, data_path=data, output_dir=tmp_path / "out", **DECAY_ALONE
    )
    assert_decays_as_in_trainer(model, tmp_path / "out")


def test_a_classification_head(tmp_path):
    import torch

    flags = dict(data_path=class_data(tmp_path, 3), task="classify", mlp_head_dim=13)
    train(model_name_or_path=checkpoint(), output_dir=tmp_path / "start", max_steps=1, **flags)
    train(model_name_or_path=tmp_path / "start", output_dir=tmp_path / "out", **flags, **DECAY_ALONE)
    head = torch.nn.Module()
    head.bridge, head.score = torch.nn.Sequential(torch.nn.Linear(72, 13)), torch.nn.Linear(13, 3, bias=False)
    start = read_weights(tmp_path / "start")
    head.load_state_dict({name: torch.tensor(start[name]) for name in head.state_dict()})
    assert_decays_as_in_trainer(head, tmp_path / "out")
