"""README.md and docs/ are true: their commands run, and the flags, links and paths that they name exist.

A command is an indented line. Those that start one of the programs run as they stand, in the page's order,
unless they end in a comment such as `# needs a GPU`. Only a host's port, `init`'s size and the length of
answers change. The tutorial's commands are its fenced `sh` blocks.
"""

import functools
import os
import re
import shutil
import subprocess
import sys

import pytest
from support import recipes
from support.data import chat, clip, picture, write_records
from support.hosts import Process, Processes
from support.inspecting import tiny_model
from support.programs import BUILD, ROOT, TRAIN, run, train

PAGES = ["README.md", *sorted(str(path.relative_to(ROOT)) for path in ROOT.glob("docs/*.md"))]
STARTS_A_PROGRAM = re.compile(r"(^|\s)vltune-(prep|train|convert-pickle|wandb)\s")
MARK = re.compile(r"# needs (a GPU|several GPUs|a network|a cluster|the published weights)$")
ENVIRONMENT = {
    "PATH": f"{BUILD / 'bin'}:{os.environ['PATH']}",
    "HF_HUB_OFFLINE": "1",
    "CUDA_VISIBLE_DEVICES": "",
}
# A folder goes before the hub, so a tiny model can lie under each name that the pages use.
MODELS = {
    "MODEL": "qwen2-vl",
    "Qwen/Qwen2-VL-2B-Instruct": "qwen2-vl",
    "Qwen/Qwen2-VL-7B-Instruct": "qwen2-vl",
    "Qwen/Qwen2.5-VL-3B-Instruct": "qwen2.5-vl",
    "Qwen/Qwen2.5-VL-7B-Instruct": "qwen2.5-vl",
    "Qwen/Qwen3-VL-2B-Instruct": "qwen3-vl",
    "HuggingFaceTB/SmolVLM-256M-Instruct": "smolvlm",
    "pretrained": "mplug-owl",
}
LOOPBACK = "tcp://127.0.0.1:5555"


def prose(page):
    return re.sub(r"^```.*?^```", "", (ROOT / page).read_text(), flags=re.S | re.M)


def commands(page):
    blocks = re.findall(r"\n\n((?: {4}.*\n)+)", re.sub(r"\\\n\s*", "", prose(page)))
    return [line.strip() for block in blocks for line in block.splitlines()]


def runnable(page):
    return [line for line in commands(page) if STARTS_A_PROGRAM.search(line) and not MARK.search(line)]


def write_chats(folder):
    picture(folder / "a.jpg")
    records = [chat("<image>Who?", "A cat.", images=["a.jpg"])] + [chat("Hi", f"No. {n}") for n in range(3)]
    for name in ("chat", "train", "captions"):
        write_records(folder / f"{name}.jsonl", records)
    write_records(folder / "questions.jsonl", records[:1])
    write_records(folder / "charts/part-1.json", records[1:])
    write_records(folder / "classes.jsonl", [{"image": "a.jpg", "prompt": "?", "label": n} for n in "ab"])


def write_shown_files(page, folder):
    """A record that a page shows stands for a data set, and for one to test on."""
    for name, text in re.findall(r"^```\w+ (\S+)\n(.*?)^```", (ROOT / page).read_text(), flags=re.S | re.M):
        (folder / name).write_text(text * (2 if name.endswith(".jsonl") else 1))
        if name.endswith(".jsonl"):
            (folder / name.replace(".jsonl", "-test.jsonl")).write_text(text)
        if "page.jpg" in text:
            picture(folder / "page.jpg", (256, 160))
        if "match.mp4" in text:
            clip(folder / "match.mp4")


def link_models(folder):
    for name, family in MODELS.items():
        if not (folder / name).exists():
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).symlink_to(tiny_model(family))


def write_project(name, folder):
    """The recipe's test files, under the names that its launch line gives them."""
    recipes.PROJECTS[name](folder)
    if name == "streaming-vlm":
        (folder / "data").symlink_to("streams")
    if name == "olmocr":
        settings = (ROOT / "scripts/recipes/olmocr.yaml").read_text()
        recipes.write(folder / "pdelfin/train/config/qwen2vl-2b.yaml", settings)
    if name.startswith("qwen-vl"):
        for path in (folder / "data").iterdir():
            path.rename(folder / path.name)


def prepare(line, folder):
    """Makes what the command takes for granted, and returns the folder in which it starts."""
    if (recipe := re.search(r"--recipe (\S+)", line)) and recipe[1] in recipes.PROJECTS:
        folder /= recipe[1]
        write_project(recipe[1], folder)
    elif not (folder / "a.jpg").exists():
        write_chats(folder)
    link_models(folder)
    for name in re.findall(r"(?:--model_name_or_path|--adapter|report) (out|lora)\b", line):
        if not (folder / name).exists():
            flags = {"model_name_or_path": "MODEL", "data_path": "train.jsonl", "lora_enable": name == "lora"}
            train(**flags, output_dir=name, cwd=folder)
    for name in re.findall(r"--output_dir (\w+)(?!\S)", line):
        shutil.rmtree(folder / name, ignore_errors=True)
    return folder


