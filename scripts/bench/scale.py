"""Times the tokenizer beside `tokenizers`, the index of a large data set, and a host that serves the cache.

Prints Markdown tables. The data is generated under $TMPDIR, and takes about 2 GB at the default size.
Build first: make test-programs
"""

import argparse
import io
import json
import os
import pydoc_data.topics
import random
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from statistics import median
from typing import Any

from PIL import Image
from samples import picture
from workloads import Shape

PROSE = " ".join(pydoc_data.topics.topics.values())  # half a megabyte of English and code
PHOTO = Shape(1008, 784, 0)
ROUNDS, STEPS, BATCH = 6, 100, 8  # from the cache; the first round only warms up


@dataclass
class Bench:
    build: Path
    folder: Path
    threads: int

    @property
    def model(self) -> Path:
        return self.folder / "model"

    def prep(self, command: str, data: Path, *flags: str) -> list[str]:
        line = [str(self.build / "bin/vltune-prep"), command, f"--model_name_or_path={self.model}"]
        return [
            *line,
            f"--data_path={data}",
            f"--index_dir={self.folder}",
            f"--threads={self.threads}",
            *flags,
        ]


def write_model(bench: Bench) -> Any:
    """A checkpoint without weights, with Qwen's real vocabulary. Gives its tokenizer."""
    preset = ["--preset=qwen2-vl-2b", "--decoder_layers=1", "--tower_layers=1", f"--output_dir={bench.model}"]
    subprocess.run([bench.build / "bin/vltune-train", "init", *preset], check=True, capture_output=True)
    (bench.model / "model.safetensors").unlink()
    sys.path.append(str(Path(__file__).resolve().parents[2] / "tests"))
    tokenizer = import_module("support.checkpoints").real_vocabulary()
    tokenizer.save(str(bench.model / "tokenizer.json"), pretty=False)
    return tokenizer


def time_tokenizer(bench: Bench, peer: Any) -> None:
    """Each side starts cold, and gets the same texts of 1,000 characters one by one."""
    draw = random.Random(0)
    kinds = {
        "English and code": PROSE,
        "Random Chinese": "".join(draw.choices([*map(chr, range(0x4E00, 0x5A00)), *"，。" * 150], k=200_000)),
    }
    print("| Text | vltune, MB/s | tokenizers, MB/s | Speed-up |\n|---|---|---|---|")
    for kind, whole in kinds.items():
        texts = [whole[start : start + 1000] for start in range(0, len(whole), 1000)]
        line = [
            str(bench.build / "tests/tools/shared/model_files"),
            "tokenize",
            f"--model_name_or_path={bench.model}",
        ]
        output = subprocess.check_output(line, input=json.dumps([{"text": text} for text in texts]).encode())
        answers = [json.loads(answer) for answer in output.splitlines()[:-1]]
        start = time.process_time()
        encodings = peer.encode_batch_fast(texts)
        theirs, ours = time.process_time() - start, sum(answer["seconds"] for answer in answers)
        if [answer["ids"] for answer in answers] != [encoding.ids for encoding in encodings]:
            raise SystemExit(f"{kind}: the ids differ")
        size = len(whole.encode()) / 1e6
        print(f"| {kind} | {size / ours:.1f} | {size / theirs:.1f} | {theirs / ours:.1f}x |", flush=True)


def chat(image: str, answer: str) -> str:
    turns = [("user", "<image>What does this page say?"), ("assistant", answer)]
    return json.dumps({"messages": [{"role": r, "content": text} for r, text in turns], "images": [image]})


