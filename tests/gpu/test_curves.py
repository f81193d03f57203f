"""Hundreds of steps at the 2B model's widths, with four layers in each stack. Run with -s to see the figures.

The task is to name a disc's colour, and to go on with words that each allow two next ones.
"""

import random
import statistics
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import reference
from support.data import COLOURS, chat, picture, write_records
from support.gpu import DEVICE, MARKS, REHEARSING
from support.programs import needs_gpu, train

pytestmark = [*MARKS, pytest.mark.reference]

WORDS = ["sun", "moon", "tree", "river", "stone", "cloud", "bird", "road", "fire", "glass", "field"]
RATE, WARM_UP = 2e-4, 20


def write_task(folder, name, count):
    draw, colours, records = random.Random(name), list(COLOURS), []
    for number in range(count):
        colour, image = colours[number % len(colours)], f"{name}-{number % (50 * len(colours))}.png"
        if not (folder / image).exists():
            picture(folder / image, (112, 112), colour, seed=draw.getrandbits(32))
        words, at = [colour], number % len(colours)
        for _ in range(12):
            at = (3 * at + draw.choice([1, 5])) % len(WORDS)
            words.append(WORDS[at])
        records.append(chat("<image>What is this?", " ".join(words), images=[image]))
    return write_records(folder / f"{name}.jsonl", records)


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    model = tmp_path_factory.mktemp("model")
    preset, layers = ("qwen2-vl-tiny", 1) if REHEARSING else ("qwen2-vl-2b", 4)
    train("init", preset=preset, output_dir=model, decoder_layers=layers, tower_layers=layers, device=None)
    schedule = {"learning_rate": RATE, "warmup_steps": WARM_UP, "logging_steps": 1}
    return {
        "model_name_or_path": model,
        "device": DEVICE,
        "save_strategy": "no",
        "save_final_model": False,
        **schedule,
    }


def pytorch_curve(model, samples, steps, batch):
    """With float32 weights and bf16 autocast, as Trainer's --bf16 runs."""
    import torch
    import transformers

    optimizer = torch.optim.AdamW(model.cuda().parameters(), lr=RATE, weight_decay=0, fused=True)
    schedule = transformers.get_linear_schedule_with_warmup(optimizer, WARM_UP, steps)
    for step in range(steps):
        with torch.autocast("cuda", torch.bfloat16):
            loss = reference.backward(model, samples[step * batch : (step + 1) * batch])
        yield loss
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()


def window_means(losses, size=20):
    return [statistics.mean(losses[first : first + size]) for first in range(0, len(losses), size)]


@needs_gpu
def test_the_loss_follows_pytorch_for_200_steps(job, tmp_path):
    data, model = write_task(tmp_path, "train", 800), job["model_name_or_path"]
    train(
        **job,
        data_path=data,
        output_dir=tmp_path / "out",
        max_steps=200,
        per_device_train_batch_size=4,
        shuffle=False,
    )
    ours = window_means(reference.log(tmp_path / "out"))
    samples = reference.dump(model, data, tmp_path / "dump")
    theirs = window_means(list(pytorch_curve(reference.load(model), samples, 200, 4)))
    print(
        "\nmean loss of each 20 steps, ours and PyTorch's:",
        *(f"{a:.4f} {b:.4f}" for a, b in zip(ours, theirs, strict=True)),
        sep="\n",
    )
    assert theirs[-1] < theirs[0] / 5
    assert ours == pytest.approx(theirs, rel=0.05)


@needs_gpu
def test_fp8_and_bf16_state_end_where_bf16_does(job, tmp_path):
    data = {
        "data_path": write_task(tmp_path, "train", 4800),
        "eval_path": write_task(tmp_path, "held-out", 400),
    }
    kinds = {"bf16": {}, "fp8": {"fp8": True}, "bf16 state": {"state_precision": "bf16"}}

    def held_out_loss(kind, seed):
        output = tmp_path / f"{kind}-{seed}"
        train(
            **job,
            **data,
            **kinds[kind],
            output_dir=output,
            max_steps=300,
            per_device_train_batch_size=16,
            seed=seed,
        )
        assert reference.log(output, "eval_loss")[-1] < reference.log(output)[0] / 10
        return reference.log(output, "eval_loss")[-1]

    with ThreadPoolExecutor(3) as pool:
        losses = {kind: list(pool.map(held_out_loss, [kind] * 3, [1, 2, 3])) for kind in kinds}
    print("\nheld-out loss by seed:", losses)
    plain = statistics.mean(losses["bf16"])
    allowed = max(0.02 * plain, max(losses["bf16"]) - min(losses["bf16"]))
    for kind in ["fp8", "bf16 state"]:
        assert abs(statistics.mean(losses[kind]) - plain) <= allowed


def test_8_bit_adamw_ends_within_the_spread_between_seeds(job, tmp_path):
    steps, batch = (60, 2) if REHEARSING else (300, 16)
    flags = job | {
        "data_path": write_task(tmp_path, "train", steps * batch),
        "eval_path": write_task(tmp_path, "held-out", 10 * batch),
        "max_steps": steps,
        "per_device_train_batch_size": batch,
        **({"learning_rate": 3e-3, "max_pixels": 3136} if REHEARSING else {}),
    }

    def held_out_loss(optim, seed):
        output = tmp_path / f"{optim}-{seed}"
        train(**flags, optim=optim, seed=seed, output_dir=output)
        assert reference.log(output, "eval_loss")[-1] < reference.log(output)[0] / 2
        return reference.log(output, "eval_loss")[-1]

    with ThreadPoolExecutor(1 if REHEARSING else 3) as pool:
        plain, coded = (
            list(pool.map(held_out_loss, [optim] * 3, [1, 2, 3])) for optim in ("adamw_torch", "adamw_8bit")
        )
    print("\nheld-out loss by seed, with float32 and with 8-bit moments:", plain, coded)
    assert abs(statistics.mean(coded) - statistics.mean(plain)) <= max(plain) - min(plain)
