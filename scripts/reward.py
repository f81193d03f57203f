#!/usr/bin/env python3
"""Runs reward functions of TRL's signature for vltune-train, which starts it: vltune-reward FILE.py:NAME ...

It reads a line of JSON for each answer. Once it has a whole batch, it calls each function, and prints a line
with each answer's rewards. It needs nothing but Python, and Pillow to give a function pictures.
"""

from __future__ import annotations

import asyncio
import base64
import copy
import functools
import importlib
import importlib.util
import inspect
import io
import json
import math
import os
import statistics
import sys
import traceback
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

Line = dict[str, Any]


class RewardError(Exception):
    """Its text is the whole message."""


def blame(name: str, error: BaseException) -> RewardError:
    traceback.print_exc()
    return RewardError(f"{name}: {type(error).__name__}: {error}")


def import_file(path: Path) -> ModuleType:
    """Once for each file, and with its folder on the path, as if it were run."""
    name = path.stem
    while name in sys.modules and getattr(sys.modules[name], "__file__", None) != str(path):
        name += "_"
    if name not in sys.modules:
        sys.path.insert(0, str(path.parent))
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec and spec.loader
        sys.modules[name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[name])
    return sys.modules[name]


def load(name: str) -> Any:
    home, _, attribute = name.rpartition(":" if ":" in name else ".")
    try:
        module = import_file(Path(home).resolve()) if home.endswith(".py") else importlib.import_module(home)
        function = getattr(module, attribute)
    except Exception as error:
        raise blame(name, error) from None
    if not callable(function):
        raise RewardError(f"{name} is not a function")
    return function


def prompt_of(line: Line) -> Any:
    """As TRL has it: text that came as text, and lists of parts only in a chat with media."""
    if "plain_prompt" in line:
        return line["plain_prompt"]
    messages = [{key: value for key, value in turn.items() if key != "weight"} for turn in line["prompt"]]
    if any(part["type"] != "text" for message in messages for part in message["content"]):
        return messages
    return [
        message | {"content": "".join(part["text"] for part in message["content"])} for message in messages
    ]


def completion_of(line: Line) -> Any:
    return (
        line["completion"]
        if "plain_prompt" in line
        else [{"role": "assistant", "content": line["completion"]}]
    )


def columns_of(batch: list[Line], known: set[str]) -> dict[str, list[Any]]:
    """A field that a record lacks is None, as in a table. `known` keeps the names of earlier batches."""
    rows = [
        line["fields"] | {key: line[key] for key in ("tools", "images", "videos") if line.get(key)}
        for line in batch
    ]
    known.update(*rows)
    return {name: [row.get(name) for row in rows] for name in known} | {
        "prompts": [prompt_of(line) for line in batch],
        "completions": [completion_of(line) for line in batch],
        "completion_ids": [line["completion_ids"] for line in batch],
    }


def keywords_of(function: Any, follow_wrapped: bool) -> dict[str, bool]:
    """Those that it names, and whether a call must give each."""
    try:
        parameters = inspect.signature(function, follow_wrapped=follow_wrapped).parameters
    except ValueError:  # compiled code may have no signature
        return {}
    return {
        name: parameter.default is parameter.empty
        for name, parameter in parameters.items()
        if parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
    }


@functools.cache
def note_once(text: str) -> None:
    print(f"note: {text}")


def open_picture(location: str) -> Any:
    """Upright, as the datasets library gives it. A URL, and a format that Pillow lacks, stay text."""
    from PIL import Image, ImageFile, ImageOps, UnidentifiedImageError

    ImageFile.LOAD_TRUNCATED_IMAGES = True  # vltune-prep has judged the picture
    if "#page=" in location or not location.startswith(("/", "data:")):
        return location
    source = location if location[0] == "/" else io.BytesIO(base64.b64decode(location.partition(",")[2]))
    try:
        with Image.open(source) as picture:
            return ImageOps.exif_transpose(picture)
    except UnidentifiedImageError:
        note_once("a picture in a format that Pillow lacks, such as PDF, reaches the rewards as text")
        return location


