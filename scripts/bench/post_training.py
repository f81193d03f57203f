"""Times DPO and GRPO with LoRA, end to end from image files, and PyTorch's update beside them.

A step has 32 answers of 128 tokens: 16 pairs, or 8 generated answers to each of 4 prompts. A prompt is a
1288x728 picture and text, 1,408 tokens in all. Prints a line of JSON for each row.

Flags after `--` go to vltune-train.
"""

import argparse
import json
import statistics
import sys
import tempfile
from pathlib import Path
from typing import Any

from command import new_parser, print_rows
from samples import write_samples
from workloads import SAMPLES_PER_STEP, SCREENSHOTS

from train import WARM_UP_STEPS, run, train

# The task, the preset, and the peer's micro-batch.
ROWS = {
    "dpo": ("dpo", "qwen2-vl-2b", 8),
    "grpo": ("grpo", "qwen2-vl-2b", 8),
    "7b-dpo": ("dpo", "qwen2-vl-7b", 4),
    "7b-grpo": ("grpo", "qwen2-vl-7b", 4),
}
PAIRS, ANSWER_TOKENS = SAMPLES_PER_STEP // 2, SCREENSHOTS[0].labelled
# It differs between answers, so that no advantage is zero.
REWARD = "def reward(completion_ids, **_):\n    return [sum(ids) % 100 for ids in completion_ids]\n"


def write_data(options: argparse.Namespace, model: Path, folder: Path) -> None:
    """The rejected answer is the chosen one backwards. GRPO reads only the prompts."""
    steps = WARM_UP_STEPS + options.steps
    data = write_samples(options.programs / "vltune-prep", model, SCREENSHOTS[:PAIRS], steps, 8, folder)
    (folder / "reward.py").write_text(REWARD)
    records = map(json.loads, data.read_text().splitlines())
    pairs = [record | {"rejected_response": record["messages"][-1]["content"][::-1]} for record in records]
    (folder / "pairs.jsonl").write_text("".join(json.dumps(pair) + "\n" for pair in pairs))


def time_vltune(options: argparse.Namespace, task: str, model: Path, folder: Path) -> dict[str, Any]:
    flags: dict[str, object] = {
        "task": task,
        "model_name_or_path": model,
        "data_path": folder / "pairs.jsonl",
        "lora_enable": True,
        "per_device_train_batch_size": PAIRS if task == "dpo" else SAMPLES_PER_STEP,
        "max_steps": WARM_UP_STEPS + options.steps,
        "shuffle": False,
        "logging_steps": 1,
        "save_strategy": "no",
        "save_final_model": False,
    }
    if task == "grpo":
        flags |= {"max_completion_length": ANSWER_TOKENS, "reward_python": sys.executable}
        flags["reward_funcs"] = f"{folder / 'reward.py'}:reward"
    with tempfile.TemporaryDirectory(dir=options.folder) as output:
        words = [f"--{name}={value}" for name, value in (flags | {"output_dir": output}).items()]
        train(options.programs / "vltune-train", *words, *options.train_flags)
        state = json.loads(Path(output, "trainer_state.json").read_text())
    steps = [entry for entry in state["log_history"] if "loss" in entry][WARM_UP_STEPS:]
    if not all(step["grad_norm"] for step in steps):
        raise SystemExit("a gradient is zero or not finite, so the timing means nothing")

    def median(key: str) -> float:
        return float(statistics.median(step[key] for step in steps))

    figures: dict[str, Any] = {"answers_per_second": round(SAMPLES_PER_STEP / median("seconds"), 1)}
    if task == "grpo":
        parts = ("prompt", "decoding", "reward", "update")
        figures["update_answers_per_second"] = round(SAMPLES_PER_STEP / median("update_seconds"), 1)
        figures["seconds"] = {part: round(median(f"{part}_seconds"), 4) for part in parts}
        figures["answer_tokens"] = median("completions/mean_length")
    figures["data_wait_seconds"] = round(median("data_wait_seconds"), 4)
    return figures | {"peak_gib": round(state["peak_memory_bytes"] / 2**30, 2)}


def measure(options: argparse.Namespace, name: str) -> dict[str, Any]:
    task, preset, micro_batch = ROWS[name]
    preset = options.preset or preset
    model, folder = options.folder / preset, options.folder / f"pairs-{options.steps}"
    if not model.exists():
        run(options.programs / "vltune-train", "init", "--preset", preset, "--output_dir", model)
    if not folder.exists():
        write_data(options, model, folder)
    ours = time_vltune(options, task, model, folder)
    figures = {"workload": name, "flags": options.train_flags, "vltune": ours}
    if not options.no_peer:
        flags = {"task": task, "model": model, "dumps": folder / "dumps", "micro_batch": micro_batch}
        script = Path(__file__).with_name("post_training_peer.py")
        peer = json.loads(
            run(sys.executable, script, *(f"--{flag}={value}" for flag, value in flags.items()))
        )
        for key in ours.keys() & {"answers_per_second", "update_answers_per_second"}:
            peer[key.replace("answers_per_second", "ratio")] = round(
                ours[key] / peer["answers_per_second"], 2
            )
        figures["compiled"] = peer
    return figures


def main() -> None:
    parser = new_parser(__doc__)
    parser.add_argument("--no_peer", action="store_true")
    parser.add_argument("--preset", help="in place of each row's own")
    parser.add_argument("--steps", type=int, default=4, help="timed steps")
    print_rows(parser, list(ROWS), measure)


if __name__ == "__main__":
    main()
