"""The flags and the schedules of transformers' trainer."""

import dataclasses
import json

import pytest
from support import reference
from support.checkpoints import checkpoint
from support.data import SIZES, chat, picture, write_records
from support.programs import TRAIN, run, train
from support.runs import Job

pytestmark = pytest.mark.reference

# Those of 4.45 to 4.57 that transformers 5 no longer has.
EARLIER_FLAGS = """
overwrite_output_dir evaluation_strategy per_gpu_train_batch_size per_gpu_eval_batch_size warmup_ratio
logging_dir save_safetensors no_cuda use_mps_device jit_mode_eval use_ipex fp16_opt_level
half_precision_backend tpu_num_cores tpu_metrics_debug past_index fsdp_min_num_params tp_size
fsdp_transformer_layer_cls_to_wrap adafactor group_by_length use_legacy_prediction_loop
include_inputs_for_metrics fp16_backend push_to_hub_model_id push_to_hub_organization push_to_hub_token
mp_parameters torchdynamo ray_scope dispatch_batches split_batches include_tokens_per_second
"""


def test_every_flag_is_known():
    from transformers import TrainingArguments

    names = [field.name for field in dataclasses.fields(TrainingArguments) if field.init]
    assert len(names) > 100
    logs = [run(TRAIN, f"--{name}=1", status=2).stderr for name in names + EARLIER_FLAGS.split()]
    assert [log for log in logs if "unknown option" in log] == []


@pytest.mark.parametrize(
    ("name", "warmup", "arguments"),
    [
        ("linear", {"warmup_ratio": 0.1}, {}),
        ("cosine", {"warmup_steps": 0.3}, {}),
        ("cosine", {}, {"num_cycles": 1.5}),
        ("cosine_with_restarts", {"warmup_steps": 2}, {"num_cycles": 3}),
        ("polynomial", {"warmup_steps": 2}, {"power": 2.0, "lr_end": 1e-5}),
        ("constant", {"warmup_steps": 3}, {}),
        ("constant_with_warmup", {"warmup_steps": 3, "warmup_ratio": 0.9}, {}),
        ("inverse_sqrt", {"warmup_steps": 3}, {}),
        ("cosine_with_min_lr", {"warmup_steps": 3}, {"min_lr": 2e-4}),
        ("cosine_warmup_with_min_lr", {"warmup_steps": 3}, {"min_lr_rate": 0.1}),
        ("cosine_warmup_with_min_lr", {"warmup_steps": 3}, {"min_lr_rate": 0.1, "warmup_lr_rate": 0.2}),
        ("warmup_stable_decay", {"warmup_steps": 3}, {"num_decay_steps": 4, "warmup_type": "1-sqrt"}),
        (
            "warmup_stable_decay",
            {"warmup_steps": 2},
            {"num_decay_steps": 4, "num_stable_steps": 2, "decay_type": "1-sqrt", "min_lr_ratio": 0.1},
        ),
    ],
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_schedule(tmp_path, name, warmup, arguments):
    import torch
    from transformers import TrainingArguments, get_scheduler

    steps = 13
    given = TrainingArguments(
        tmp_path, warmup_steps=warmup.get("warmup_steps", warmup.get("warmup_ratio", 0))
    )
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1e-3)
    schedule = get_scheduler(name, optimizer, given.get_warmup_steps(steps), steps, arguments)
    expected = [1e-3 * schedule.lr_lambdas[0](step) for step in range(steps)]

    data = write_records(tmp_path / "a.jsonl", [chat("Hi", "Ho")])
    flags = {"data_path": data, "max_steps": steps, "save_strategy": "no", "save_final_model": False}
    job = Job(
        tmp_path / "out", **flags, **warmup, lr_scheduler_type=name, lr_scheduler_kwargs=json.dumps(arguments)
    )
    assert job.run().column("learning_rate") == pytest.approx(expected, rel=1e-13, abs=1e-20)


@pytest.mark.parametrize(("family", "reduction"), [("qwen2-vl", None), ("qwen2.5-vl", "micro_batch")])
def test_the_log_is_the_trainers(family, reduction, tmp_path):
    """With a short step at each epoch's end, and a last epoch that is not whole."""
    import transformers

    records = [
        chat("<image>What?", "A cat. " * (1 + i), images=[picture(tmp_path / f"{i}.png", size).name])
        for i, size in enumerate(SIZES)
    ]
    folder, data = checkpoint(family), write_records(tmp_path / "a.jsonl", records)
    flags = dict(
        per_device_train_batch_size=1,
        gradient_accumulation_steps=3,
        num_train_epochs=2.5,
        train_sampling_strategy="sequential",
        learning_rate=1e-3,
        warmup_steps=2,
        logging_steps=1,
        save_strategy="no",
        use_cpu=True,
    )
    train(
        model_name_or_path=folder,
        data_path=data,
        output_dir=tmp_path / "out",
        loss_reduction=reduction,
        **flags,
    )

    model = reference.load(folder)
    trainer = transformers.Trainer(
        model,
        transformers.TrainingArguments(tmp_path / "theirs", remove_unused_columns=False, **flags),
        train_dataset=reference.dump(folder, data, tmp_path / "dump"),
        data_collator=lambda batch: reference.inputs(model, batch[0]) | {"labels": batch[0]["labels"][None]},
    )
    trainer.train()
    for key in ("loss", "grad_norm", "learning_rate"):
        expected = [entry[key] for entry in trainer.state.log_history if key in entry]
        assert len(expected) == 5
        assert reference.log(tmp_path / "out", key) == pytest.approx(expected, rel=2e-5), key
