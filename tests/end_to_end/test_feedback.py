"""--task dpo and grpo as a user meets them: records, hosts, ranks, restarts, reports and failing rewards."""

import base64
import json
import shutil
import sys
import zlib

import pytest
from PIL import ExifTags, Image
from support import feedback
from support.data import chat, picture, write_records
from support.feedback import say
from support.hosts import Processes, is_running, wait_until
from support.media import needs_pdf
from support.programs import TRAIN, prep, run, train
from support.runs import Job, assert_close, assert_identical, narrow_model


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return narrow_model(tmp_path_factory.mktemp("model"))


# Records

ASKED, GOOD, BAD = say("user", "<image>Who?"), say("assistant", "A cat."), say("assistant", "A dog.")
PAIRS = [
    {"prompt": [ASKED], "chosen": [GOOD], "rejected": [BAD]},
    {"chosen": [ASKED, GOOD], "rejected": [ASKED, BAD]},
    {"prompt": "Who?", "chosen": [ASKED, GOOD], "rejected": [ASKED, BAD], "messages": [ASKED, GOOD]},
    {"question": "Who?", "chosen": "A cat.", "rejected": "A dog."},
    {"instruction": "<image>Who?", "input": "", "chosen": "A cat.", "rejected": "A dog."},
    {
        "conversations": [{"from": "human", "value": "<image>Who?"}],
        "chosen": {"from": "gpt", "value": "A cat."},
        "rejected": {"from": "gpt", "value": "A dog."},
    },
    {"messages": [ASKED, GOOD], "rejected_response": "A dog."},
    {"messages": [ASKED, GOOD], "rejected_messages": [ASKED, BAD], "rejected_images": ["a.png"]},
    {"query": "<image>Who?", "response": "A cat.", "rejected_response": "A dog."},
    {"prompt": json.dumps([ASKED]), "chosen": json.dumps([GOOD]), "rejected": json.dumps([BAD])},
]


def test_every_shape_of_pair_gives_the_two_supervised_samples(model, tmp_path):
    picture(tmp_path / "a.png")
    alone = [{"messages": [ASKED, answer]} for answer in (GOOD, BAD)]
    for task, records in {"sft": alone, "dpo": PAIRS}.items():
        data = write_records(tmp_path / f"{task}.jsonl", [r | {"images": ["a.png"]} for r in records])
        log = prep("dump", model_name_or_path=model, data_path=data, task=task, output_dir=tmp_path / task)
        assert "warning" not in log.stderr
    for number in range(len(PAIRS)):
        for same, side in enumerate(["chosen", "rejected"]):
            ours = tmp_path / f"dpo/{number}-{side}.safetensors"
            assert ours.read_bytes() == (tmp_path / f"sft/{same}.safetensors").read_bytes(), ours


def test_show_marks_only_the_last_answers_and_cuts_each_alone(model, tmp_path):
    record = chat("Hi", "Hello", "And?", "Good" * 30, rejected_response="Bad")
    flags = dict(model_name_or_path=model, data_path=write_records(tmp_path / "a.jsonl", [record]))
    text = prep("show", task="dpo", **flags).stdout
    assert text.count("⟦") == 3 and "── Chosen ──\n⟦Good" in text and "── Rejected ──\n⟦Bad<|im_end|>" in text
    prompt = prep("show", task="grpo", **flags).stdout
    assert prompt.count("⟦") == 1 and prompt.endswith("And?<|im_end|>\n<|im_start|>assistant\n\n")
    limit = int(prompt.split(": ")[1].split()[0]) + 8
    text = prep("show", task="dpo", max_length=limit, on_overlength="truncate", **flags).stdout
    assert "Good" * 10 not in text and "⟦Bad<|im_end|>" in text


