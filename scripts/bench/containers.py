"""Times shuffled prep from Parquet and from tar beside loose files, with the first start and a restart.

Prints a Markdown table. The data is generated under $TMPDIR, one set at a time, from a few repeated photos.
So the loose files always come from the page cache. Build first: make
"""

import argparse
import io
import json
import os
import shutil
import subprocess
import tarfile
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import pyarrow
import pyarrow.parquet
from samples import picture
from workloads import Shape

PHOTO, PHOTOS = Shape(1008, 784, 0), 16
GROUP_BYTES, GROUPS_IN_SHARD, WINDOW_BYTES = 100e6, 5, 2**30
Row = tuple[int, bytes, dict[str, str]]  # its number, its picture and its text
Writer = Callable[[Path, list[list[Row]]], None]


@dataclass
class Usage:
    seconds: float
    cpu_seconds: float
    peak_mib: float
    output: str


def measure(*line: str | Path) -> Usage:
    """GNU time counts a child of the child too, and gives the larger peak."""
    done = subprocess.run(["time", "-f", "%e %U %S %M", *line], capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(done.stderr)
    wall, user, system, kib = map(float, done.stderr.splitlines()[-1].split())
    return Usage(wall, user + system, kib / 1024, done.stdout)


def write_loose(stem: Path, groups: list[list[Row]]) -> None:
    for number, content, _ in groups[0][:PHOTOS]:
        (stem.parent / f"{number % PHOTOS}.jpg").write_bytes(content)
    lines = [json.dumps({"image": f"{n % PHOTOS}.jpg", **text}) for rows in groups for n, _, text in rows]
    stem.with_suffix(".jsonl").write_text("\n".join(lines))


def write_parquet(stem: Path, groups: list[list[Row]]) -> None:
    """As datasets 5 does: pictures plain and uncompressed, text with Snappy and dictionaries."""
    text_columns = list(groups[0][0][2])
    codecs = dict.fromkeys(text_columns, "snappy") | {"image.bytes": "none", "image.path": "none"}
    records = [
        {"image": {"bytes": data, "path": f"{n}.jpg"}, **text} for rows in groups for n, data, text in rows
    ]
    pyarrow.parquet.write_table(
        pyarrow.Table.from_pylist(records),
        stem.with_suffix(".parquet"),
        row_group_size=len(groups[0]),
        compression=codecs,
        use_dictionary=text_columns,
        write_statistics=False,
    )


def write_tar(stem: Path, groups: list[list[Row]]) -> None:
    with tarfile.open(stem.with_suffix(".tar"), "w", copybufsize=2**20) as archive:  # type: ignore[call-overload]
        for number, data, text in (row for rows in groups for row in rows):
            for extension, content in (("jpg", data), ("json", json.dumps(text).encode())):
                member = tarfile.TarInfo(f"{number:08}.{extension}")
                member.size = len(content)
                archive.addfile(member, io.BytesIO(content))


def write_set(folder: Path, write: Writer, photos: list[bytes], gigabytes: float) -> None:
    folder.mkdir()
    in_group = round(GROUP_BYTES * len(photos) / sum(map(len, photos)))
    count = round(gigabytes * 1e9 / GROUP_BYTES) * in_group
    rows = [
        (n, photos[n % PHOTOS], {"question": "What is this?", "answer": f"Photo {n}."}) for n in range(count)
    ]
    groups = [rows[first : first + in_group] for first in range(0, count, in_group)]
    for first in range(0, len(groups), GROUPS_IN_SHARD):
        write(folder / f"train-{first:05}", groups[first : first + GROUPS_IN_SHARD])


def first_start(line: list[str | Path], folder: Path, from_disk: bool) -> Usage:
    """The median of three by CPU time, each without an index."""
    usages = []
    for _ in range(3):
        shutil.rmtree(folder / "index", ignore_errors=True)
        for shard in (folder / "set").iterdir() if from_disk else ():
            with shard.open("rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        usages.append(measure(*line))
    return sorted(usages, key=lambda usage: usage.cpu_seconds)[1]


def report(name: str, programs: Path, folder: Path, threads: int, samples: int) -> None:
    flags = [
        f"--model_name_or_path={folder}/model",
        f"--data_path={folder}/set",
        f"--index_dir={folder}/index",
    ]
    flags += ["--max_pixels=200704", f"--threads={threads}"]
    plain_read = first_start(["sh", "-c", 'cat "$0"/* >/dev/null', folder / "set"], folder, from_disk=True)
    cold, first = (
        first_start([programs / "vltune-prep", "bench", *flags, "--seconds=0"], folder, from_disk)
        for from_disk in (True, False)
    )
    step = [
        "--device=cpu",
        "--max_steps=1",
        "--per_device_train_batch_size=16",
        "--freeze_vision_tower",
        "--freeze_merger",
    ]
    restart = measure(programs / "vltune-train", *flags, *step, f"--output_dir={folder}/out")
    shuffled = measure(programs / "vltune-prep", "bench", *flags, f"--samples={samples}")
    rate = json.loads(shuffled.output)["samples_per_cpu_second"]
    written = sum(file.stat().st_size for file in (folder / "index").rglob("*")) / 2**20
    cells = [
        name,
        *(f"{usage.cpu_seconds:.2f}" for usage in (first, cold, plain_read)),
        f"{written:.1f}",
        f"{restart.cpu_seconds:.1f}",
        f"{restart.seconds:.1f}",
    ]
    cells += [f"{rate:.0f}", f"{max(first.peak_mib, shuffled.peak_mib):.0f}"]
    print(f"| {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    writers: dict[str, Writer] = {"loose": write_loose, "parquet": write_parquet, "tar": write_tar}
    parser.add_argument("--build", type=Path, default=Path("build"))
    parser.add_argument("--gigabytes", type=float, nargs="+", default=[1, 10])
    parser.add_argument("--only", nargs="+", choices=writers, default=list(writers))
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--samples", type=int, help="for the rate; a few leave only the starts to time")
    args = parser.parse_args()
    photos = []
    for number in range(PHOTOS):
        picture(PHOTO, number).save(file := io.BytesIO(), "JPEG", quality=95)
        photos.append(file.getvalue())
    photo_bytes = sum(map(len, photos)) / PHOTOS
    print(f"Load before the start: {os.getloadavg()[0]:.1f}. A photo has {photo_bytes / 1e3:.0f} kB.\n")
    titles = [
        "Data",
        "First start, CPU-s",
        "From the disk",
        "cat from the disk",
        "MiB written",
        "Restart and a step, CPU-s",
        "By the clock",
        "Samples a CPU-second",
        "Peak MiB",
    ]
    print(f"| {' | '.join(titles)} |\n{'|---' * len(titles)}|")
    with tempfile.TemporaryDirectory() as scratch:
        folder, programs = Path(scratch), args.build / "bin"
        preset = ["--preset=qwen2-vl-tiny", "--decoder_layers=1", "--tower_layers=1"]
        measure(programs / "vltune-train", "init", *preset, f"--output_dir={folder}/model")
        for name in args.only:
            for gigabytes in args.gigabytes:
                write_set(folder / "set", writers[name], photos, gigabytes)
                os.sync()  # or the trainer's first write waits for these
                # Parquet runs on into a third window, whose groups push out those of the first.
                windows = 2.9 if name == "parquet" else 0.5
                samples = round(min(windows * WINDOW_BYTES, gigabytes * 1e9) / photo_bytes)
                report(f"{name}, {gigabytes:g} GB", programs, folder, args.threads, args.samples or samples)
                for made in ("set", "index", "out"):
                    shutil.rmtree(folder / made)


if __name__ == "__main__":
    main()
