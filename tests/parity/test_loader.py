"""vltune.Batches against transformers' processors, and under its Trainer against vltune-train."""

import itertools
import json
import os
import re
import signal
import socket
import sys
import threading

import pytest
from PIL import Image
from support import reference
from support.checkpoints import FAMILIES, checkpoint
from support.data import chat, chat_data, clip, picture, write_records
from support.hosts import Process, Processes, children_of, corrupt_picture, is_running, rank_environment
from support.package import package, python_path
from support.programs import ROOT, prep, train
from support.runs import Job

pytestmark = pytest.mark.reference
vltune = package()


@pytest.fixture(scope="module")
def flags(tmp_path_factory):
    data = chat_data(tmp_path_factory.mktemp("data"), 11)
    return dict(model_name_or_path=checkpoint("qwen2-vl"), data_path=data, per_device_train_batch_size=2)


@pytest.fixture(scope="module")
def numbered(flags, tmp_path_factory):
    """23 records that their lengths tell apart."""
    path = tmp_path_factory.mktemp("numbered") / "a.jsonl"
    return flags | dict(data_path=write_records(path, [chat("?", "x" + "\nx" * i) for i in range(23)]))


def lengths(batches):
    return [batch["attention_mask"].sum(1).tolist() for batch in batches if batch["labels"].max() >= 0]


def flat(batches):
    return sum(lengths(batches), [])


@pytest.mark.parametrize("family", FAMILIES)
def test_a_batch_is_the_processors(family, tmp_path):
    import torch
    import transformers

    folder, sizes = checkpoint(family), [(90, 60), (61, 117), (112, 84)]
    files = [picture(tmp_path / f"{i}.png", size, seed=i) for i, size in enumerate(sizes)]
    records = [chat("<image><image>Two?", "Yes.", images=["0.png", "1.png"]), chat("Hi", "Ho")]
    records += [chat("<image>What is in this picture?", "A disc.", images=["2.png"])]
    data = write_records(tmp_path / "a.jsonl", records)
    (batch,) = vltune.Batches(model_name_or_path=folder, data_path=data, shuffle=False)

    processor = transformers.AutoProcessor.from_pretrained(folder, padding_side="right")
    processor.image_processor = transformers.Qwen2VLImageProcessorPil.from_pretrained(folder)
    texts = [processor.apply_chat_template(record["messages"], tokenize=False) for record in records]
    texts = [text.replace("<image>", "<|vision_start|><|image_pad|><|vision_end|>") for text in texts]
    theirs = processor(text=texts, images=[*map(Image.open, files)], padding=True, return_tensors="pt")
    real = theirs["attention_mask"].bool()
    assert batch["attention_mask"].equal(theirs["attention_mask"]) and not real.all()
    assert (
        batch["input_ids"][real].equal(theirs["input_ids"][real]) and (batch["labels"][~real] == -100).all()
    )
    assert batch["image_grid_thw"].equal(theirs["image_grid_thw"])
    torch.testing.assert_close(batch["pixel_values"], theirs["pixel_values"], rtol=0, atol=1e-6)
    model = reference.load(folder)
    torch.testing.assert_close(model(**batch).logits[real], model(**theirs).logits[real], rtol=0, atol=1e-4)


@pytest.mark.parametrize("family", [*FAMILIES, "smolvlm"])
def test_video_and_pictures_give_vltunes_loss(family, tmp_path):
    clip(tmp_path / "a.mp4", frames=30, size=(112, 84))
    picture(tmp_path / "a.png", (150, 100))
    records = [chat("<video>What?", "Light.", videos=["a.mp4"]), chat("Hi", "Ho")]
    records += [chat("<video><image>And here?", "A disc.", videos=["a.mp4"], images=["a.png"])]
    if family == "smolvlm":
        records[::2] = [chat("<image>" * n + "What?", "A disc.", images=["a.png"] * n) for n in (1, 2)]
        train("init", preset="smolvlm-tiny", output_dir=tmp_path / "model", device=None)
    model = checkpoint(family) if family in FAMILIES else tmp_path / "model"
    given = dict(model_name_or_path=model, data_path=write_records(tmp_path / "a.jsonl", records))
    (batch,) = vltune.Batches(**given)
    loss = reference.load(model)(**batch).loss.item()
    assert loss == pytest.approx(
        vltune.evaluate(**given, device="cpu")["eval_loss"], abs=reference.LOSS_TOLERANCE
    )


