"""--task dpo and grpo against TRL's own trainers, which read the same records and pictures."""

import copy
import json
import shutil

import pytest
from support import feedback, reference
from support.checkpoints import checkpoint
from support.data import chat, write_records
from support.runs import Job

pytestmark = pytest.mark.reference

# A large epsilon keeps AdamW from turning the rounding of a gradient near zero into a whole step.
STEPS = dict(learning_rate=0.02, adam_epsilon=0.01, lr_scheduler_type="constant", logging_steps=1)
QUIET = dict(use_cpu=True, bf16=False, gradient_checkpointing=False)
QUIET |= dict(report_to="none", save_strategy="no", disable_tqdm=True)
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


def load_processor(folder, padding_side):
    import transformers

    processor = transformers.AutoProcessor.from_pretrained(folder, padding_side=padding_side)
    processor.image_processor = transformers.AutoImageProcessor.from_pretrained(folder, backend="pil")
    return processor


def log_and_gradients(trainer):
    """Trains, and returns each step's log entry and its gradients before clipping."""
    import transformers

    gradients = []

    class Keeper(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, *_, **__):
            gradients.append({name: g.clone() for name, g in reference.gradients(trainer.model).items()})

    trainer.add_callback(Keeper())
    trainer.train()
    return [entry for entry in trainer.state.log_history if "loss" in entry], gradients


def train_in_trl(kind, folder, network, data, scratch, settings, prepare=lambda trainer: None, **more):
    import trl

    # TRL would take the checkpoint's balance loss.
    arguments = getattr(trl, f"{kind}Config")(scratch, router_aux_loss_coef=0, **QUIET, **settings)
    more |= dict(train_dataset=rows(data), processing_class=load_processor(folder, "left"))
    trainer = getattr(trl, f"{kind}Trainer")(network, args=arguments, **more)
    prepare(trainer)
    return log_and_gradients(trainer)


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


def text_trainer_on_pictures(kind, folder, network, data, settings, hides_prompt):
    """TRL's CPOTrainer and ORPOTrainer hand a model only tokens, so a hook adds the pixels of the one batch.

    ORPOTrainer takes its cross-entropy's targets from `input_ids`. Those that are not to count, a picture's
    placeholders or the whole prompt, are -100 there, and the hook gives the model the real ones.
    """
    import torch
    import trl.experimental.cpo
    import trl.experimental.orpo

    processor, records = load_processor(folder, "right"), rows(data)

    def encode(chats, images, **more):
        texts = processor.apply_chat_template(chats, tokenize=False, **more)
        return processor(text=texts, images=images, padding=True, return_tensors="pt")

    pictures = list(records["images"])
    chats = [record["prompt"] + record[side] for side in ("chosen", "rejected") for record in records]
    inputs = encode([with_picture(chat) for chat in chats], pictures * 2)
    prompts = encode([with_picture(r["prompt"]) for r in records], pictures, add_generation_prompt=True)
    ids, mask = inputs["input_ids"], inputs["attention_mask"]
    in_prompt = torch.arange(ids.shape[1]) < prompts["attention_mask"].sum(1).repeat(2)[:, None]
    columns = dict(
        input_ids=ids.masked_fill(in_prompt if hides_prompt else ids == network.config.image_token_id, -100),
        attention_mask=mask,
        labels=ids.masked_fill(in_prompt | (mask == 0), -100),
    )
    batch = {
        f"{side}_{name}": half
        for name, column in columns.items()
        for side, half in zip(("chosen", "rejected"), column.chunk(2), strict=True)
    }
    network.register_forward_pre_hook(lambda _, __, named: ((), named | dict(inputs)), with_kwargs=True)
    module = getattr(trl.experimental, kind.lower())
    return getattr(module, f"{kind}Trainer")(
        network,
        getattr(module, f"{kind}Config")(
            data.parent / "trl", remove_unused_columns=False, **QUIET, **settings
        ),
        data_collator=lambda _: batch,
        train_dataset=records.remove_columns("images"),
        processing_class=processor.tokenizer,
    )


def with_picture(chat):
    parts = [{"type": "image"}, {"type": "text", "text": chat[0]["content"]}]
    return [chat[0] | {"content": parts}, *chat[1:]]


# The trainer, the settings of both sides, and our own flags.
REFERENCE_FREE_CASES = {
    "simpo": ("CPO", dict(loss_type="simpo", cpo_alpha=0), {}),
    "simpo_with_cross_entropy": ("CPO", dict(loss_type="simpo", cpo_alpha=0.7, beta=2, simpo_gamma=1), {}),
    "orpo": ("ORPO", {}, dict(loss_type="orpo")),
    "orpo_on_prompt": ("ORPO", dict(beta=0.3), dict(loss_type="orpo", orpo_on_prompt=True)),
}


@pytest.mark.parametrize("case", REFERENCE_FREE_CASES)
def test_losses_without_a_reference(case, model, tmp_path):
    kind, settings, flags = REFERENCE_FREE_CASES[case]
    settings = settings | STEPS | dict(per_device_train_batch_size=3, max_steps=2, max_grad_norm=0)
    data = feedback.pair_data(tmp_path, 3)
    records = list(map(json.loads, data.read_text().splitlines()))
    records[1]["prompt"] += [feedback.say("assistant", "Which?"), feedback.say("user", "The round one.")]
    write_records(data, records)
    log, gradients = train_here(model, data, tmp_path, 2, task="dpo", pack_tokens=300, **flags, **settings)
    trainer = text_trainer_on_pictures(kind, model, reference.load(model), data, settings, case == "orpo")
    theirs = log_and_gradients(trainer)
    unlogged = {"nll_loss"} if case == "simpo" else set()  # TRL logs 0 where it has no weight
    assert_same_log(log, theirs[0], {"logits/chosen", "logits/rejected"} | unlogged)
    reference.assert_close(gradients, theirs[1][1])


@pytest.mark.parametrize("stored", [False, True])
def test_the_prompt_counts_for_no_other_loss_of_a_sum(stored, model, tmp_path):
    data = feedback.pair_data(tmp_path, 3)

    def step(name, **flags):
        flags |= dict(task="dpo", lora_enable=True, precompute_ref_log_probs=stored)
        return reference.our_step(model, data, tmp_path / name, **flags)

    others, orpo = step("a", loss_type="ipo,sft"), step("b", loss_type="orpo", orpo_on_prompt=True)
    loss, gradients = step("c", loss_type="ipo,sft,orpo", loss_weights="1,1,4", orpo_on_prompt=True)
    assert loss == pytest.approx(others[0] + 4 * orpo[0], abs=reference.LOSS_TOLERANCE)
    reference.assert_close(gradients, {name: others[1][name] + 4 * orpo[1][name] for name in gradients})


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
    with monkeypatch.context() as patch:
        # In this model the usual step would magnify the first gradient's rounding up to a hundredfold.
        patch.setitem(STEPS, "learning_rate", 0.005)
        test_dpo("sigmoid_in_full", model, tmp_path_factory.mktemp("dpo"))
    test_grpo("grpo_with_a_reference", model, tmp_path_factory.mktemp("grpo"), monkeypatch)
