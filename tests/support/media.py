"""Talks to tests/tools/prep/media.c, and makes the pictures and videos that its tests read."""

import json
import subprocess
from fractions import Fraction

import av
import numpy as np
import pytest
from PIL import Image, ImageOps

from .programs import BUILD, tool

FAILED, BAD_DATA, IO = 1, 3, 4
BICUBIC, LANCZOS, BICUBIC_FLOAT = range(3)


def needs_module(name):
    missing = not (BUILD / f"lib/vltune/libvltune-{name}.so").exists()
    return pytest.mark.skipif(missing, reason=f"built without the {name} module")


needs_ffmpeg, needs_heif, needs_pdf = map(needs_module, ["video", "heif", "pdf"])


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


def as_pillow_shows(path):
    with Image.open(path) as image:
        upright = ImageOps.exif_transpose(image).convert("RGBA")
    white = Image.new("RGB", upright.size, "white")
    white.paste(upright, mask=upright.getchannel("A"))
    return np.asarray(white)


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


def write_pdf(path, *pages):
    """Each page is the text that it shows above a red box, and its further entries, such as "/Rotate 90"."""
    kids = " ".join(f"{3 + 2 * i} 0 R" for i in range(len(pages)))
    objects = ["<</Type/Catalog/Pages 2 0 R>>", f"<</Type/Pages/Kids[{kids}]/Count {len(pages)}>>"]
    for text, entries in pages:
        font = "<</Font<</F<</Type/Font/Subtype/Type1/BaseFont/Helvetica>>>>>>"
        content = f"BT /F 18 Tf 10 70 Td ({text}) Tj ET 1 0 0 rg 10 10 50 30 re f"
        page = f"/MediaBox[0 0 150.2 100]/Resources{font}/Contents {len(objects) + 2} 0 R{entries}"
        objects.append(f"<</Type/Page/Parent 2 0 R{page}>>")
        objects.append(f"<</Length {len(content)}>>\nstream\n{content}\nendstream")
    body, table = "%PDF-1.4\n", f"xref\n0 {len(objects) + 1}\n0000000000 65535 f \n"
    for number, text in enumerate(objects, 1):
        table += f"{len(body):010} 00000 n \n"
        body += f"{number} 0 obj\n{text}\nendobj\n"
    trailer = f"trailer\n<</Size {len(objects) + 1}/Root 1 0 R>>\nstartxref\n{len(body)}\n%%EOF\n"
    path.write_text(body + table + trailer)
    return path
