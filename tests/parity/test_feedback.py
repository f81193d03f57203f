"""--task dpo and grpo against TRL's own trainers, which read the same records and pictures."""

import copy
import json
import shutil
from types import SimpleNamespace

import pytest
from support import feedback, reference
from support.checkpoints import checkpoint
from support.data import chat, write_records
from support.runs import Job

pytestmark = pytest.mark.reference

# A large epsilon keeps AdamW from turning the rounding of a gradient near zero into a whole step.
STEPS = dict(learning_rate=0.02, adam_epsilon=0.01, lr_scheduler_type="constant", logging_steps=1)
TARGETS = r".*language_model.*\.(q|k|v|o|gate|up|down)_proj"


@pytest.fixture(scope="module")
def model(request, tmp_path_factory):
    """Tuned a little, so that its answers have different lengths, and no placeholder of a picture."""
    folder = tmp_path_factory.mktemp("model")
    images = feedback.prompts(folder, 1)[0]["images"]
    texts = ["red", "It is red.", "green", "a cat", "blue.", "It is a square"]
    chats = [chat(feedback.QUESTION, text, images=images) for text in texts]
    flags = dict(data_path=write_records(folder / "train.jsonl", chats), learning_rate=6e-3, max_steps=30)
    flags |= dict(per_device_train_batch_size=6, freeze_vision_tower=True, lr_scheduler_type="constant")
    source = checkpoint(getattr(request, "param", "qwen2-vl"))
    Job(folder / "out", model_name_or_path=source, save_strategy="no", **flags).run()
    return folder / "out"


def rows(data):
    from datasets import Dataset
    from PIL import Image

    records = list(map(json.loads, data.read_text().splitlines()))
    return Dataset.from_list([r | {"images": [Image.open(data.parent / r["images"][0])]} for r in records])


def train_in_trl(kind, folder, network, data, scratch, settings, prepare=lambda trainer: None, **more):
    """Returns each step's log entry and its gradients before clipping."""
    import transformers
    import trl

    processor = transformers.AutoProcessor.from_pretrained(folder, padding_side="left")
    processor.image_processor = transformers.AutoImageProcessor.from_pretrained(folder, backend="pil")
    quiet = dict(report_to="none", save_strategy="no", disable_tqdm=True, gradient_checkpointing=False)
    quiet["router_aux_loss_coef"] = 0  # TRL would take the checkpoint's
    arguments = getattr(trl, f"{kind}Config")(scratch, use_cpu=True, bf16=False, **quiet, **settings)
    trainer = getattr(trl, f"{kind}Trainer")(
        network, args=arguments, train_dataset=rows(data), processing_class=processor, **more
    )
    gradients = []

    class Keeper(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, *_, **__):
            gradients.append({name: g.clone() for name, g in reference.gradients(trainer.model).items()})

    trainer.add_callback(Keeper())
    prepare(trainer)
    trainer.train()
    return [entry for entry in trainer.state.log_history if "loss" in entry], gradients


def train_here(folder, data, scratch, step, **flags):
    """The log, and the gradients of `step`, which a second run finds from the checkpoint before it."""
    from safetensors.torch import load_file

    job = Job(scratch / "out", model_name_or_path=folder, data_path=data, save_steps=step - 1, **flags).run()
    log, again = job.history(), scratch / "again"
    shutil.copytree(job.folder / f"checkpoint-{step - 1}", again / f"checkpoint-{step - 1}")
    job.run(output_dir=again, dump_gradients=scratch / "gradients")
    return log, load_file(scratch / "gradients")


def assert_same_log(ours, theirs, missing):
    assert len(ours) == len(theirs)
    for mine, entry in zip(ours, theirs, strict=True):
        keys = entry.keys() - missing - {"epoch", "num_tokens", "entropy", "step_time"}
        expected = {key: pytest.approx(entry[key], rel=1e-3, abs=1e-4) for key in keys}
        assert {key: mine.get(key) for key in keys} == expected


