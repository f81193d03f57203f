"""The programs as a stranger gets them: installed, bundled or packaged, and with their own help."""

import os
import re
import shutil
import sys
import sysconfig
from pathlib import Path

import pytest
from support.data import chat, chat_data, clip, picture, write_records
from support.programs import BUILD, PREP, ROOT, TRAIN, run
from support.shards import write_parquet


def make(*words):
    run(
        "make",
        "--assume-old=all",
        "--assume-old=prep",
        "--assume-old=train",
        f"BUILD={BUILD}",
        *words,
        cwd=ROOT,
    )


def train_on_pictures_and_video(programs, folder, video=True):
    """The main job, from a folder that has nothing to do with the checkout."""
    folder.mkdir()
    clip(folder / "clip.mp4")
    pictures = [picture(folder / name).name for name in ["a.avif", "a.pdf"]]
    data = [
        chat_data(folder, 3),
        write_parquet(folder / "a.parquet", [chat("Hi", "Ho")]),
        write_records(
            folder / "clips.jsonl", [chat("<video><image><image>", "a", videos=["clip.mp4"], images=pictures)]
        ),
    ]
    data = data if video else data[0]
    env = {"PATH": f"{programs}:/usr/bin:/bin", "LD_DEBUG": "libs", "LD_DEBUG_OUTPUT": str(folder / "loaded")}
    run("vltune-train", "init", preset="qwen2-vl-tiny", output_dir="model", cwd=folder, env=env)
    run("vltune-train", model_name_or_path="model", data_path=data, output_dir="out", cwd=folder, env=env)
    assert (folder / "out/model.safetensors").exists()
    logs = "".join(path.read_text() for path in folder.glob("loaded.*"))
    loaded = {Path(path).resolve() for path in re.findall(r"calling init: (/.*)", logs)}
    assert not [path for path in loaded if path.is_relative_to(BUILD)]
    return {path.name.split(".so")[0]: path for path in loaded}


@pytest.mark.reference
@pytest.mark.parametrize("newer", [[], ["100", "120"]], ids=["before Blackwell", "with Blackwell"])
def test_plain_make_compiles_for_ada_and_for_the_newest_cards_that_nvcc_knows(newer, tmp_path):
    nvcc = tmp_path / "nvcc"
    nvcc.write_text(f"#!/bin/sh\nprintf 'sm_%s\\n' 75 80 86 89 90 {' '.join(newer)}\n")
    nvcc.chmod(0o755)
    # `make test` exports its own choice of cards.
    plain = ["env", *(f"--unset={name}" for name in ["CUDA", "CUDA_ARCHS", "MAKEFLAGS"]), "make", "--dry-run"]
    commands = run(*plain, f"BUILD={tmp_path}/build", f"NVCC={nvcc}", cwd=ROOT).stdout.splitlines()
    line = next(line for line in commands if "-c kernels/cuda/table.cu" in line)
    cards = ["80", "89", "90", *newer]
    assert re.findall(r"code=(\w+)", line) == [*(f"sm_{card}" for card in cards), f"compute_{cards[-1]}"]


def test_an_installed_tree_runs_after_it_has_moved(tmp_path):
    make("install", f"PREFIX={tmp_path}/first")
    (tmp_path / "first").rename(tmp_path / "moved")
    train_on_pictures_and_video(tmp_path / "moved/bin", tmp_path / "work")
    assert (tmp_path / "moved/share/man/man1/vltune-prep.1").exists()


@pytest.mark.reference
def test_the_bundle_brings_its_libraries(tmp_path):
    make("bundle", f"PACKAGES={tmp_path}/made")
    (archive,) = (tmp_path / "made").glob("*.tar.gz")
    run("tar", "-C", tmp_path, "-xf", archive)
    shutil.rmtree(tmp_path / "made")
    (tree,) = tmp_path.glob("vltune-*")
    loaded = train_on_pictures_and_video(tree / "bin", tmp_path / "work")
    for library in [
        "libarrow",
        "libcsv",
        "libzmq",
        "liblmdb",
        "libavcodec",
        "libjpeg",
        "libopenblas",
        "libsodium",
        "libavutil",
    ]:
        assert loaded[library].is_relative_to(tree)
    assert loaded["libheif"].is_relative_to(tree) and loaded["libpoppler"].is_relative_to(tree)


@pytest.mark.reference
@pytest.mark.skipif(not shutil.which("dpkg-deb"), reason="not Debian or Ubuntu")
def test_the_packages_run_and_prep_needs_no_cuda(tmp_path):
    make("deb", f"PACKAGES={tmp_path}")
    prep, trainer = sorted(tmp_path.glob("*.deb"))
    needs = run("dpkg-deb", "--field", prep, "Depends").stdout
    assert "libzmq" in needs and "libavcodec" in needs and not re.search("cuda|cublas|nvidia", needs)
    # A root of its own, whose database says what this machine has installed, so dpkg checks the dependencies.
    database = tmp_path / "root/var/lib/dpkg"
    for folder in ("info", "updates", "triggers"):
        (database / folder).mkdir(parents=True)
    shutil.copy("/var/lib/dpkg/status", database)
    dpkg = ["dpkg", f"--root={tmp_path}/root", "--force-not-root", "--force-bad-path", "--no-triggers"]
    run(*dpkg, f"--log={tmp_path}/dpkg.log", "--install", prep, trainer)
    train_on_pictures_and_video(tmp_path / "root/usr/bin", tmp_path / "work")