def write_records(folder: Path, count: int) -> Path:
    """Records of about 150 tokens, ten to an image file."""
    small = io.BytesIO()
    Image.new("RGB", (56, 56)).save(small, "JPEG")
    names = [f"{number // 1000}/{number}.jpg" for number in range(max(count // 10, 1))]
    for name in names:
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(small.getvalue())
    draw, prose = random.Random(0), " ".join(PROSE.replace("<", "").split())
    with (folder / "records.jsonl").open("w") as file:
        for _ in range(count):
            start = draw.randrange(len(prose) - 500)
            print(chat(draw.choice(names), prose[start : start + 500]), file=file)
    return folder / "records.jsonl"


def report_start(what: str, line: list[str]) -> None:
    """GNU time gives the child's own peak, where Python's resource module would count this process too."""
    done = subprocess.run(["time", "-f", "%e %U %S %M", *line], capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(done.stderr)
    wall, user, system, kib = map(float, done.stderr.splitlines()[-1].split())
    print(f"| {what} | {wall:.2f} | {user + system:.2f} | {kib / 1024:.0f} |", flush=True)


def time_index(bench: Bench, count: int) -> None:
    many, one = write_records(bench.folder, count), bench.folder / "one.jsonl"
    one.write_text(chat("0/0.jpg", "Nothing."))
    print(f"\n| Start, {bench.threads} threads | Seconds | CPU-seconds | Peak MiB |\n|---|---|---|---|")
    report_start("One record", bench.prep("bench", one, "--seconds=0"))
    for start in ["first", "second"]:
        report_start(f"{count:,} records, {start}", bench.prep("bench", many, "--seconds=0"))


def children_seconds() -> float:
    return os.times().children_user + os.times().children_system


def time_cache(bench: Bench) -> None:
    """The reader is the trainer's feed. The cache holds 200 photos of 0.8 megapixels."""
    for number in range(8):
        picture(PHOTO, number).save(bench.folder / f"photo-{number}.jpg")
    data, cache = bench.folder / "photos.jsonl", f"--lmdb={bench.folder / 'cache'}"
    data.write_text("\n".join(chat(f"photo-{number % 8}.jpg", PROSE[:500]) for number in range(200)))
    subprocess.run(bench.prep("cache", data, cache), check=True, capture_output=True)
    serve = [str(bench.build / "bin/vltune-prep"), "serve", cache, "--bind=tcp://127.0.0.1:*"]
    started = children_seconds()
    with subprocess.Popen(serve, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as host:
        try:
            assert host.stdout
            pull = [str(bench.build / "tests/tools/train/pull"), "--prep", host.stdout.readline().split()[-1]]
            orders = f"start 0 0 0 {STEPS * ROUNDS} {BATCH} {BATCH}\n" + f"time {STEPS} 0\n" * ROUNDS
            output = subprocess.run(pull, input=orders, text=True, check=True, capture_output=True).stdout
        finally:
            host.terminate()
    rounds = [json.loads(line) for line in output.splitlines() if "bytes_per_second" in line]
    rates = [entry["bytes_per_second"] / 1e9 for entry in rounds[1:]]
    cost = (children_seconds() - started) / (
        len(rounds) * STEPS * BATCH * PHOTO.width * PHOTO.height * 3 / 1e9
    )
    print("\n| Cache over loopback, GB/s | Least | Most | CPU-seconds a GB |\n|---|---|---|---|")
    print(f"| {median(rates):.2f} | {min(rates):.2f} | {max(rates):.2f} | {cost:.2f} |")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--build", type=Path, default=Path("build"))
    parser.add_argument("--records", type=int, default=1_000_000)
    parser.add_argument("--threads", type=int, default=2, help="for the index")
    parts = ["tokenizer", "index", "cache"]
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    args = parser.parse_args()
    print(f"Load before the start: {os.getloadavg()[0]:.1f}. Figures by the clock need an idle machine.\n")
    os.environ["TOKENIZERS_PARALLELISM"] = "false"

    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(args.build, Path(folder), args.threads)
        peer = write_model(bench)
        if "tokenizer" in args.only:
            time_tokenizer(bench, peer)
        if "index" in args.only:
            time_index(bench, args.records)
        if "cache" in args.only:
            time_cache(bench)


if __name__ == "__main__":
    main()