def test_check_names_each_record_that_is_no_pair(model, tmp_path):
    hello = say("user", "Hi")
    causes = {
        "the record is no pair": chat("Hi", "Ho"),
        'no "chosen" one': {"prompt": "Hi", "rejected": "Ha"},
        '"rejected" must be text': {"prompt": "Hi", "chosen": "Ho", "rejected": 3},
        "must share a prompt": {"chosen": [hello, GOOD], "rejected": [say("user", "Hey"), BAD]},
        "other pictures": chat("Hi", "Ho", rejected_response="Ha", rejected_images=["b.png"]),
        "does not end in an answer": {"prompt": [hello], "chosen": [GOOD, hello], "rejected": [BAD]},
        "cannot continue one": {"prompt": [hello, GOOD], "chosen": "Ho", "rejected": "Ha"},
        "no question": {"chosen": "The sky is blue.", "rejected": "The sky is green."},
        "with the rejected answer": {"prompt": "Hi", "chosen": "Ho", "rejected": "long " * 200},
    }
    data = write_records(tmp_path / "a.jsonl", causes.values())
    done = prep("check", model_name_or_path=model, data_path=data, task="dpo", max_length=150, status=1)
    for number, cause in enumerate(causes, 1):
        assert any(f"a.jsonl:{number}:" in s and cause in s for s in done.stdout.splitlines()), done.stdout


# Runs

TASKS = {
    "dpo": dict(loss_type=["sigmoid", "sft"], per_device_train_batch_size=4),
    "grpo": dict(
        per_device_train_batch_size=8,
        num_generations=4,
        max_completion_length=5,
        num_iterations=2,
        steps_per_generation=2,
        lora_enable=True,
        beta=0.1,
    ),
}
DATA_FLAGS = ("task", "data_path", "eval_path")


@pytest.fixture(scope="module", params=TASKS)
def unbroken(request, model, tmp_path_factory):
    """Its checkpoints lie within a rollout, within an interval of the log, and past an epoch's end."""
    task, folder = request.param, tmp_path_factory.mktemp(request.param)
    make = feedback.pair_data if task == "dpo" else feedback.prompt_data
    flags = dict(task=task, data_path=make(folder, 7), eval_path=make(folder, 3, "eval"), **TASKS[task])
    if task == "grpo":
        flags |= dict(reward_funcs=f"{feedback.reward_file(folder)}:odd", reward_python=sys.executable)
    flags |= dict(max_steps=10, save_steps=3, logging_steps=2, eval_steps=5, adam_epsilon=1e-4)
    return Job(folder / "out", model_name_or_path=model, **flags).run()


def like(unbroken, folder, **flags):
    return Job(folder, **unbroken.flags | {"output_dir": folder} | flags)


def test_a_killed_run_resumes_to_the_same_bits(unbroken, tmp_path):
    job = like(unbroken, tmp_path / "out")
    with Processes() as processes:
        (trainer,) = job.start(processes)
        wait_until(job.checkpoints, 60)
        trainer.kill()
    job.run()
    assert "Computing the reference" not in job.log
    assert_identical(job.weights(), unbroken.weights())
    assert job.history() == unbroken.history()


@pytest.mark.parametrize("step", [3, 9])
def test_a_checkpoint_alone_is_enough(step, unbroken, tmp_path):
    shutil.copytree(unbroken.folder / f"checkpoint-{step}", tmp_path / f"checkpoint-{step}")
    (tmp_path / "reference_log_probs").write_bytes(b"damaged")
    job = like(unbroken, tmp_path).run()
    assert_identical(job.weights(), unbroken.weights())
    assert job.history() == unbroken.history()


def test_two_hosts_of_which_one_has_a_cache_change_nothing(unbroken, model, tmp_path):
    data = {name: unbroken.flags[name] for name in DATA_FLAGS} | {"model_name_or_path": model}
    prep("cache", lmdb=tmp_path / "cache", **data)
    with Processes() as processes:
        hosts = [processes.host(**data), processes.host(lmdb=tmp_path / "cache")]
        addresses = ",".join(host.address for host in hosts)
        job = like(unbroken, tmp_path / "out", prep=addresses, **dict.fromkeys(DATA_FLAGS)).run()
    assert_identical(job.weights(), unbroken.weights())


def test_two_ranks_and_small_packs_match_one(unbroken, tmp_path):
    """They also take over a rollout that one rank drew. Its groups are now cut, to fit."""
    shutil.copytree(unbroken.folder / "checkpoint-3", tmp_path / "checkpoint-3")
    half, dpo = unbroken.flags["per_device_train_batch_size"] // 2, unbroken.flags["task"] == "dpo"
    largest = int(unbroken.log.split("largest ")[1].split()[0].strip(",;"))
    flags = dict(zero_stage=3) if dpo else dict(zero_stage=2, pack_tokens=largest + 5)
    job = like(unbroken, tmp_path, per_device_train_batch_size=half, **flags).run_ranks(2)
    assert_close(job.weights(), unbroken.weights(), 2e-5)
    for ours, expected in zip(job.history(), unbroken.history(), strict=True):
        for entry in (ours, expected):
            entry.pop("num_tokens", None)
        assert ours == pytest.approx(expected, rel=1e-3, abs=1e-4)