def with_our_adapter(network, folder, data, scratch, **flags):
    """peft's model with the random factors that vltune starts from."""
    import peft

    flags |= dict(learning_rate=0, max_steps=1, per_device_train_batch_size=8, save_strategy="no")
    Job(scratch / "start", model_name_or_path=folder, data_path=data, **flags).run()
    return peft.PeftModel.from_pretrained(network, scratch / "start", is_trainable=True)


PAIR_CASES = {
    "sigmoid_in_full": ({}, None),
    "ipo_with_a_new_adapter": (dict(loss_type=["ipo"], beta=0.4), "new"),
    "weighted_sum_from_an_adapter": (
        dict(loss_type=["sigmoid", "bco_pair", "sft"], loss_weights=[0.8, 0.2, 1.5]),
        "given",
    ),
}


@pytest.mark.parametrize("case", PAIR_CASES)
def test_dpo(case, model, tmp_path):
    settings, adapter = PAIR_CASES[case]
    settings = settings | STEPS | dict(per_device_train_batch_size=3, max_steps=2, max_grad_norm=0)
    settings |= dict(train_sampling_strategy="sequential")
    data, network, flags, more = feedback.pair_data(tmp_path, 3), reference.load(model), dict(task="dpo"), {}
    if adapter == "new":
        flags["lora_enable"] = True
        network = with_our_adapter(network, model, data, tmp_path, **flags)
    elif adapter == "given":
        flags["adapter"] = tmp_path / "adapter"
        network = reference.with_adapter(network, flags["adapter"], target_modules=TARGETS)
    else:
        more["ref_model"] = copy.deepcopy(network)
    log, gradients = train_here(model, data, tmp_path, 2, pack_tokens=150, **flags, **settings)
    theirs = train_in_trl("DPO", model, network, data, tmp_path / "trl", settings, **more)
    assert abs(log[1]["rewards/margins"]) > 0.01
    assert_same_log(log, theirs[0], {"logits/chosen", "logits/rejected", "mean_token_accuracy"})
    reference.assert_close(gradients, theirs[1][1])


@pytest.mark.parametrize("flags", [dict(loss_type="simpo"), dict(loss_type="orpo", beta=0.3)], ids=str)
def test_losses_without_a_reference(flags, model, tmp_path):
    """These two trainers take no pictures, so their loss functions get the dumps' log-probabilities."""
    import torch
    from safetensors.torch import load_file
    from support.programs import prep
    from trl.experimental.cpo import CPOConfig, CPOTrainer
    from trl.experimental.orpo import ORPOTrainer

    data, network = feedback.pair_data(tmp_path, 3), reference.load(model)
    prep("dump", model_name_or_path=model, data_path=data, task="dpo", output_dir=tmp_path / "dump")
    sums, counts = [], []
    for side in ("chosen", "rejected"):
        samples = [load_file(tmp_path / f"dump/{number}-{side}.safetensors") for number in range(3)]
        sums.append(-torch.stack([reference.summed_loss(network, sample) for sample in samples]))
        counts.append(torch.stack([(sample["labels"] != -100).sum() for sample in samples]))
    names = ("beta", "simpo_gamma", "label_smoothing", "alpha")
    trainer = SimpleNamespace(**{name: getattr(CPOConfig, name) for name in names} | flags)
    trainer.accelerator = SimpleNamespace(device="cpu")
    function = CPOTrainer.cpo_loss if flags["loss_type"] == "simpo" else ORPOTrainer.odds_ratio_loss
    losses, chosen, rejected, *odds = function(trainer, sums[0] / counts[0], sums[1] / counts[1])
    loss = -sums[0].sum() / counts[0].sum() - losses.mean() if odds else losses.mean()
    loss.backward()

    ours = reference.our_step(model, data, tmp_path / "out", task="dpo", **flags)
    assert ours[0] == pytest.approx(loss.item(), abs=reference.LOSS_TOLERANCE)
    reference.assert_close(ours[1], reference.gradients(network))
    keys = ["rewards/margins", "log_odds_ratio", "log_odds_chosen"]
    for key, value in zip(keys, [(chosen - rejected).mean(), *odds], strict=False):
        assert reference.log(tmp_path / "out", key) == [pytest.approx(value.item(), abs=1e-4)]


