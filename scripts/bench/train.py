"""Times vltune end to end from image files, and PyTorch beside it. Prints a line of JSON for each workload.

Flags after `--` go to vltune-train, as in `train.py 2b-llm -- --profile`.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from command import new_parser, print_rows
from samples import write_samples
from workloads import SAMPLES_PER_STEP, WORKLOADS, Workload

WARM_UP_STEPS = 2


def run(*words: object) -> str:
    return subprocess.run(list(map(str, words)), check=True, stdout=subprocess.PIPE, text=True).stdout


def train(*words: object) -> float:
    """Runs vltune-train, and returns the seconds from its launch to its report of the first step."""
    start, first_step = time.monotonic(), 0.0
    with subprocess.Popen(list(map(str, words)), stderr=subprocess.PIPE, text=True) as trainer:
        for line in trainer.stderr or ():
            if line.startswith("step 1/"):
                first_step = time.monotonic() - start
            sys.stderr.write(line)
    if trainer.returncode:
        raise SystemExit(f"vltune-train ended with status {trainer.returncode}")
    return first_step


def beside_neighbour(multiprocessors: int, folder: str) -> list[str]:
    """The words that start a program beside a kernel that holds so many multiprocessors."""
    if not multiprocessors:
        return []
    source, library = Path(__file__).with_name("neighbour.cu"), Path(folder, "neighbour.so").resolve()
    run(
        "nvcc",
        "-arch=native",
        "-shared",
        "-Xcompiler=-fPIC",
        f"-DHELD={multiprocessors}",
        source,
        "-o",
        library,
    )
    return ["env", f"LD_PRELOAD={library}"]


def time_vltune(options: argparse.Namespace, workload: Workload, model: Path, data: Path) -> dict[str, Any]:
    epoch = WARM_UP_STEPS + options.steps
    with tempfile.TemporaryDirectory(dir=options.folder) as output:
        flags = {
            "model_name_or_path": model,
            "data_path": data,
            "output_dir": output,
            "per_device_train_batch_size": len(workload.shapes),
            "max_steps": epoch,
            "learning_rate": 1e-5,
            "shuffle": False,
            "logging_steps": 1,
            "save_strategy": "no",
            "save_final_model": False,
        }
        if workload.reuses_features:
            flags |= {"max_steps": 2 * epoch, "feature_cache": Path(output, "features")}
        words = [f"--{name}={value}" for name, value in flags.items()]
        program = [
            *beside_neighbour(workload.held_multiprocessors, output),
            options.programs / "vltune-train",
        ]
        first_step = train(*program, *words, *workload.flags(), *options.train_flags)
        state = json.loads(Path(output, "trainer_state.json").read_text())
    steps = [entry for entry in state["log_history"] if "loss" in entry][WARM_UP_STEPS:]
    if any(step["loss"] is None or step["grad_norm"] is None for step in steps):
        raise SystemExit("the loss or its gradient is not finite, so the timing means nothing")
    first, steps = steps[: options.steps], steps[-options.steps :]
    before, speed = (statistics.median(step["tokens_per_second"] for step in part) for part in (first, steps))
    return {
        "tokens_per_second": round(speed),
        **({"over_first_epoch": round(speed / before, 3)} if workload.reuses_features else {}),
        "needed_tflops": round(statistics.median(step["tflops"] for step in steps)),
        "data_wait": round(
            sum(step["data_wait_seconds"] for step in steps) / sum(step["seconds"] for step in steps), 5
        ),
        "first_step_done_seconds": round(first_step, 2),
        "planned_gib": round(state["planned_memory_bytes"] / 2**30, 2),
        "peak_gib": round(state["peak_memory_bytes"] / 2**30, 2),
    }


def time_peer(options: argparse.Namespace, workload: Workload, model: Path, data: Path, stack: str) -> Any:
    flags = {
        "model": model,
        "dumps": data.parent / "dumps",
        "trains": workload.trains,
        "stack": stack,
        "micro_batch": min(workload.peer_micro_batch, 4) if stack == "tuned" else workload.peer_micro_batch,
        "steps": options.steps,
    }
    words = [f"--{name}={value}" for name, value in flags.items()]
    return json.loads(run(sys.executable, Path(__file__).with_name("peer.py"), *words))


def measure(options: argparse.Namespace, name: str, peers: dict[tuple[str, str], Any]) -> dict[str, Any]:
    """`peers` keeps the peers' figures for the workload's variants."""
    workload, base = WORKLOADS[name], name.partition("+")[0]
    model, data = options.folder / workload.preset, options.folder / f"{base}-{options.steps}/train.jsonl"
    if not model.exists():
        run(options.programs / "vltune-train", "init", "--preset", workload.preset, "--output_dir", model)
    if not data.exists():
        steps, dumped = WARM_UP_STEPS + options.steps, workload.peer_micro_batch or SAMPLES_PER_STEP
        write_samples(options.programs / "vltune-prep", model, workload.shapes, steps, dumped, data.parent)

    ours = time_vltune(options, workload, model, data)
    figures = {"workload": name, "flags": options.train_flags, "vltune": ours}
    for stack in options.peers if workload.peers and options.peers is not None else workload.peers:
        if (base, stack) not in peers:
            peers[base, stack] = time_peer(options, workload, model, data, stack)
        peer = peers[base, stack]
        figures[stack] = peer | {"ratio": round(ours["tokens_per_second"] / peer["tokens_per_second"], 3)}
    return figures


def main() -> None:
    parser = new_parser(__doc__)
    parser.add_argument(
        "--peers", nargs="*", choices=["recipe", "tuned", "compiled"], help="in place of each workload's own"
    )
    parser.add_argument("--steps", type=int, default=4, help="timed steps")
    peers: dict[tuple[str, str], Any] = {}
    print_rows(parser, sorted(WORKLOADS), lambda options, name: measure(options, name, peers))


if __name__ == "__main__":
    main()
