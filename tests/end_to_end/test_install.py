"""The programs as a stranger gets them: installed, bundled or packaged, and with their own help."""

import re
import shutil
from pathlib import Path

import pytest
from support.data import chat, chat_data, clip, picture, write_records
from support.programs import BUILD, PREP, ROOT, TRAIN, run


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


def train_on_pictures_and_video(programs, folder):
    """The main job, from a folder that has nothing to do with the checkout."""
    folder.mkdir()
    clip(folder / "clip.mp4")
    pictures = [picture(folder / name).name for name in ["a.avif", "a.pdf"]]
    data = [
        chat_data(folder, 3),
        write_records(
            folder / "clips.jsonl", [chat("<video><image><image>", "a", videos=["clip.mp4"], images=pictures)]
        ),
    ]
    env = {"PATH": f"{programs}:/usr/bin:/bin", "LD_DEBUG": "libs", "LD_DEBUG_OUTPUT": str(folder / "loaded")}
    run("vltune-train", "init", preset="qwen2-vl-tiny", output_dir="model", cwd=folder, env=env)
    run("vltune-train", model_name_or_path="model", data_path=data, output_dir="out", cwd=folder, env=env)
    assert (folder / "out/model.safetensors").exists()
    logs = "".join(path.read_text() for path in folder.glob("loaded.*"))
    loaded = {Path(path).resolve() for path in re.findall(r"calling init: (/.*)", logs)}
    assert not [path for path in loaded if path.is_relative_to(BUILD)]
    return {path.name.split(".so")[0]: path for path in loaded}


@pytest.mark.reference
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
    for library in ["libzmq", "liblmdb", "libavcodec", "libjpeg", "libopenblas", "libsodium", "libavutil"]:
        assert loaded[library].is_relative_to(tree)
    assert loaded["libheif"].is_relative_to(tree) and loaded["libpoppler"].is_relative_to(tree)


@pytest.mark.reference
@pytest.mark.skipif(not shutil.which("dpkg-deb"), reason="not Debian or Ubuntu")
def test_the_packages_run_and_prep_needs_no_cuda(tmp_path):
    make("deb", f"PACKAGES={tmp_path}")
    prep, trainer = sorted(tmp_path.glob("*.deb"))
    needs = run("dpkg-deb", "--field", prep, "Depends").stdout
    assert "libzmq" in needs and "libavcodec" in needs and not re.search("cuda|cublas|nvidia", needs)
    for package in (prep, trainer):
        run("dpkg-deb", "--extract", package, tmp_path / "root")
    train_on_pictures_and_video(tmp_path / "root/usr/bin", tmp_path / "work")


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
        for flag in re.findall(r"^  --(\w+)", run(program, command, "--help").stdout, re.MULTILINE):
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
