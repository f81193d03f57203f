"""What the programs say about their flags, and about words that are none."""

import re
import shlex

import pytest
from support.programs import PREP, ROOT, TRAIN, run

COMMANDS = [(PREP, name) for name in ("", "check", "show", "serve", "dump", "bench", "cache", "keygen")]
COMMANDS += [(TRAIN, name) for name in ("", "eval", "predict", "init", "merge", "report")]


def helped(program, name, *subject):
    return run(program, *name.split(), "--help", *subject).stdout


def flags(text):
    return set(re.findall(r"^  --(\w+)", text, re.M)) - {"help"}


@pytest.mark.parametrize(("program", "name"), COMMANDS)
def test_help_is_short_and_its_example_is_accepted(program, name, tmp_path):
    text = helped(program, name)
    assert len(text.splitlines()) <= 60
    examples = re.findall(rf"^    {program.name} (.*)", text, re.M)
    assert examples
    (tmp_path / "run.yaml").write_text("seed: 1")
    for example in examples:
        run(program, *shlex.split(example), "--print_config", cwd=tmp_path)
    assert flags(text) <= flags(helped(program, name, "all"))


def test_the_topics_divide_all_flags():
    refusal = run(TRAIN, "--help", "nonsense", status=2).stderr
    topics = re.search("the topics are (.*)", refusal)[1].split(", ")
    listed = [flag for topic in topics for flag in flags(helped(TRAIN, "", topic))]
    assert sorted(listed) == sorted(flags(helped(TRAIN, "", "all")))
    assert {"lora_enable", "bits"} <= flags(helped(TRAIN, "", "lora"))
    assert "Also --lora_r" in helped(TRAIN, "", "lora_r")
    assert helped(TRAIN, "", "predict") == helped(TRAIN, "predict")


def test_each_command_shows_only_its_own_flags():
    shown = {(program, name): flags(helped(program, name, "all")) for program, name in COMMANDS}
    assert not shown[TRAIN, "predict"] & {"focal_alpha", "random_flip", "bind", "learning_rate", "lora_rank"}
    assert not shown[PREP, "check"] & {"bind", "prep", "lmdb"}
    assert {"output_dir", "lora_enable", "max_pixels"} <= flags(helped(TRAIN, ""))
    everywhere = set().union(*shown.values())
    assert everywhere == set(re.findall(r"^\| `--(\w+)", run(TRAIN, "--flag-reference").stdout, re.M))
    assert not everywhere & {"parent_fd", "flags_fd"}


def test_the_flag_reference_is_current():
    assert (ROOT / "docs/flags.md").read_text() == run(TRAIN, "--flag-reference").stdout, (
        "make flag-reference"
    )


HINTS = {
    "lerning_rate": "learning_rate",
    "max_step": "max_steps",
    "lora_rnak": "lora_rank",
    "learningrate": "learning_rate",
    "epochs": "num_train_epochs",
    "freeze_vision": "freeze_vision_tower",
    "unfreeze_llm": "unfreeze_topk_llm",
    "freeze_vit": "freeze_vision_tower",
    "use_peft": "lora_enable",
    "model": "model_name_or_path",
    # These are near a flag that means something else, or the opposite.
    **dict.fromkeys(["vision_tower", "llm", "exif", "min_steps", "min_grad_norm", "top_n"]),
    **dict.fromkeys(["lora_disable", "packing", "attn_impl", "teacher_model"]),
}


def test_one_error_lists_all_unknown_keys_with_only_close_hints(tmp_path):
    config = tmp_path / "run.yaml"
    config.write_text("seed: 1\n" + "".join(f"{key}: 1\n" for key in HINTS))
    message = run(TRAIN, "--last", config=config, status=2).stderr
    listed = ", ".join(key + (f" (the nearest is --{hint})" if hint else "") for key, hint in HINTS.items())
    assert message == f"error: {len(HINTS) + 1} unknown options: {config}: {listed}, --last\n"


def test_another_tools_keys_point_to_its_recipe():
    assert "--recipe ms-swift" in run(TRAIN, model="m", tuner_type="lora", status=2).stderr
    assert "--recipe llama-factory" in run(TRAIN, stage="sft", cutoff_len=9, status=2).stderr
