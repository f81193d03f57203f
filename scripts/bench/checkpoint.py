"""Times the start of a 2B run and one checkpoint, with another build beside it. Prints a line of JSON.

Flags after `--` go to vltune-train, as in `checkpoint.py --seconds 20 -- --state_precision fp32`.
"""

import argparse
import json
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from samples import write_samples
from workloads import SAMPLES_PER_STEP, WORKLOADS

WORKLOAD = WORKLOADS["2b-llm"]
STEP = re.compile(r"step (\d+)/")
SAVED = re.compile(r"Saved .*checkpoint-(\d+) \(training waited ([\d.]+) s\)")


def time_run(programs: Path, flags: list[str]) -> dict[str, float]:
    """Follows a run up to its first checkpoint, and then kills it. A save begins when its step is logged."""
    logged_at, start = {}, time.monotonic()
    with subprocess.Popen([programs / "vltune-train", *flags], stderr=subprocess.PIPE, text=True) as trainer:
        for line in trainer.stderr or ():
            seconds = time.monotonic() - start
            sys.stderr.write(line)
            if step := STEP.match(line):
                logged_at[int(step[1])] = seconds
            if saved := SAVED.search(line):
                trainer.kill()
                return {
                    "first_step_done_seconds": round(logged_at[1], 2),
                    "stall_seconds": float(saved[2]),
                    "write_seconds": round(seconds - logged_at[int(saved[1])], 2),
                }
    raise SystemExit(f"vltune-train ended with status {trainer.returncode} before its first checkpoint")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--programs", type=Path, default=Path("build/bin"))
    parser.add_argument("--released", type=Path, help="the folder with the programs to compare with")
    parser.add_argument(
        "--folder", type=Path, help="keeps the random model for the next run, as for train.py"
    )
    parser.add_argument("--output_folder", type=Path, help="where checkpoints go, such as /dev/shm")
    parser.add_argument("--preset", default=WORKLOAD.preset)
    parser.add_argument(
        "--seconds", type=float, default=11, help="of training before the save; the pinned buffer needs them"
    )
    parser.add_argument("train_flags", nargs="*", help=argparse.SUPPRESS)
    options = parser.parse_args()

    with tempfile.TemporaryDirectory() as passing:
        model = (options.folder or Path(passing)) / options.preset
        if not model.exists():
            init = ["init", f"--preset={options.preset}", f"--output_dir={model}"]
            subprocess.run([options.programs / "vltune-train", *init], check=True)
        shapes = WORKLOAD.shapes[: SAMPLES_PER_STEP // 4]
        data = write_samples(options.programs / "vltune-prep", model, shapes, 1, 1, Path(passing, "data"))
        flags = [
            f"--model_name_or_path={model}",
            f"--data_path={data}",
            f"--per_device_train_batch_size={len(shapes)}",
            f"--save_every_minutes={options.seconds / 60}",
            "--max_steps=200",
            "--logging_steps=1",
            "--learning_rate=1e-5",
            "--freeze_vision_tower",
            "--state_precision=bf16",
            *options.train_flags,
        ]
        builds = {"vltune": options.programs} | ({"released": options.released} if options.released else {})
        figures = {}
        for name, programs in builds.items():
            with tempfile.TemporaryDirectory(dir=options.output_folder) as output:
                figures[name] = time_run(programs, [*flags, f"--output_dir={output}"])
    print(json.dumps(figures))


if __name__ == "__main__":
    main()