CLIPPED = dict(epsilon=0.02, epsilon_high=0.04)
REWARD_CASES = {
    "dapo_masked": dict(num_iterations=2, mask_truncated_completions=True, temperature=0.8, **CLIPPED),
    "grpo_with_a_reference": dict(
        loss_type="grpo", num_iterations=2, beta=0.3, scale_rewards="batch", **CLIPPED
    ),
    "dr_grpo_by_sequence_in_parts": dict(
        loss_type="dr_grpo",
        scale_rewards="none",
        importance_sampling_level="sequence",
        steps_per_generation=2,
        **CLIPPED,
    ),
}


@pytest.mark.parametrize("case", REWARD_CASES)
def test_grpo(case, model, tmp_path, monkeypatch):
    """TRL gets the answers that vltune drew, and calls the same reward functions."""
    settings = REWARD_CASES[case] | STEPS | dict(per_device_train_batch_size=8, max_steps=2, max_grad_norm=0)
    settings |= dict(
        learning_rate=0.002, num_generations=4, max_completion_length=4, reward_weights=[1.0, 0.5]
    )
    data, rewards = feedback.prompt_data(tmp_path, 4), feedback.reward_file(tmp_path)
    flags, network = dict(task="grpo", shuffle=False), reference.load(model)
    if "beta" in settings:
        flags["lora_enable"] = True
        network = with_our_adapter(network, model, data, tmp_path, **flags, reward_funcs=f"{rewards}:short")
    flags["reward_funcs"] = [f"{rewards}:odd", f"{rewards}:short"]
    log, gradients = train_here(model, data, tmp_path, 2, **flags, **settings)
    (answers,) = feedback.noted_answers(rewards)  # the second run drew none

    def replay(trainer):
        trainer._generate_single_turn = lambda *_: (answers, None, None)

    monkeypatch.setattr("trl.trainer.grpo_trainer.shuffle_sequence_dict", lambda batch: batch)
    exec(feedback.REWARDS, functions := {"__file__": rewards})
    settings["shuffle_dataset"] = False
    more = dict(reward_funcs=[functions["odd"], functions["short"]])
    theirs = train_in_trl("GRPO", model, network, data, tmp_path / "trl", settings, replay, **more)
    assert 0 < log[0]["completions/clipped_ratio"] < 1 and 0 < log[1]["clip_ratio/region_mean"] < 1
    assert_same_log(log, theirs[0], set())
    reference.assert_close(gradients, theirs[1][1])


@pytest.mark.parametrize("kind", ["DPO", "GRPO"])
def test_the_json_of_trls_config_is_a_config_file(kind, model, tmp_path):
    import trl
    from support.programs import train

    arguments = getattr(trl, f"{kind}Config")(tmp_path / "out", use_cpu=True, bf16=False, beta=0.25)
    (tmp_path / "trl.json").write_text(arguments.to_json_string())
    flags = dict(task=kind.lower(), model_name_or_path=model, lora_enable=True, dry_run=True)
    if kind == "GRPO":
        flags |= dict(data_path=feedback.prompt_data(tmp_path, 2), reward_funcs="cer")
    else:
        flags |= dict(data_path=feedback.pair_data(tmp_path, 2))
    assert "Steps: " in train(config=tmp_path / "trl.json", **flags).stderr


@pytest.mark.parametrize("model", ["qwen3.5-moe"], indirect=True)
def test_both_with_a_recurrent_state_and_experts(model, tmp_path_factory, monkeypatch):
    """The answers go on from the prompt's state, and the reference leaves out the experts' adapters."""
    test_dpo("sigmoid_in_full", model, tmp_path_factory.mktemp("dpo"))
    test_grpo("grpo_with_a_reference", model, tmp_path_factory.mktemp("grpo"), monkeypatch)
