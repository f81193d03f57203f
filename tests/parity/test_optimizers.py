"""rsLoRA and LoRA+ against peft, and 8-bit AdamW against bitsandbytes, over several steps."""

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
    assert (
        len({(path / "adapter_model.safetensors").read_bytes() for path in (out, tmp_path / "resumed")}) == 1
    )
    changed = our_steps(folder, data, tmp_path / "changed", **flags | dict(loraplus_lr_ratio=2), status=1)
    assert "loraplus_lr_ratio is 6" in changed.stderr
    denied = our_steps(folder, data, tmp_path / "denied", adapter=first, use_rslora=False, status=2)
    assert "was trained with it" in denied.stderr

    train("merge", model_name_or_path=folder, adapter=out, output_dir=tmp_path / "merged", device=None)
    merged = peft.PeftModel.from_pretrained(reference.load(folder), out).merge_and_unload()
    assert_close(reference.load(tmp_path / "merged").state_dict(), merged.state_dict(), 1e-6)


def test_8_bit_adamw_moves_weights_as_bitsandbytes_does(data, tmp_path):
    """No matrix of this model is padded, so the blocks are the same."""
    import bitsandbytes
    import torch
    from safetensors.torch import load_file

    rope = {"rope_type": "default", "rope_theta": 1000.0, "mrope_section": [2, 3, 3]}
    folder = checkpoint("qwen2-vl", text=dict(hidden_size=96, intermediate_size=128, rope_parameters=rope))
    flags = dict(optim="adamw_bnb_8bit", freeze_vision_tower=True, freeze_merger=True, save_steps=STEPS)
    our_steps(folder, data, tmp_path / "out", **flags)
    state = load_file(tmp_path / f"out/checkpoint-{STEPS}/state/shard-00000.safetensors")
    samples = reference.dump(folder, data, tmp_path / "dump")

    def follow(kind):
        model = reference.train_only(reference.load(folder), lambda name: "visual" not in name)
        tensors = dict(model.named_parameters())
        coded = [name for name in tensors if f"first_codes/{name}@0" in state]
        groups = [tensors.pop(name) for name in coded], tensors.values()
        settings = dict(lr=RATE, eps=EPSILON, weight_decay=0)
        optimizers = kind(groups[0], **settings), torch.optim.AdamW(groups[1], **settings)
        start, changes = their_steps(model, samples, *optimizers)
        return {name: start[name] for name in coded}, {name: changes[name] for name in coded}

    with torch.compiler.set_stance("force_eager"):
        (start, theirs), (_, plain) = follow(bitsandbytes.optim.AdamW8bit), follow(torch.optim.AdamW)
    assert {name.split(".")[-2] for name in start} == {
        "lm_head",
        "o_proj",
        "gate_proj",
        "up_proj",
        "down_proj",
    }
    ours = moved(tmp_path / "out/model.safetensors", start)
    # The median leaves out the few elements whose second moment bitsandbytes rounds to zero.
    for name, change in theirs.items():
        assert (ours[name] - change).abs().median() < (plain[name] - change).abs().median() / 20, name
    assert_close(ours, plain, 0.1)