def pictures_for(name: str, function: Any, batch: list[Line]) -> Line:
    """The columns `images` and `image` with pixels, if the function names them. Each answer has a copy."""
    named = keywords_of(function, follow_wrapped=False) | keywords_of(function, follow_wrapped=True)
    wanted = named.keys() & {"images", "image"}
    if not wanted:
        return {}
    if any("images" not in line for line in batch) or not importlib.util.find_spec("PIL"):
        note_once(f"{name} gets no pixels; those need --keep_media_paths, and Pillow in --reward_python")
        return {}
    opened, images = functools.cache(open_picture), []
    for line in batch:
        try:
            images.append([copy.copy(opened(location)) for location in line["images"]])
        except Exception as error:
            raise blame(f"{line['place']}: Pillow cannot open a picture for {name}", error) from None
    columns = {"images": images, "image": [pictures[0] if pictures else None for pictures in images]}
    return {key: columns[key] for key in wanted}


def add_unseen(name: str, function: Any, columns: Line, known: set[str], given: Line) -> None:
    """A column may be empty in the first records, and is then known only from the function."""
    for field, is_needed in keywords_of(function, follow_wrapped=False).items():
        if is_needed and field not in columns and field not in given:
            print(f'warning: {name} gets None for "{field}", since no record so far has that field')
            columns[field] = [None] * len(columns["prompts"])
            known.add(field)


def number(name: str, value: Any, line: Line) -> float | None:
    try:
        if value is None:
            return None
        if not isinstance(value, (str, bytes)) and math.isfinite(float(value)):
            return float(value)
    except (TypeError, ValueError, OverflowError):
        pass
    raise RewardError(
        f"{name} returned {value!r:.200} for an answer to {line['place']}; "
        "a reward is a finite number, or None where none applies"
    )


def checked(name: str, result: Any, batch: list[Line]) -> list[float | None]:
    try:
        values = None if isinstance(result, (str, bytes, dict)) else list(result)
    except TypeError:
        values = None
    if values is None or len(values) != len(batch):
        found = f"{result!r:.200}" if values is None else f"{len(values)} rewards"
        raise RewardError(
            f"{name} returned {found}, but must return a list of {len(batch)}, one for each answer"
        )
    return [number(name, value, batch[i]) for i, value in enumerate(values)]


def call(name: str, function: Any, arguments: dict[str, Any]) -> Any:
    try:
        return function(**arguments)
    except Exception as error:
        raise blame(name, error) from None


async def finish(name: str, result: Any) -> Any:
    try:
        return await result if inspect.isawaitable(result) else result
    except Exception as error:
        raise blame(name, error) from None


async def finish_all(names: list[str], results: list[Any]) -> list[Any]:
    return list(await asyncio.gather(*map(finish, names, results)))


def serve(names: list[str], send: Any) -> None:
    functions, loop = [load(name) for name in names], asyncio.new_event_loop()
    send([{"ready": True}])
    batch: list[Line] = []
    known: set[str] = set()
    logged: dict[str, list[float]] = {}
    requests = os.fdopen(os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)  # a program that a reward runs must not eat them
    for text in requests:
        batch.append(line := json.loads(text))
        if line["remaining"]:
            continue
        columns = columns_of(batch, known)
        context = {
            "trainer_state": SimpleNamespace(
                global_step=line["step"], max_steps=line["max_steps"], epoch=line["epoch"]
            ),
            "log_metric": lambda name, value: logged.setdefault(name, []).append(float(value)),
            "log_extra": lambda column, values: None,
        }
        own = [context | pictures_for(name, functions[i], batch) for i, name in enumerate(names)]
        for i, name in enumerate(names):
            add_unseen(name, functions[i], columns, known, own[i])
        results = [call(name, functions[i], copy.deepcopy(columns) | own[i]) for i, name in enumerate(names)]
        results = loop.run_until_complete(finish_all(names, results))
        rewards = [checked(name, results[i], batch) for i, name in enumerate(names)]
        replies: list[Line] = [{"rewards": [column[i] for column in rewards]} for i in range(len(batch))]
        means = {name: statistics.fmean(values) for name, values in logged.items()}
        replies[-1]["metrics"] = {name: mean for name, mean in means.items() if math.isfinite(mean)}
        send(replies)
        batch.clear()
        logged.clear()


def main() -> None:
    if len(sys.argv) < 2 or sys.argv[1].startswith("-"):
        raise SystemExit(__doc__)
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # what a function prints is a message
    sys.stdout = sys.stderr
    sys.path[0] = os.getcwd()

    def send(lines: list[Line]) -> None:
        replies.writelines(json.dumps(line) + "\n" for line in lines)
        replies.flush()

    try:
        serve(sys.argv[1:], send)
    except RewardError as error:
        send([{"error": str(error).replace("\0", "").encode(errors="replace").decode()}])
    except BrokenPipeError:
        os._exit(1)  # the trainer is gone


if __name__ == "__main__":
    main()
