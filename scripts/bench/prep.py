"""Times preprocessing on one core beside the Python tools, and then on many threads. Prints a Markdown table.

One-core figures are CPU time, the best of a few rounds. Every choice favours the peers: they get the faster
of transformers' two image processors, tokenize nothing and copy nothing between processes.
Build first: make all build/tests/tools/prep/media
"""

import argparse
import importlib.util
import json
import os
import random
import shutil
import statistics
import string
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import av
import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFont
from samples import picture
from transformers import Qwen2VLImageProcessor, Qwen2VLImageProcessorPil, Qwen2VLVideoProcessor
from workloads import Shape

MIN_PIXELS, MAX_PIXELS = 200_704, 937_664
ROUNDS, ALTERNATIONS = 3, 7
FLOAT_FILTER = 2


def best_seconds(work: Callable[[], object]) -> float:
    times = []
    for _ in range(ROUNDS):
        start = time.process_time()
        work()
        times.append(time.process_time() - start)
    return min(times)


def report(what: str, ours: float, theirs: float, peer: str) -> None:
    print(f"| {what} | {ours * 1e3:.2f} | {theirs * 1e3:.2f} | {theirs / ours:.2f}x | {peer} |", flush=True)


def ask(build: Path, **request: object) -> dict[str, Any]:
    """One request to the media tool, repeated; each of its times is the best."""
    lines = (json.dumps({**request, "no_bytes": True}, default=str) + "\n") * ROUNDS
    done = subprocess.run([build / "tests/tools/prep/media"], input=lines, text=True, capture_output=True)
    answers = [json.loads(line) for line in done.stdout.splitlines()]
    if done.returncode or "error" in answers[0]:
        raise SystemExit(done.stderr or answers[0]["error"])
    return {name: min(answer[name] for answer in answers) for name in answers[0]}


def write_photos(folder: Path) -> list[Path]:
    draw = random.Random(0)
    paths = [folder / f"{number}.jpg" for number in range(24)]
    for number, path in enumerate(paths):
        picture(Shape(draw.randint(600, 1500), draw.randint(500, 1300), 0), number).save(path, quality=75)
    return paths


def write_screenshot(path: Path) -> Path:
    """Three panes full of small, anti-aliased text."""
    draw = random.Random(0)
    image = Image.new("RGB", (1920, 1080))
    canvas, font = ImageDraw.Draw(image), ImageFont.load_default(14)
    for left, paper, ink in [
        (0, "#252526", "#9cdcfe"),
        (640, "white", "#202020"),
        (1280, "#fdf6e3", "#268bd2"),
    ]:
        canvas.rectangle((left, 0, left + 640, 1080), paper)
        for top in range(0, 1080, 18):
            canvas.text(
                (left + 8, top), "".join(draw.choices(string.ascii_letters + " " * 10, k=90)), ink, font
            )
    image.save(path)
    return path


def write_video(path: Path) -> Path:
    """Ten seconds of a pan over a grainy picture, with another crossing it, in x264's default settings."""
    backdrop, actor = np.asarray(picture(Shape(2560, 1400, 0), 0)), np.asarray(picture(Shape(300, 300, 0), 1))
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264", 30, {"g": "250"}, width=1280, height=720)
        for number in range(300):
            pixels = backdrop[number : number + 720, 2 * number : 2 * number + 1280].copy()
            pixels[200:500, number : number + 300] = actor
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, format="rgb24")))
        container.mux(stream.encode())
    return path


def decode_image(path: Path) -> Image.Image:
    image = Image.open(path)
    image.load()
    return image if image.mode == "RGB" else image.convert("RGB")


def processor_seconds(images: Sequence[Image.Image]) -> float:
    def process(processor: Any) -> None:
        for image in images:
            processor(image, return_tensors="pt")

    size = {"shortest_edge": MIN_PIXELS, "longest_edge": MAX_PIXELS}
    kinds = [Qwen2VLImageProcessor, Qwen2VLImageProcessorPil]
    return min(best_seconds(partial(process, kind(size=size))) for kind in kinds)