TRAINING = dict(max_steps=7, learning_rate=1e-3, logging_steps=1, gradient_accumulation_steps=2, save_steps=4)


def arguments(folder, **more):
    import transformers

    quiet = dict(use_cpu=True, report_to="none", disable_tqdm=True)
    return transformers.TrainingArguments(str(folder), **TRAINING | quiet | more)


def losses(history):
    return {entry["step"]: entry["loss"] for entry in history if "loss" in entry}


@pytest.fixture(scope="module")
def ours(flags, tmp_path_factory):
    """Three steps make an epoch, and its last batch has one sample."""
    job = Job(tmp_path_factory.mktemp("ours"), **flags, **TRAINING, eval_path=flags["data_path"]).run()
    return job.state()["log_history"]


def test_trainers_follow_vltunes_losses_and_resume(flags, ours, tmp_path):
    import transformers

    def model():
        return reference.load(flags["model_name_or_path"])

    expected = pytest.approx(losses(ours), abs=reference.LOSS_TOLERANCE)
    batches = vltune.Batches(**flags)
    plain = arguments(tmp_path / "plain", per_device_train_batch_size=1)
    stock = transformers.Trainer(model(), plain, train_dataset=batches, data_collator=batches.collate)
    stock.train()
    assert losses(stock.state.log_history) == expected

    held_out = vltune.Batches(
        **flags, eval_path=flags["data_path"], split="eval", per_device_eval_batch_size=11
    )
    batches = vltune.Batches(**flags, decode_log=tmp_path / "resumed")
    trainer = vltune.Trainer(model(), arguments(tmp_path / "b"), train_dataset=batches, eval_dataset=held_out)
    trainer.train(resume_from_checkpoint=str(tmp_path / "plain/checkpoint-4"))
    assert losses(trainer.state.log_history) == expected
    assert trainer.evaluate()["eval_loss"] == pytest.approx(
        ours[-1]["eval_loss"], abs=reference.LOSS_TOLERANCE
    )
    places = [tuple(map(int, line.split()[1:3])) for line in (tmp_path / "resumed").read_text().splitlines()]
    assert min(places) == (1, 4) and len(set(places)) == len(places)


ON_TWO_RANKS = """
import json, sys, transformers, vltune
flags, training = map(json.loads, sys.argv[1:])
arguments = transformers.TrainingArguments(**training, use_cpu=True, ddp_backend="gloo")
model = transformers.AutoModelForImageTextToText.from_pretrained(flags["model_name_or_path"])
vltune.Trainer(model, arguments, train_dataset=vltune.Batches(**flags)).train()
"""


@pytest.mark.skipif(not os.environ.get("VLTUNE_LONG"), reason="starts PyTorch twice more")
def test_two_ranks_follow_them_too(flags, ours, tmp_path):
    """With one sample each, the second rank has none for an epoch's last batch."""
    training = dict(TRAINING, output_dir=tmp_path, save_steps=7, ddp_find_unused_parameters=True)
    words = [json.dumps(each, default=str) for each in (flags | {"per_device_train_batch_size": 1}, training)]
    with socket.create_server(("127.0.0.1", 0)) as free:
        meeting = {
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": str(free.getsockname()[1]),
            "GLOO_SOCKET_IFNAME": "lo",
        }
    with Processes() as processes:
        places = [python_path() | meeting | rank_environment(rank, 2) for rank in (0, 1)]
        for rank in [
            processes.add(Process([sys.executable, "-c", ON_TWO_RANKS, *words], env)) for env in places
        ]:
            assert rank.wait(timeout=300) == 0, rank.log
    history = json.loads((tmp_path / "checkpoint-7/trainer_state.json").read_text())["log_history"]
    assert losses(history) == pytest.approx(losses(ours), abs=reference.LOSS_TOLERANCE)


