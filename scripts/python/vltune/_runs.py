"""vltune-train's commands as functions."""

import json
import re
import signal
import subprocess
import tempfile
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import Any

from vltune._errors import Error, Stopped, UsageError
from vltune._programs import PROGRAMS, arguments, environment
from vltune._progress import Messages

BY_STATUS = {2: UsageError, 75: Stopped}


def failure(status: int, last_lines: list[str]) -> Error:
    errors = [number for number, line in enumerate(last_lines) if line.startswith("error: ")]
    if errors:
        message = "\n".join(last_lines[errors[-1] :]).removeprefix("error: ")
    elif status < 0:
        message = f"vltune-train was ended by signal {-status} ({signal.strsignal(-status)})"
    else:
        message = last_lines[-1] if last_lines else f"vltune-train ended with status {status}"
    return BY_STATUS.get(status, Error)(message)


def run(words: list[str], show: Callable[[str], None]) -> str:
    """Returns the standard output. An interrupt makes the program save first, and a second one kills it."""
    last_lines: deque[str] = deque(maxlen=200)
    with tempfile.TemporaryFile() as output:
        line = [str(PROGRAMS / "vltune-train"), *words]
        process = subprocess.Popen(
            line, stdin=subprocess.DEVNULL, stdout=output, stderr=subprocess.PIPE, env=environment()
        )

        def follow() -> int:
            for message in process.stderr or []:
                last_lines.append(message.decode(errors="replace").rstrip("\n"))
                show(last_lines[-1])
            return process.wait()

        with process:
            try:
                status = follow()
            except KeyboardInterrupt:
                process.send_signal(signal.SIGUSR1)  # it may have had the SIGINT too, and two would end it
                follow()
                raise
            finally:
                process.kill()
        if status:
            raise failure(status, list(last_lines))
        output.seek(0)
        return output.read().decode(errors="surrogateescape")


def settings_of(words: list[str]) -> dict[str, str]:
    """With those that a config file or a recipe sets."""
    merged = run([*words, "--print_config"], show=lambda line: None)
    return dict(re.findall(r"^#   --(\w+)=(.*)", merged, re.MULTILINE))


def train(**flags: Any) -> dict[str, Any]:
    """Trains, or resumes the run in `output_dir`. Returns its trainer_state.json; a dry run returns {}."""
    words = arguments(flags)
    settings = settings_of(words)
    print(run(words, Messages().show), end="")
    if settings.get("dry_run") == "true":
        return {}
    state: dict[str, Any] = json.loads(Path(settings["output_dir"], "trainer_state.json").read_bytes())
    return state


def evaluate(**flags: Any) -> dict[str, Any]:
    """Returns the model's loss and metrics on the data."""
    metrics: dict[str, Any] = json.loads(run(["eval", *arguments(flags)], Messages().show))
    return metrics


def predict(**flags: Any) -> list[dict[str, Any]]:
    """Returns each record's answer or class, also where `output_file` gets them."""
    words = ["predict", *arguments(flags)]
    settings = settings_of(words)
    if "output_format" not in settings:  # the answer to a `prompt` would come as bare text
        words.append("--output_format=answers")
    lines = run(words, Messages().show)
    if "output_file" in settings:
        lines = Path(settings["output_file"]).read_text("utf-8", "surrogateescape")
    return [json.loads(line) for line in lines.split("\n") if line]