WITHOUT_PYTORCH = """
import ssl, vltune, vltune._client  # ssl loads the system's libcrypto, beside the wheel's
flags = dict(model_name_or_path="out", data_path="train.jsonl")
assert vltune.evaluate(**flags)["eval_loss"] > 0
assert vltune._client.Client(flags, 0, 1, 1, False).facts["samples"] == 3
"""


def clean_python(folder):
    run(sys.executable, "-m", "venv", "--without-pip", folder)
    return folder / "bin/python"


def pip_install(python, *words, env=None):
    run(sys.executable, "-m", "pip", "--python", python, "install", "--no-compile", *words, env=env)


@pytest.mark.reference
def test_the_wheel_brings_its_libraries_but_for_nvidias(tmp_path):
    """The modules' libraries would take another minute; VLTUNE_LONG=1 packs them too."""
    cuda, video = "CUDA" in run(TRAIN, "--version").stdout, bool(os.environ.get("VLTUNE_LONG"))
    left_out = [] if video else ["VIDEO=0", "HEIF=0", "PDF=0", "PARQUET=0"]
    make(
        "wheel", f"PACKAGES={tmp_path}", f"WHEEL_TOOLS={sys.prefix}/wheel-tools", f"CUDA={cuda:d}", *left_out
    )
    (wheel,) = tmp_path.glob("vltune-*-py3-none-manylinux*.whl")
    python = clean_python(tmp_path / "venv")
    pip_install(python, "--no-deps", wheel)
    (packages,) = tmp_path.glob("venv/lib/*/site-packages")
    (packages / "nvidia").symlink_to(
        Path(sysconfig.get_path("platlib")) / "nvidia"
    )  # PyTorch has brought them
    (metadata,) = packages.glob("vltune-*/METADATA")
    assert len(re.findall(r"Requires-Dist: nvidia-(cublas|nccl)", metadata.read_text())) == 2 * cuda

    loaded = train_on_pictures_and_video(python.parent, tmp_path / "work", video)
    for library in ["libzmq", "liblmdb", "libjpeg", "libopenblas", *["libavcodec"] * video]:
        (path,) = [path for name, path in loaded.items() if name.startswith(library)]
        assert path.is_relative_to(packages)
    assert not cuda or "site-packages/nvidia" in str(loaded["libcublasLt"])
    run(python, "-c", WITHOUT_PYTORCH, cwd=tmp_path / "work")


@pytest.mark.reference
@pytest.mark.skipif(not os.environ.get("VLTUNE_LONG"), reason="builds everything again")
def test_pip_installs_the_last_commit_from_git(tmp_path):
    python = clean_python(tmp_path / "venv")
    env = {"CUDA": "0", "VLTUNE_BUILD": "", "MAKEFLAGS": ""}
    pip_install(python, f"git+file://{ROOT}#subdirectory=scripts/python", env=env)
    train_on_pictures_and_video(python.parent, tmp_path / "work")


@pytest.mark.parametrize("program", [PREP, TRAIN], ids=["prep", "train"])
def test_a_program_describes_itself(program):
    assert re.fullmatch(
        rf"{program.name} [\d.]+ \(commit \w+\)\nback ends: .+\n", run(program, "--version").stdout
    )
    page = run(program, "--man-page").stdout
    commands = re.findall(r"^  ([a-z]+)  ", run(program, "--help").stdout, re.MULTILINE)
    assert len(commands) >= 5
    for command in commands:
        assert f".B {program.name} {command}\n" in page
        for flag in re.findall(r"^  --(\w+)", run(program, command, "--help", "all").stdout, re.MULTILINE):
            assert f"\\-\\-{flag}\\fR" in page
    assert "is not a command" in run(program, "nonsense", status=2).stderr


@pytest.mark.parametrize(
    ("typed", "offered"),
    [
        ("mer", "merge"),
        ("--max_grad", "--max_grad_norm"),
        ("init --pre", "--preset"),
        ("--device c", "cpu cuda"),
    ],
)
def test_bash_completes_commands_flags_and_choices(typed, offered):
    script = run(TRAIN, "--bash-completion").stdout
    script += 'COMP_WORDS=("$@"); COMP_CWORD=$(($# - 1)); _vltune-train; echo "${COMPREPLY[@]}"'
    assert run("bash", "-c", script, "bash", "vltune-train", *typed.split()).stdout.strip() == offered
