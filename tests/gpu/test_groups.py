"""Answers that share their prompt's pass have the gradients of separate samples, and GRPO learns.

Run with -s to see the ratios and the rewards.
"""

import copy
import math
import os
import random
import statistics
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest
from support import feedback, reference
from support.data import picture, write_records
from support.gpu import DEVICE, MARKS, REHEARSING
from support.programs import TRAIN, prep, run
from support.runs import Job

pytestmark = [*MARKS, pytest.mark.reference]
at_2b_widths = pytest.mark.parametrize("folder", ["qwen2-vl-2b", "qwen3.5-2b"], indirect=True)
DPO = dict(task="dpo", device=DEVICE, state_precision="fp32")
DRAWS = int(os.environ.get("VLTUNE_DRAWS", 4))


def weighted_backward(model, samples):
    """In step 1 both losses have the gradient of a weighted sum of each answer's cross-entropy."""
    model.zero_grad()
    for sample, weight in samples:
        (weight * reference.summed_loss(model, sample)).backward()


def compare(model, samples, gradients, monkeypatch):
    import torch
    from support.rounding import Yardstick

    monkeypatch.setattr(reference, "backward", weighted_backward)
    try:
        yardstick = Yardstick(copy.deepcopy(model).to(DEVICE), samples, torch.bfloat16)
        assert sorted(gradients) == sorted(yardstick.exact)
        return yardstick.compare(gradients)
    finally:
        torch.cuda.empty_cache()