@pytest.mark.parametrize("page", [page for page in PAGES if runnable(page)])
def test_commands_run(page, tmp_path):
    address = "tcp://127.0.0.1:*"
    write_shown_files(page, tmp_path)
    with Processes() as processes:
        for line in runnable(page):
            folder = prepare(line, tmp_path)
            line = line.replace(LOOPBACK, address)
            line = re.sub(r"(init --preset \S+)-\d+b", r"\1-tiny", line)
            line = re.sub(r"--max_new_tokens \d+", "--max_new_tokens 4", line)
            if line.startswith("vltune-prep serve"):
                host = processes.add(Process(["bash", "-c", f"cd '{folder}' && exec {line}"], ENVIRONMENT))
                address = host.stdout.readline().strip()
                assert address, host.log
            else:
                run("bash", "-c", line, cwd=folder, env=ENVIRONMENT)


@pytest.mark.reference
def test_the_tutorial_runs(tmp_path):
    """The tests' Python draws a few receipts in `make`'s place, and the model is a tiny one."""
    blocks = re.findall(r"^```sh\n(.*?)^```", (ROOT / "docs/tutorial.md").read_text(), flags=re.S | re.M)
    make, script = "".join(blocks).split("\n", 1)
    example = tmp_path / "build/example"
    listed = run(
        "make", "--just-print", *make.split()[1:], "SUBMAKE=true", f"EXAMPLE={example}", cwd=ROOT
    ).stdout
    run(sys.executable, *re.search(r"(\S+receipts.py) (\S+) \d+ \d+$", listed, re.M).groups(), 4, 2, cwd=ROOT)
    (tmp_path / "build/bin").symlink_to(BUILD / "bin")
    link_models(example)
    environment = ENVIRONMENT | {"PATH": f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}"}
    script = re.sub(r"max_new_tokens([ =])64", r"max_new_tokens\g<1>4", script)
    done = run("bash", "-ec", script, cwd=tmp_path, env=environment)
    assert done.stdout.count('"eval_json_match"') == 2 and "vllm serve" in done.stderr
    for name in ("sample.html", "answers.html", "tuned/report.html", "merged/model.safetensors"):
        assert (example / name).is_file()


@functools.cache
def script_flags():
    """Those that a script or the harness takes."""
    patterns = ("scripts/**/*.py", "tests/kernels/harness/main.c")
    text = "".join(path.read_text() for pattern in patterns for path in ROOT.glob(pattern))
    return set(re.findall(r'"--([\w-]+)"', text))


@functools.cache
def answer_to(name, recipe):
    line = [TRAIN, f"--{name}", "--print_config", *(["--recipe", recipe] if recipe else [])]
    return subprocess.run(line, capture_output=True, text=True).stderr


def is_accepted(name, page):
    """Asks the program. A recipe's flags count on its page, but one recipe takes any flag, with a note."""
    if "unknown option" not in answer_to(name, None):
        return True
    recipes = re.search(r"is not one of (\S+)", answer_to("seed=1", "none"))[1].split("|")
    return str(page).endswith(("recipes.md", "moving.md")) and any(
        "unknown option" not in answer_to(name, recipe)
        and ("no effect" not in answer_to(name, recipe) or "unknown option" in answer_to("cosine", recipe))
        for recipe in recipes
    )


def test_words_that_are_no_flags_are_not_accepted():
    assert is_accepted("lora_r", "training.md") and is_accepted("save-interval", "recipes.md")
    assert not any(is_accepted(word, "recipes.md") for word in ("cosine", "steps", "defaults"))


@pytest.mark.parametrize("page", [page for page in PAGES if page != "docs/flags.md"])
def test_flags_exist(page):
    """A flag in code that starts with another program's name is that program's."""
    ours = [line[found.start() :] for line in commands(page) if (found := STARTS_A_PROGRAM.search(line))]
    ours += re.findall(r"`((?:--|vltune-)[^`]*)`", prose(page))
    named = {
        name
        for text in ours
        for name in re.findall(r"(?<!\S)--([a-z][\w-]*)(?![\w.-])", text)
        if re.match("vltune-(prep|train)", text) or name not in script_flags()
    }
    assert {name for name in named - {"no-KEY"} if not is_accepted(name, page)} == set()


def anchors(path):
    headings = re.findall(r"^#+ (.*)", prose(path), flags=re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES)
def test_links_paths_and_targets_exist(page):
    text, missing = prose(page), []
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
        path = (ROOT / page).parent / name if name else ROOT / page
        if not path.exists() or (anchor and anchor not in anchors(path)):
            missing.append(f"{name}#{anchor}")

    code = commands(page) + re.findall(r"`([^`]+)`", text)
    in_the_tree = (
        r"(?<!\S)((?:\.ci|docs|kernels|prep|proto|scripts|shared|tests|train)/\S*?)(?:::(\w+))?'?(?!\S)"
    )
    for name, test in re.findall(in_the_tree, "\n".join(code)):
        found = list(ROOT.glob(name.replace("NAME", "*")))
        if not found or (test and f" {test}(" not in found[0].read_text()):
            missing.append(f"{name} {test}")

    rules = "".join(path.read_text() for path in [ROOT / "Makefile", *ROOT.glob("scripts/make/**/*.mk")])
    targets = " ".join(re.findall(r"^\.PHONY:(.*)", rules, flags=re.M)).split()
    missing += [
        name for name in re.findall(r"^make ([a-z][\w-]*)", "\n".join(code), re.M) if name not in targets
    ]
    assert missing == []


def test_the_readme_links_every_page():
    assert [page for page in PAGES[1:] if f"]({page})" not in prose("README.md")] == []
