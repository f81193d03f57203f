"""Talks to tests/tools/prep/media.c, and makes the pictures and videos that its tests read."""

import json
import subprocess
from fractions import Fraction

import av
import numpy as np
import pytest
from PIL import Image

from .programs import BUILD, tool

FAILED, BAD_DATA, IO = 1, 3, 4
BICUBIC, LANCZOS, BICUBIC_FLOAT = range(3)

needs_ffmpeg = pytest.mark.skipif(
    not (BUILD / "lib/vltune/libvltune-video.so").exists(), reason="built without the FFmpeg module"
)


class Media:
    def __init__(self, program=None, **options):
        line = [program or tool("prep/media")]
        self.process = subprocess.Popen(line, stdin=subprocess.PIPE, stdout=subprocess.PIPE, **options)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.messages = self.process.communicate()[1]
        assert self.process.returncode == 0

    def ask(self, action, source="", **fields):
        request = {"action": action, "source": source, **fields}
        self.process.stdin.write(json.dumps(request, default=str).encode() + b"\n")
        self.process.stdin.flush()
        answer = json.loads(self.process.stdout.readline())
        answer["bytes"] = self.process.stdout.read(answer["bytes"])
        return answer

    def get(self, action, source="", **fields):
        answer = self.ask(action, source, **fields)
        assert "error" not in answer, answer["error"]
        return answer

    def refusal(self, action, source="", status=BAD_DATA, **fields):
        answer = self.ask(action, source, **fields)
        assert answer.get("status") == status, answer.get("error", "it was accepted")
        return answer["error"]

    def image(self, source, **fields):
        return frames_of(self.get("image", source, **fields))[0]


def frames_of(answer):
    return np.frombuffer(answer["bytes"], np.uint8).reshape(-1, *answer["size"], 3)


def noise(height, width, channels=3, seed=0):
    return np.random.default_rng(seed).integers(0, 256, (height, width, channels), dtype=np.uint8)


def scene(height, width, channels=3, seed=0):
    """Smooth blotches, which lossy formats keep well."""
    return np.asarray(Image.fromarray(noise(5, 7, channels, seed)).resize((width, height)))


def saved(path, pixels, mode=None, **options):
    image = Image.fromarray(pixels)
    (image.convert(mode) if mode else image).save(path, **options)
    return path


def write_video(path, count, codec="libx264", size=(48, 64), rate=25, stamps=None, **settings):
    """A drifting scene with each frame's number painted on it in binary. `stamps` are in milliseconds."""
    backdrop = scene(*size)
    with av.open(path, "w", options=settings.pop("container_options", {})) as container:
        stream = container.add_stream(codec, rate=rate, options=settings.pop("options", {}))
        stream.height, stream.width = size
        stream.pix_fmt = settings.pop("pix_fmt", "yuv420p")
        stream.codec_context.thread_count = 1
        if stamps:
            stream.codec_context.time_base = Fraction(1, 1000)
        for name, value in settings.items():
            setattr(stream.codec_context, name, value)
        for number in range(count):
            pixels = np.roll(backdrop, number, axis=1)
            pixels[:4, :48] = np.repeat([255 * (number >> bit & 1) for bit in range(12)], 4)[:, None]
            frame = av.VideoFrame.from_ndarray(pixels, format="rgb24")
            frame.pts = stamps[number] if stamps else number
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path
