"""PyTorch as the reference: one checkpoint and its samples through transformers, and through our step."""

import json
import re
import sys
from pathlib import Path

from support.programs import prep, train

LOSS_TOLERANCE = 1e-4
GRADIENT_TOLERANCE = 1e-3
PROJECTIONS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
DELTA_NET = ["out_proj", "in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a"]
DECODER = ".*(language|text)_model.*"

# transformers would call their kernels, which take minutes to compile and round float32.
sys.modules.update(fla=None, causal_conv1d=None)


def dump(model, data, folder, **flags):
    """The data's samples, in order, as vltune-prep gives them to the model."""
    from safetensors.torch import load_file

    prep("dump", model_name_or_path=model, data_path=data, output_dir=folder, **flags)
    return [load_file(path) for path in sorted(Path(folder).glob("*.safetensors"), key=lambda p: int(p.stem))]


def load(folder):
    """The checkpoint as a float32 PyTorch model. It must have no missing and no unexpected key."""
    import torch
    import transformers

    from support import mplug_owl

    if json.loads((Path(folder) / "config.json").read_text())["model_type"] == "mplug-owl":
        return mplug_owl.load(folder)
    model, report = transformers.AutoModelForImageTextToText.from_pretrained(
        folder, dtype=torch.float32, experts_implementation="eager", output_loading_info=True
    )
    assert not any(report.values()), report
    return model


def inputs(model, sample):
    """A sample as a batch of one, on the model's device."""
    device = next(model.parameters()).device
    batch = {name: value.to(device) for name, value in sample.items() if name != "labels"}
    batch["input_ids"] = batch["input_ids"][None]
    if getattr(getattr(model, "config", None), "model_type", None) in ("idefics3", "smolvlm"):
        return {name: batch[name][None] for name in batch.keys() & {"pixel_values"}} | {
            "input_ids": batch["input_ids"]
        }
    batch["position_ids"] = batch["position_ids"][:, None]
    return batch


def summed_loss(model, sample, label_smoothing=0.0):
    import torch

    logits = model(**inputs(model, sample), use_cache=False).logits[0, :-1].float()
    labels = sample["labels"][1:].to(logits.device)
    return torch.nn.functional.cross_entropy(logits, labels, reduction="sum", label_smoothing=label_smoothing)


def backward(model, samples, **options):
    """One mean over all labels, a sample at a time. Returns it, and leaves its gradient in the model."""
    labels = sum(int((sample["labels"] != -100).sum()) for sample in samples)
    model.zero_grad()
    total = 0.0
    for sample in samples:
        loss = summed_loss(model, sample, **options) / labels
        if loss.requires_grad:
            loss.backward()
        total += loss.item()
    return total


def plain_name(name):
    """A tensor's name without what peft adds in memory or in its files."""
    return re.sub(r"base_model\.model\.|\.modules_to_save|\.base_layer(?!\.lora_)|\.default", "", name)


def gradients(model):
    """Of every trained tensor by its plain name, in float32; zero where no sample reached it."""
    import torch

    return {
        plain_name(name): (torch.zeros_like(tensor) if tensor.grad is None else tensor.grad).float()
        for name, tensor in model.named_parameters()
        if tensor.requires_grad
    }


def train_only(model, chosen):
    """Freezes every tensor whose name `chosen` refuses."""
    for name, tensor in model.named_parameters():
        tensor.requires_grad_(bool(chosen(name)))
    return model


def targets_in(model, start=".*", experts=True):
    """peft's settings for every projection, and for the experts."""
    names = "|".join([*PROJECTIONS, *(rf"linear_attn\.{name}" for name in DELTA_NET)])
    tensors = [name for name, _ in model.named_parameters() if experts and ".experts." in name]
    return dict(target_modules=rf"{start}\.({names})", target_parameters=tensors or None)


def with_adapter(model, folder, **config):
    """Adds an adapter in which no factor is zero, so that all have a gradient, and saves it by peft."""
    import peft
    import torch

    torch.manual_seed(3)
    model = peft.get_peft_model(model, peft.LoraConfig(**{"r": 5, "lora_alpha": 12, **config}))
    for name, tensor in model.named_parameters():
        if "lora_B" in name or "lora_embedding_A" in name:
            torch.nn.init.normal_(tensor, std=0.02)
        if "lora_" in name:
            tensor.data = tensor.data.bfloat16().float()  # so that a GPU starts from the same values
    model.save_pretrained(folder, save_embedding_layers=False)
    return model


def log(folder, key="loss"):
    history = json.loads((Path(folder) / "trainer_state.json").read_text())["log_history"]
    return [entry[key] for entry in history if key in entry]


def our_step(model, data, folder, **flags):
    """The loss and the gradients of one step of vltune-train, by default on all of the data."""
    from safetensors.torch import load_file

    file = Path(f"{folder}-gradients.safetensors")
    settings = dict(
        per_device_train_batch_size=len(Path(data).read_text().splitlines()),
        max_steps=1,
        logging_steps=1,
        save_strategy="no",
        save_final_model=False,
        report_to="none",
    )
    train(
        model_name_or_path=model, data_path=data, output_dir=folder, dump_gradients=file, **settings | flags
    )
    return log(folder)[0], load_file(file)


def errors(ours, theirs):
    """Each tensor's distance in relative norm. Both sides must have the same names and shapes.

    A gradient that is zero by its formula, as a key bias's without rotary positions, is rounding noise on
    both sides. So a norm counts as at least a hundred-thousandth of the largest.
    """
    assert sorted(ours) == sorted(theirs), set(ours) ^ set(theirs)
    assert [name for name in ours if ours[name].shape != theirs[name].shape] == []
    floor = 1e-5 * max(tensor.norm().item() for tensor in theirs.values())
    assert floor > 0
    return {
        name: (ours[name] - tensor).norm().item() / max(tensor.norm().item(), floor)
        for name, tensor in theirs.items()
    }


def assert_close(ours, theirs, tolerance=GRADIENT_TOLERANCE):
    far = {name: error for name, error in errors(ours, theirs).items() if not error <= tolerance}
    assert not far, far


def assert_same_step(ours, model, samples, **options):
    """`ours` is what our_step() gave."""
    loss = backward(model, samples, **options)
    assert abs(ours[0] - loss) <= LOSS_TOLERANCE, (ours[0], loss)
    assert_close(ours[1], gradients(model))


def move_weights(file, change):
    """Adds `change`, tensors by their plain names, to a safetensors file."""
    from safetensors.torch import load_file, save_file

    tensors = {name: tensor + change.get(plain_name(name), 0) for name, tensor in load_file(file).items()}
    save_file(tensors, file, metadata={"format": "pt"})


def assert_slope(loss_after, gradient, rise=2e-3):
    """Checks a gradient by a central difference along itself, where PyTorch cannot draw our dropout masks."""
    squared = sum(tensor.double().square().sum().item() for tensor in gradient.values())
    up, down = (
        loss_after({name: tensor * (sign * rise / squared) for name, tensor in gradient.items()})
        for sign in (1, -1)
    )
    assert abs((up - down) / (2 * rise) - 1) < 2e-3, (up - down) / (2 * rise)