def test_eval_predict_and_the_report_take_the_same_flags(unbroken):
    flags = unbroken.flags | dict(max_completion_length=5)
    key = "eval_logps/chosen" if flags["task"] == "dpo" else "eval_reward"
    metrics = json.loads(train("eval", **flags, metrics="cer").stdout)
    assert metrics[key] == pytest.approx(unbroken.column(key)[-1], abs=1e-4)
    assert metrics["eval_samples"] == 3 and "eval_cer" in metrics
    assert len(train("predict", **flags).stdout.splitlines()) == 3
    run(TRAIN, "report", unbroken.folder)
    page = (unbroken.folder / "report.html").read_text()
    assert feedback.QUESTION in page and "data:image/jpeg" in page and ", reward " in page and key in page


def test_a_run_that_takes_up_the_prompts_labels_gets_room_for_them(model, tmp_path):
    """The first plan has room for the labels of any one pair with its prompt, but not for those of a pack."""
    flags = dict(task="dpo", loss_type="orpo", per_device_train_batch_size=8, max_steps=2, save_steps=1)
    job = Job(tmp_path / "out", model_name_or_path=model, data_path=feedback.pair_data(tmp_path, 8), **flags)
    job.run()
    shutil.copytree(job.folder / "checkpoint-1", tmp_path / "on/checkpoint-1")
    changed = like(job, tmp_path / "on", orpo_on_prompt=True, allow_changes=True).run()
    assert changed.column("logps/chosen") == pytest.approx(job.column("logps/chosen"), abs=1e-5)
    assert changed.column("nll_loss")[1] != job.column("nll_loss")[1]


@pytest.fixture
def job(model, tmp_path):
    records = [r | {"answer": "a"} for r in feedback.prompts(tmp_path, 4)]
    flags = dict(data_path=write_records(tmp_path / "train.jsonl", records), task="grpo", max_steps=3)
    flags |= dict(num_generations=2, max_completion_length=3, reward_python=sys.executable)
    return Job(tmp_path / "out", model_name_or_path=model, **flags)


def test_what_cannot_be_combined_is_refused_before_step_1(job, tmp_path):
    pairs = dict(task="dpo", data_path=feedback.pair_data(tmp_path, 2, "pairs"), num_generations=None)
    pairs |= dict(reward_funcs=None, reward_python=None)
    for flags, status, message in [
        (dict(reward_funcs=None), 2, "needs a reward"),
        (dict(reward_funcs="exact"), 2, "'exact' is no score"),
        (dict(reward_funcs="absent.py:f"), 1, "absent.py:f: FileNotFoundError"),
        (dict(reward_weights="1,2"), 2, "has 2 weights, but needs 1"),
        (dict(num_generations=3), 2, "a multiple of --num_generations 3"),
        (dict(steps_per_generation=1, generation_batch_size=64), 2, "contradicts --generation_batch_size"),
        (dict(beta=0.1), 2, "pass --lora_enable alone"),
        (dict(loss_type="ipo"), 2, "--loss_type ipo is for --task dpo"),
        (dict(loss_reduction="samples"), 2, "--loss_reduction does not apply"),
        (dict(task="sft"), 2, "is not for --task sft"),
        (pairs | dict(epsilon=0.1), 2, "--epsilon is not for --task dpo"),
        (pairs | dict(orpo_on_prompt=True), 2, "--orpo_on_prompt needs --loss_type orpo"),
        (pairs | dict(random_flip=True), 2, "random augmentation would outdate"),
    ]:
        assert message in job.run(status, **{"reward_funcs": "cer"} | flags).log
        assert not job.logged()
    assert "use --zero_stage 2" in job.run_ranks(2, status=2, reward_funcs="cer", zero_stage=3).log