def run_bench(build: Path, model: Path, data: Path, threads: int) -> tuple[float, float]:
    """Gives samples per second by the clock, and CPU seconds per sample."""
    flags = {"model_name_or_path": model, "data_path": data, "index_dir": data.parent, "threads": threads}
    flags |= {"min_pixels": MIN_PIXELS, "max_pixels": MAX_PIXELS}
    line = [str(build / "bin/vltune-prep"), "bench", *(f"--{name}={value}" for name, value in flags.items())]
    result = json.loads(subprocess.check_output(line, text=True).splitlines()[-1])
    return result["samples_per_second"], 1 / result["samples_per_cpu_second"]


def write_chats(photos: list[Path], path: Path) -> Path:
    turns = [("user", "<image>What do you see?"), ("assistant", "A picture of something. " * 20)]
    messages = [{"role": role, "content": text} for role, text in turns]
    path.write_text("".join(json.dumps({"messages": messages, "images": [str(p)]}) + "\n" for p in photos))
    return path


def time_photos(build: Path, model: Path, data: Path, photos: list[Path]) -> None:
    decoding = best_seconds(lambda: [decode_image(path).size for path in photos])
    theirs = (decoding + processor_seconds([decode_image(path) for path in photos])) / len(photos)
    report("Photo, file to sample", run_bench(build, model, data, 1)[1], theirs, "Pillow and the processor")


def compare_builds(build: Path, other: Path, model: Path, data: Path) -> None:
    """Runs alternate, so that both builds meet the same load."""
    pairs = [[run_bench(each, model, data, 1)[1] for each in (build, other)] for _ in range(ALTERNATIONS)]
    ours, theirs = (statistics.median(times) for times in zip(*pairs, strict=True))
    report(f"Photo, median of {ALTERNATIONS} alternating runs", ours, theirs, str(other))


def time_loader(build: Path, model: Path, data: Path, photos: list[Path]) -> None:
    """Whole batches of four, as `model(**batch)` takes them. The time includes the child's, and its start."""
    vltune = import_package(build, data.parent)
    flags = dict(model_name_or_path=model, data_path=data, index_dir=data.parent, threads=1)

    def ours() -> float:
        before = sum(os.times()[:4])
        with vltune.Batches(
            **flags, per_device_train_batch_size=4, min_pixels=MIN_PIXELS, max_pixels=MAX_PIXELS
        ) as batches:
            samples = sum(len(batch["input_ids"]) for _ in range(10) for batch in batches)
        return (sum(os.times()[:4]) - before) / samples

    def theirs(processor: Any) -> None:
        for first in range(0, len(photos), 4):
            processor([decode_image(path) for path in photos[first : first + 4]], return_tensors="pt")

    seconds, size = min(ours(), ours()), {"shortest_edge": MIN_PIXELS, "longest_edge": MAX_PIXELS}
    for name, kind in {"Pillow's": Qwen2VLImageProcessorPil, "torchvision's": Qwen2VLImageProcessor}.items():
        peer = best_seconds(partial(theirs, kind(size=size))) / len(photos)
        report("Photo, file to float32 batch", seconds, peer, f"Pillow and {name} processor")


def import_package(build: Path, folder: Path) -> Any:
    """The Python package over this build's programs, laid out as in the wheel."""
    package = shutil.copytree(Path(__file__).parents[1] / "python/vltune", folder / "package/vltune")
    for name in ("bin", "lib"):
        (package / name).symlink_to((build / name).resolve())
    sys.path.insert(0, str(package.parent))
    return importlib.import_module("vltune")


def time_screenshot(build: Path, path: Path) -> None:
    image = decode_image(path)
    limits = {"factor": 28, "min_pixels": MIN_PIXELS, "max_pixels": MAX_PIXELS}
    size = ask(build, action="fit", size=[image.height, image.width], **limits)["size"]
    ours = ask(build, action="image", source=path, size=size)
    report("Screenshot, decoding", ours["decode_seconds"], best_seconds(lambda: decode_image(path)), "Pillow")
    report("Screenshot, after decoding", ours["resize_seconds"], processor_seconds([image]), "the processor")