def test_an_epoch_has_every_sample_once_and_resumes_on_other_ranks(numbered):
    whole = vltune.Batches(**numbered)
    first, second = flat(whole), flat(whole)
    assert len(whole) == 12 and len(set(first)) == 23 and sorted(first) == sorted(second) and first != second
    whole.set_epoch(0)
    assert flat(itertools.islice(whole, 3)) == first[:6]
    state = json.loads(json.dumps(whole.state_dict()))

    ranks = [
        vltune.Batches(**numbered | {"per_device_train_batch_size": 4}, rank=r, world_size=3)
        for r in range(3)
    ]
    for rank in ranks:
        rank.load_state_dict(state)
        rank.set_epoch(0)
    steps = list(zip(*ranks, strict=True))
    assert flat(batch for step in steps for batch in step) == first[6:]
    assert len(steps) == 2 and (steps[1][2]["labels"] == -100).all()
    whole.load_state_dict(ranks[2].state_dict())
    assert flat(whole) == second

    with pytest.raises(vltune.UsageError, match="another seed"):
        vltune.Batches(**numbered, seed=1).load_state_dict(state)
    assert flat(vltune.Batches(**numbered, dataloader_drop_last=True)) == first[:22]
    assert flat(vltune.Batches(**numbered, val_size=5, split="eval")) == sorted(
        set(first) - set(flat(vltune.Batches(**numbered, val_size=5)))
    )


def test_hosts_and_a_cache_give_the_childs_batches(flags, tmp_path):
    def contents(**source):
        return [
            {name: tensor.tolist() for name, tensor in b.items()} for b in vltune.Batches(**flags | source)
        ]

    expected = contents()
    prep("cache", **flags, lmdb=tmp_path)
    assert contents(data_path=None, lmdb=tmp_path) == expected
    with Processes() as processes:
        hosts = [processes.host(**flags).address for _ in range(2)]
        assert contents(data_path=None, prep=hosts) == expected


def test_a_batch_that_is_kept_is_not_written_over(flags):
    batches = vltune.Batches(**flags)
    kept = [batch["pixel_values"][1:] for batch in batches if "pixel_values" in batch]
    batches.set_epoch(0)
    again = (batch["pixel_values"][1:] for batch in batches if "pixel_values" in batch)
    assert len(kept) > 4 and all(first.equal(second) for first, second in zip(kept, again, strict=True))


def test_bad_records_and_misuse(flags, tmp_path):
    import torch

    corrupt_picture(tmp_path / "bad.png")
    data = write_records(tmp_path / "a.jsonl", [chat("Hi", "Ho"), chat("<image>", "No.", images=["bad.png"])])
    with pytest.raises(vltune.Error, match="a.jsonl:2: .*bad.png.*--on_bad_record skip"):
        list(vltune.Batches(**flags | {"data_path": data}))
    assert len(flat(vltune.Batches(**flags | {"data_path": data}, on_bad_record="skip"))) == 1
    with pytest.raises(vltune.Error, match="absent.jsonl: cannot open"):
        vltune.Batches(**flags | {"data_path": tmp_path / "absent.jsonl"})
    for wrong, message in [({"max_pixls": 1}, "max_pixels"), ({"split": "eval"}, "no evaluation data")]:
        with pytest.raises(vltune.UsageError, match=message):
            vltune.Batches(**flags, **wrong)

    before = set(children_of([os.getpid()]))
    with vltune.Batches(**flags) as batches:
        (child,) = set(children_of([os.getpid()])) - before
        with pytest.raises(vltune.UsageError, match="num_workers=0"):
            next(iter(torch.utils.data.DataLoader(batches, batch_size=None, num_workers=1)))
        with pytest.raises(vltune.UsageError, match="one loop at a time"):
            list(zip(batches, batches, strict=True))
    assert not is_running(child)
    with pytest.raises(ValueError, match="closed"):
        list(batches)


def test_a_wait_for_hosts_can_be_interrupted(flags, tmp_path):
    former = signal.signal(signal.SIGUSR2, signal.default_int_handler)
    threading.Timer(0.3, signal.pthread_kill, [threading.get_ident(), signal.SIGUSR2]).start()
    with pytest.raises(KeyboardInterrupt):
        vltune.Batches(**flags, prep=f"ipc://{tmp_path}/nobody")
    signal.signal(signal.SIGUSR2, former)


def test_the_manuals_examples_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    (tmp_path / "MODEL").symlink_to(checkpoint("qwen2-vl"))
    chat_data(tmp_path, 3)
    names = {}
    exec("".join(re.findall(r"```python\n(.*?)```", (ROOT / "docs/python.md").read_text(), re.S)), names)
    assert len(names["answers"]) == 3 and (tmp_path / "trained/checkpoint-2").exists()