@pytest.mark.parametrize("flags", [{}, {"mask_truncated_completions": True, "loss_type": "grpo"}], ids=str)
def test_equal_rewards_give_a_gradient_of_zero(flags, job):
    job.run(reward_command="while read -r line; do echo 0.1; done", **flags)
    assert job.column("grad_norm") == job.column("loss") == [0] * 3
    assert job.column("frac_reward_zero_std") == [1] * 3


def test_a_command_gets_each_answer_as_a_line_of_json(job, tmp_path):
    script = tmp_path / "judge.py"
    script.write_text(
        "import json, sys\n"
        "for line in sys.stdin:\n"
        "    open(sys.argv[1], 'a').write(line)\n"
        "    answer = json.loads(line)\n"
        "    reply = {'reward': len(answer['text']), 'metrics': {'own': answer['remaining']}}\n"
        "    print(json.dumps(reply), flush=True)\n"
    )
    command = f"{sys.executable} {script} {tmp_path}/lines"
    job.run(
        reward_command=command, reward_funcs="cer", reward_weights="2,-1", max_steps=1, learning_rate=None
    )
    lines = list(map(json.loads, (tmp_path / "lines").read_text().splitlines()))
    assert [line["remaining"] for line in lines] == [3, 2, 1, 0]
    for line in lines:
        assert line["fields"]["colour"] == list(feedback.COLOURS)[line["record"] % 3]
        assert line["references"] == ["a"] and line["prompt"][0]["content"][1]["text"] == feedback.QUESTION
    texts = [line["text"].strip() for line in lines]
    errors = [max(len(text), 1) - ("a" in text) for text in texts]
    (entry,) = job.logged()
    expected = sum(2 * (1 - error) - len(line["text"]) for error, line in zip(errors, lines, strict=True)) / 4
    assert entry["reward"] == pytest.approx(expected) and entry["learning_rate"] == 1e-6
    assert entry["own"] == (3 + 2 + 1 + 0) / 4
    parts = [entry[f"{part}_seconds"] for part in ("prompt", "decoding", "reward", "update", "data_wait")]
    assert min(parts[:4]) > 0 and sum(parts) == pytest.approx(entry["seconds"])


def test_a_function_gets_the_columns_as_trl_gives_them(job, tmp_path):
    """The first record lacks `tests`, and neither has an answer for `cer`."""
    asked = [say("user", "Hi"), GOOD, say("user", "And?")]
    records = [{"prompt": asked, "solution": 4}, {"prompt": asked, "image": "train/0.png", "tests": ["t"]}]
    (tmp_path / "own.py").write_text(
        "import json\n"
        "def reward(prompts, tests, image, solution=None, **kwargs):\n"
        "    print('got', json.dumps([prompts[0][1], tests, image, solution]))\n"
        "    return [0, 1]\n"
    )
    flags = dict(data_path=write_records(tmp_path / "own.jsonl", records), shuffle_dataset=False, max_steps=2)
    job.run(reward_funcs=[f"{tmp_path}/own.py:reward", "cer"], per_device_train_batch_size=2, **flags)
    first, second = (json.loads(line[4:]) for line in job.log.splitlines() if line.startswith("got "))
    assert first == [GOOD, [None] * 2, [None] * 2, [4, 4]]
    assert second[1:] == [[["t"]] * 2, ["train/0.png"] * 2, [None] * 2]
    assert job.log.count('gets None for "tests"') == job.log.count("the reward cer finds no") == 1
    assert job.log.count("gets no pixels; those need --keep_media_paths") == 1