def decode_with_pyav(path: Path, numbers: list[int]) -> list[Any]:
    with av.open(str(path)) as container:
        container.streams.video[0].thread_count = 1
        frames = enumerate(container.decode(video=0))
        return [frame.to_ndarray(format="rgb24") for number, frame in frames if number in numbers]


def decode_with_torchcodec(path: Path, numbers: list[int]) -> object:
    from torchcodec.decoders import VideoDecoder

    return VideoDecoder(path, num_ffmpeg_threads=1).get_frames_at(numbers)


def time_video(build: Path, path: Path, folder: Path) -> None:
    clip = ask(build, action="video", source=path, choose_only=True)
    numbers, (height, width) = clip["frames"], clip["size"]
    ours = ask(build, action="video", source=path, frames=numbers)
    seconds = (ours["scan_seconds"] + ours["decode_seconds"]) / len(numbers)
    peers: dict[str, Callable[[Path, list[int]], object]] = {"PyAV": decode_with_pyav}
    if importlib.util.find_spec("torchcodec"):
        peers["torchcodec"] = decode_with_torchcodec
    for name, decode in peers.items():
        report(
            "Video frame, decoding",
            seconds,
            best_seconds(partial(decode, path, numbers)) / len(numbers),
            name,
        )

    frames = decode_with_pyav(path, numbers)
    Image.fromarray(frames[0]).save(folder / "frame.png")
    resized = ask(
        build, action="image", source=folder / "frame.png", size=[height, width], filter=FLOAT_FILTER
    )
    processor = Qwen2VLVideoProcessor(size={"shortest_edge": 1, "longest_edge": height * width * 1.05})
    video = torch.from_numpy(np.stack(frames)).permute(0, 3, 1, 2)
    theirs = best_seconds(lambda: processor(video, return_tensors="pt", do_sample_frames=False)) / len(
        numbers
    )
    report("Video frame, after decoding", resized["resize_seconds"], theirs, "the processor")


def time_threads(build: Path, model: Path, data: Path, most: int) -> None:
    print("\n| Threads | Samples per second | Times one thread | CPU ms per sample |\n|---|---|---|---|")
    single = 0.0
    for threads in sorted({min(2**power, most) for power in range(most.bit_length() + 1)}):
        rate, seconds = run_bench(build, model, data, threads)
        single = single or rate
        print(f"| {threads} | {rate:.0f} | {rate / single:.1f} | {seconds * 1e3:.2f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--build", type=Path, default=Path("build"))
    parser.add_argument(
        "--model", type=Path, help="a checkpoint, for its tokenizer; by default a tiny new one"
    )
    parser.add_argument("--against", type=Path, help="another build folder, to time on the photos too")
    parser.add_argument("--photos", type=Path, help="a folder of .jpg files; by default generated ones")
    parser.add_argument("--video", type=Path, help="by default a generated 720p H.264 file")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parts = ["photos", "loader", "screenshot", "video", "threads"]
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    args = parser.parse_args()
    torch.set_num_threads(1)

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        photos = sorted(args.photos.resolve().glob("*.jpg")) if args.photos else write_photos(folder)
        data, model = write_chats(photos, folder / "chats.jsonl"), args.model or folder / "model"
        if not args.model and {"photos", "loader", "threads"} & set(args.only):
            init = [
                args.build / "bin/vltune-train",
                "init",
                "--preset=qwen2-vl-tiny",
                f"--output_dir={model}",
            ]
            subprocess.run(init, check=True)
        print(next(line for line in Path("/proc/cpuinfo").read_text().splitlines() if "model name" in line))
        print("| Work | vltune, ms | Peer, ms | Speed-up | Peer |\n|---|---|---|---|---|")
        if "photos" in args.only:
            time_photos(args.build, model, data, photos)
        if "photos" in args.only and args.against:
            compare_builds(args.build, args.against, model, data)
        if "loader" in args.only:
            time_loader(args.build, model, data, photos)
        if "screenshot" in args.only:
            time_screenshot(args.build, write_screenshot(folder / "screenshot.png"))
        if "video" in args.only:
            time_video(args.build, args.video or write_video(folder / "video.mp4"), folder)
        if "threads" in args.only:
            time_threads(args.build, model, data, args.threads)


if __name__ == "__main__":
    main()
