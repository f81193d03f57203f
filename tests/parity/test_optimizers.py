"""rsLoRA and LoRA+ against peft, over several steps."""

import json

import pytest
from support import reference
from support.checkpoints import checkpoint
from support.data import chat_data
from support.programs import train
from support.reference import assert_close, plain_name

pytestmark = [pytest.mark.reference, pytest.mark.filterwarnings("ignore::UserWarning")]

STEPS, RATE, EPSILON = 4, 1e-3, 1e-6


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return chat_data(tmp_path_factory.mktemp("data"), count=2)


def our_steps(model, data, output, **flags):
    settings = dict(max_steps=STEPS, learning_rate=RATE, adam_epsilon=EPSILON, report_to="none", threads=1)
    return train(model_name_or_path=model, data_path=data, output_dir=output, **settings | flags)


def their_steps(model, samples, *optimizers):
    """Returns how far each trained tensor has moved."""
    import torch
    import transformers

    trained = {plain_name(name): t for name, t in model.named_parameters() if t.requires_grad}
    start = {name: tensor.detach().clone() for name, tensor in trained.items()}
    schedules = [transformers.get_linear_schedule_with_warmup(each, 0, STEPS) for each in optimizers]
    for _ in range(STEPS):
        reference.backward(model, samples)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        for each in [*optimizers, *schedules]:
            each.step()
    return start, {name: tensor.detach() - start[name] for name, tensor in trained.items()}


def moved(file, start):
    from safetensors.torch import load_file

    ours = {plain_name(name): tensor for name, tensor in load_file(file).items()}
    return {name: ours[name] - tensor for name, tensor in start.items()}


def test_rslora_with_lora_plus_trains_resumes_and_merges_as_in_peft(data, tmp_path):
    import peft
    import torch
    from peft.optimizers import create_loraplus_optimizer

    folder, first, out = checkpoint("qwen2-vl"), tmp_path / "first", tmp_path / "out"
    config = dict(target_modules=["embed_tokens", "q_proj", "up_proj"], bias="lora_only", use_rslora=True)
    model = reference.with_adapter(reference.load(folder), first, **config)
    rates = dict(loraplus_lr_ratio=6, loraplus_lr_embedding=3e-4)
    flags = dict(adapter=first, use_rslora=True, save_steps=2, **rates)
    our_steps(folder, data, out, **flags)

    optimizer = create_loraplus_optimizer(model, torch.optim.AdamW, lr=RATE, eps=EPSILON, **rates)
    samples = reference.dump(folder, data, tmp_path / "dump")
    start, theirs = their_steps(model, samples, optimizer)
    assert_close(moved(out / "adapter_model.safetensors", start), theirs)
    written = json.loads((out / "adapter_config.json").read_text())
    assert [written[key] for key in ("r", "lora_alpha", "use_rslora")] == [5, 12, True]

    flags["resume_from_checkpoint"] = out / "checkpoint-2"
    our_steps(folder, data, tmp_path / "resumed", **flags)
    assert len({(path / "adapter_model.safetensors").read_bytes() for path in (out, tmp_path / "resumed")}) == 1
    changed = our_steps(folder, data, tmp_path / "changed", **flags | dict(loraplus_lr_ratio=2), status=1)
    assert "loraplus_lr_ratio is 6" in changed.stderr
    denied = our_steps(folder, data, tmp_path / "denied", adapter=first, use_rslora=False, status=2)
    assert "was trained with it" in denied.stderr

    train("merge", model_name_or_path=folder, adapter=out, output_dir=tmp_path / "merged", device=None)
    merged = peft.PeftModel.from_pretrained(reference.load(folder), out).merge_and_unload()
    assert_close(reference.load(tmp_path / "merged").state_dict(), merged.state_dict(), 1e-6)