def test_a_function_that_names_the_pictures_gets_their_pixels(job, tmp_path):
    """One lies on its side in a file, and one inside its record. Drawing on one changes no other copy."""
    upright, exif = Image.open(tmp_path / "train/0.png").convert("RGB"), Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    upright.transpose(Image.Transpose.ROTATE_90).save(tmp_path / "turned.png", exif=exif)
    inline = "data:image/png;base64," + base64.b64encode((tmp_path / "train/1.png").read_bytes()).decode()
    records = [{"prompt": [say("user", "Hi")], "images": files} for files in (["turned.png", inline], [])]
    (tmp_path / "own.py").write_text(
        "import json, zlib\n"
        "def looks(images, image=None, **kwargs):\n"
        "    seen = []\n"
        "    for pictures in images:\n"
        "        seen.append([zlib.crc32(picture.tobytes()) for picture in pictures])\n"
        "        for picture in pictures:\n"
        "            picture.paste(0, (0, 0, 9, 9))\n"
        "    print('got', json.dumps([seen, [first and first.size for first in image]]))\n"
        "    return [0, 1, 0, 1]\n"
        "def reads(**kwargs):\n"
        "    print('got', json.dumps(kwargs['images'][0][0]))\n"
        "    return [0, 1, 0, 1]\n"
    )
    flags = dict(data_path=write_records(tmp_path / "own.jsonl", records), shuffle_dataset=False, max_steps=1)
    job.run(
        reward_funcs=[f"{tmp_path}/own.py:{f}" for f in ("looks", "reads")], keep_media_paths=True, **flags
    )
    (seen, sizes), path = (json.loads(line[4:]) for line in job.log.splitlines() if line.startswith("got "))
    sums = [zlib.crc32(image.tobytes()) for image in (upright, Image.open(tmp_path / "train/1.png"))]
    assert seen == [sums, sums, [], []] and sizes == [list(upright.size)] * 2 + [None] * 2
    assert path == str(tmp_path / "turned.png") and "gets no" not in job.log.lower()


@needs_pdf
def test_a_decorated_function_gets_every_picture_that_prep_accepts(job, tmp_path):
    whole = picture(tmp_path / "whole.jpg", (60, 40)).read_bytes()
    (tmp_path / "endless.jpg").write_bytes(whole[:-2])
    Image.new("RGB", (60, 40)).save(tmp_path / "page.pdf")
    (tmp_path / "own.py").write_text(
        "import functools\n"
        "def looks(images, **kwargs):\n"
        "    print('got', [getattr(one, 'size', one) for one in images[0]])\n"
        "    return [0, 1] * (len(images) // 2)\n"
        "wrapped = functools.wraps(looks)(lambda **kwargs: looks(**kwargs))\n"
    )
    records = [{"prompt": [say("user", "Hi")], "images": ["endless.jpg", "page.pdf"]}] * 2
    flags = dict(data_path=write_records(tmp_path / "own.jsonl", records), keep_media_paths=True, max_steps=1)
    job.run(reward_funcs=f"{tmp_path}/own.py:wrapped", max_pixels=4000, **flags)
    assert f"got [(60, 40), '{tmp_path}/page.pdf']" in job.log and "that Pillow lacks" in job.log


FAILING_FUNCTIONS = {
    "1 / 0": "ZeroDivisionError: division by zero",
    "os._exit(9)": "it ended with status 9",
    "[float('nan')] * 4": "returned nan for an answer to ",
    "['1'] * 4": "returned '1' for an answer",
    "[1]": "returned 1 rewards, but must return a list of 4",
}


@pytest.mark.parametrize("result", FAILING_FUNCTIONS)
def test_a_function_that_fails_stops_the_run_after_a_save(result, job, tmp_path):
    (tmp_path / "bad.py").write_text(
        "import os\n"
        "def reward(trainer_state, **kwargs):\n"
        "    print('any output')\n"
        f"    return {result} if trainer_state.global_step else [0, 1, 0, 1]\n"
    )
    job.run(1, reward_funcs=f"{tmp_path}/bad.py:reward")
    assert FAILING_FUNCTIONS[result] in job.log and "step 1 is saved" in job.log and job.checkpoints() == [1]


FAILING_COMMANDS = {
    "echo hello": "it printed 'hello', which is not JSON",
    "echo '{\"score\": 1}'; while read -r line; do echo 1; done": 'it gave {"score": 1.0} for an answer',
    'echo \'{"error": "no licence"}\'': "--reward_command: no licence",
    "sleep 600 & echo $! >sleeper; wait": "it gave no reply for 3 s",
}


@pytest.mark.parametrize("ending", FAILING_COMMANDS)
def test_a_command_that_fails_stops_the_run_after_a_save(ending, job, tmp_path):
    command = f"cd {tmp_path}; for n in 1 2 3 4; do read -r line; echo $n; done; read -r line; {ending}"
    job.run(1, reward_command=command, reward_timeout=3)
    assert FAILING_COMMANDS[ending] in job.log and job.checkpoints() == [1]
    if "sleeper" in ending:
        wait_until(lambda: not is_running(int((tmp_path / "sleeper").read_text())))