def prompts_in(folder, draw=0):
    """A long prompt, a short one, and one without a picture."""
    for number, (width, height) in enumerate([(1288, 728), (700, 500)]):
        size = (width // 8, height // 8) if REHEARSING else (width, height)
        picture(folder / f"{number}.png", size, seed=2 * draw + number)
    images = [["0.png"], ["1.png"], []]
    return [{"prompt": [feedback.say("user", "What is this?")], "images": files} for files in images]


def pairs_in(folder, draw=0):
    text = "A red disc lies on a bright and noisy ground, and it fills more than half of the width. "
    if draw:
        text = " ".join(random.Random(draw).sample(text.split(), len(text.split()))) + " "
    answers = [(text * 2, text[::-1]), ("No", text.upper()), (text, "0123456789")]
    dealt = zip(prompts_in(folder, draw), answers, strict=True)
    pairs = [prompt | dict(chosen=good, rejected=bad) for prompt, (good, bad) in dealt]
    return write_records(folder / "pairs.jsonl", pairs)


def step_on_pairs(folder, data, **flags):
    """The answers as weighted samples, and our gradients."""
    from safetensors.torch import load_file

    # A small beta keeps the rounding of the reference's pass out of the pairs' weights.
    loss, gradients = reference.our_step(folder, data, data.parent / "out", beta=0.01, **DPO, **flags)
    assert loss == pytest.approx(math.log(2), abs=0.002)
    prep("dump", model_name_or_path=folder, data_path=data, task="dpo", output_dir=data.parent / "dump")
    count = len(data.read_text().splitlines())
    return [
        (load_file(data.parent / f"dump/{number}-{side}.safetensors"), sign * 0.01 / 2 / count)
        for number in range(count)
        for side, sign in [("chosen", 1), ("rejected", -1)]
    ], gradients


@at_2b_widths
def test_pairs(folder, tmp_path, monkeypatch):
    """A few heads' numbers make up the error of a decay's gradient, so in one step the ratio is luck: between
    0.5 and 2.6 around a mean of 1. Those tensors meet a tighter bound over all steps, and all others the
    usual one in each."""
    from support.rounding import judge

    model, steps = reference.load(folder), []
    decays = [name for name, _ in model.named_parameters() if name.endswith(("A_log", "dt_bias"))]
    for draw in range(DRAWS if decays else 1):
        with tempfile.TemporaryDirectory(dir=tmp_path) as scratch:
            step = compare(model, *step_on_pairs(folder, pairs_in(Path(scratch), draw)), monkeypatch)
        steps.append({name: step.pop(name) for name in decays})
        judge(step)
    if decays:
        judge({name: np.linalg.norm([step[name] for step in steps], axis=0) for name in decays}, bound=1.5)


@at_2b_widths
def test_pairs_with_an_adapter(folder, tmp_path, monkeypatch):
    from support.rounding import judge

    data, adapter = pairs_in(tmp_path), tmp_path / "adapter"
    loss, _ = reference.our_step(folder, data, tmp_path / "new", lora_enable=True, **DPO)
    assert loss == pytest.approx(math.log(2), abs=0.02)  # a new adapter changes nothing but the rounding
    model = reference.with_adapter(
        reference.load(folder), adapter, r=16, target_modules=reference.PROJECTIONS
    )
    judge(compare(model, *step_on_pairs(folder, data, adapter=adapter), monkeypatch))


def answered(prompt, answer, image_token, stand_in):
    """An answer may hold the pictures' token as text, so the prompt marks them with one that none holds."""
    import torch

    ids, tokens = prompt["input_ids"], torch.tensor(answer)
    positions = prompt["position_ids"].max() + 1 + torch.arange(len(answer)).expand(3, -1)
    return prompt | {
        "input_ids": torch.cat([ids.masked_fill(ids == image_token, stand_in), tokens]),
        "labels": torch.cat([prompt["labels"], tokens]),
        "position_ids": torch.cat([prompt["position_ids"], positions], 1),
    }


@at_2b_widths
def test_generated_groups(folder, tmp_path, monkeypatch):
    from support.rounding import judge

    records = prompts_in(tmp_path)
    data = write_records(tmp_path / "prompts.jsonl", [record | {"colour": ""} for record in records])
    rewards, copies = feedback.reward_file(tmp_path), 4
    flags = dict(task="grpo", device=DEVICE, state_precision="fp32", shuffle=False, scale_rewards="none")
    flags |= dict(reward_funcs=f"{rewards}:odd", reward_python=sys.executable, num_generations=copies)
    flags |= dict(
        per_device_train_batch_size=copies * len(records), max_completion_length=20 if REHEARSING else 70
    )
    _, gradients = reference.our_step(folder, data, tmp_path / "out", **flags)
    (answers,) = feedback.noted_answers(rewards)
    prompts, model = reference.dump(folder, data, tmp_path / "dump", task="grpo"), reference.load(folder)
    used = set().union(*answers, *(prompt["input_ids"].tolist() for prompt in prompts))
    tokens = model.config.image_token_id, min(set(range(1000)) - used)
    model.config.image_token_id = tokens[1]
    values, samples = [sum(token % 2 for token in answer) / len(answer) for answer in answers], []
    for number, answer in enumerate(answers):
        first = number - number % copies
        advantage = values[number] - statistics.mean(values[first : first + copies])
        samples.append(
            (answered(prompts[number // copies], answer, *tokens), advantage / sum(map(len, answers)))
        )
    judge(compare(model, samples, gradients, monkeypatch))


def test_rewards_teach_a_random_model_to_look(tmp_path):
    """A third of the tokens count as each colour, and only the picture tells which is right."""
    run(
        TRAIN, "init", preset="qwen2-vl-tiny", decoder_layers=1, tower_layers=1, output_dir=tmp_path / "model"
    )
    short = dict(sizes=[(56, 56)], question="?")
    job = Job(
        tmp_path / "out",
        task="grpo",
        model_name_or_path=tmp_path / "model",
        data_path=feedback.prompt_data(tmp_path, 96, **short),
        eval_path=feedback.prompt_data(tmp_path, 48, "eval", **short),
        reward_funcs=f"{feedback.reward_file(tmp_path)}:right_third",
        reward_python=sys.executable,
        max_completion_length=1,
        system=".",
        num_generations=16,
        per_device_train_batch_size=192,
        max_steps=300,
        learning_rate=1e-3,
        logging_steps=20,
        eval_steps=300,
        eval_on_start=True,
        save_strategy="no",
        device=DEVICE,
    ).run()
    before, after = job.column("eval_reward")
    curve = " ".join(f"{reward:.2f}" for reward in job.column("reward"))
    print(
        f"\n  held out: {before:.3f} to {after:.3f} in {job.state()['train_runtime']:.1f} s; curve: {curve}"
    )
    assert before == pytest.approx(1 / 3, abs=0.06) and after > 0.9
