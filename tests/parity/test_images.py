"""Image files, their sources and their refusals, against Pillow."""

import base64
import http.server
import io
import os
import re
import shutil
import struct
import subprocess
import threading
import zlib
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from PIL import Image, ImageFile
from support.media import (
    FAILED,
    IO,
    Media,
    as_pillow_shows,
    needs_ffmpeg,
    needs_heif,
    needs_pdf,
    noise,
    saved,
    scene,
)
from support.programs import run, tool


@pytest.fixture(scope="module")
def media():
    with Media(env={**os.environ, "no_proxy": "127.0.0.1"}) as running:
        yield running


def check(media, path, expected=None):
    expected = as_pillow_shows(path) if expected is None else expected
    assert_array_equal(media.image(path), expected)
    assert media.get("probe", path)["size"] == list(expected.shape[:2])


def chunk(kind, content):
    return struct.pack(">I", len(content)) + kind + content + struct.pack(">I", zlib.crc32(kind + content))


def write_png(path, size, depth, colour_type, rows, interlaced=False, extra=b""):
    packed = zlib.compress(rows)
    header = struct.pack(">IIBBBBB", size[1], size[0], depth, colour_type, 0, 0, interlaced)
    chunks = chunk(b"IHDR", header) + extra + chunk(b"IDAT", packed[:9]) + chunk(b"IDAT", packed[9:])
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + chunks + chunk(b"IEND", b""))
    return path


def unfiltered(pixels):
    return b"".join(b"\0" + row.tobytes() for row in pixels if row.size)


@pytest.mark.parametrize(
    "name, channels, mode, options",
    [
        ("a.jpg", 3, None, {}),
        ("a.jpg", 3, None, {"subsampling": "4:4:4"}),
        ("a.jpg", 3, None, {"subsampling": "4:2:2", "restart_marker_rows": 1}),
        ("a.jpg", 3, None, {"progressive": True}),
        ("a.jpg", 3, None, {"keep_rgb": True}),
        ("a.jpg", 3, None, {"icc_profile": bytes(200_000)}),
        ("a.jpg", 3, "L", {}),
        ("a.jpg", 3, None, {"format": "PNG"}),
        ("a.png", 4, None, {}),
        ("a.png", 4, "LA", {}),
        ("a.png", 3, "L", {}),
        ("a.png", 3, "1", {}),
        ("a.png", 3, "P", {}),
        ("a.png", 3, "P", {"transparency": bytes(range(0, 250, 2))}),
        ("a.png", 3, "L", {"transparency": 120}),
        ("a.png", 3, None, {"transparency": tuple(scene(37, 53)[0, 0].tolist())}),
        ("a.webp", 3, None, {}),
        ("a.webp", 4, None, {}),
        ("a.webp", 4, None, {"lossless": True}),
        ("a.webp", 3, None, {"save_all": True, "append_images": [Image.new("RGB", (53, 37))]}),
        *[("a.tiff", 4, mode, {}) for mode in ["RGBA", "RGB", "L", "LA", "1"]],
        ("a.tiff", 3, "P", {}),
        *[("a.tiff", 3, None, {"compression": kind}) for kind in ["tiff_lzw", "tiff_deflate", "packbits"]],
        *[("a.tiff", 3, "1", {"compression": kind}) for kind in ["tiff_ccitt", "group3", "group4"]],
        ("a.tiff", 3, "L", {"tiffinfo": {262: 0}}),
        ("a.tiff", 3, None, {"compression": "tiff_lzw", "tiffinfo": {317: 2}, "strip_size": 500}),
        ("a.tiff", 3, None, {"compression": "jpeg"}),
        ("a.tiff", 3, None, {"big_tiff": True}),
        ("a.tiff", 4, "RGBX", {}),
    ],
)
def test_common_formats(media, tmp_path, name, channels, mode, options):
    check(media, saved(tmp_path / name, scene(37, 53, channels), mode, **options))


@needs_ffmpeg
@pytest.mark.parametrize(
    "name, channels, mode, options",
    [
        ("a.gif", 3, None, {}),
        ("a.gif", 3, "P", {"transparency": 0, "interlace": False}),
        ("a.gif", 3, None, {"save_all": True, "append_images": [Image.new("RGB", (53, 37))]}),
        *[("a.bmp", 3, mode, {}) for mode in ["RGB", "L", "P", "1"]],
        ("a.bmp", 4, None, {}),
    ],
)
def test_rare_formats(media, tmp_path, name, channels, mode, options):
    check(media, saved(tmp_path / name, scene(37, 53, channels), mode, **options))


def test_cmyk_tiff(media, tmp_path):
    path = tmp_path / "a.tiff"
    Image.frombytes("CMYK", (53, 37), scene(37, 53, 4).tobytes()).save(path)
    assert np.abs(media.image(path).astype(int) - as_pillow_shows(path)).max() <= 1  # libtiff rounds down


@pytest.mark.skipif(not shutil.which("tiffcp"), reason="no tiffcp, and Pillow writes no tiles")
@pytest.mark.parametrize(
    "channels, layout",
    [
        (3, "-t -w 32 -l 16"),
        (4, "-t -w 16 -l 16 -c lzw -B"),
        (3, "-t -w 32 -l 32 -c jpeg"),
        (3, "-r 16 -c jpeg"),
        (4, "-p separate -c zip"),
    ],
)
def test_tiff_layouts(media, tmp_path, channels, layout):
    run("tiffcp", *layout.split(), saved(tmp_path / "a.tiff", scene(37, 53, channels)), tmp_path / "b.tiff")
    check(media, tmp_path / "b.tiff")


def test_tiff_with_multiplied_alpha_or_16_bits(media, tmp_path):
    path = saved(tmp_path / "a.tiff", scene(37, 53, 4))
    extra_samples = struct.pack("<HHI", 338, 3, 1)
    assert extra_samples + b"\2" in path.read_bytes()
    path.write_bytes(path.read_bytes().replace(extra_samples + b"\2", extra_samples + b"\1", 1))
    check(media, path)
    grey = noise(9, 11, 2)  # Pillow clips this kind to white
    Image.frombytes("I;16", (11, 9), grey.tobytes()).save(path)
    check(media, path, grey[..., 1:].repeat(3, 2))


@pytest.mark.parametrize("transform", [0, 2], ids=["CMYK", "YCCK"])
def test_four_channel_jpeg(media, tmp_path, transform):
    path = tmp_path / "a.jpg"
    Image.frombytes("CMYK", (53, 37), scene(37, 53, 4).tobytes()).save(path)
    content = bytearray(path.read_bytes())
    content[content.index(b"Adobe") + 11] = transform
    path.write_bytes(content)
    check(media, path)


@pytest.mark.parametrize("channels", [3, 4])
@pytest.mark.parametrize("width", [1, 2, 5, 211])
def test_every_png_filter(media, tmp_path, channels, width):
    rows = noise(200, width * channels + 1, 1).copy()
    rows[:, 0] %= 5
    rows[0, 0] = 4
    rows[100:, 1:] %= 3  # near ties in Paeth's predictor
    check(media, write_png(tmp_path / "a.png", (200, width), 8, 2 if channels == 3 else 6, rows.tobytes()))


def test_interlaced_png(media, tmp_path):
    pixels = noise(19, 21, 4)
    passes = [
        (0, 0, 8, 8),
        (0, 4, 8, 8),
        (4, 0, 8, 4),
        (0, 2, 4, 4),
        (2, 0, 4, 2),
        (0, 1, 2, 2),
        (1, 0, 2, 1),
    ]
    rows = b"".join(unfiltered(pixels[top::down, left::across]) for top, left, down, across in passes)
    check(media, write_png(tmp_path / "a.png", (19, 21), 8, 6, rows, interlaced=True))


def test_16_bit_png(media, tmp_path):
    check(media, write_png(tmp_path / "rgb.png", (9, 11), 16, 2, unfiltered(noise(9, 11, 6))))
    check(media, write_png(tmp_path / "rgba.png", (9, 11), 16, 6, unfiltered(noise(9, 11, 8))))
    grey = noise(9, 11, 2)  # Pillow clips this kind to white, so the high bytes are the reference
    check(
        media, write_png(tmp_path / "grey.png", (9, 11), 16, 0, unfiltered(grey)), grey[..., :1].repeat(3, 2)
    )


@pytest.mark.parametrize("kind", ["jpg", "png", "webp", "tiff"])
def test_orientations(media, tmp_path, kind):
    for orientation in range(10):
        exif = Image.Exif()
        exif.endian = "<>"[orientation % 2]
        exif[274] = orientation
        if kind == "tiff" and not 1 <= orientation <= 8:
            continue
        path = saved(tmp_path / f"a.{kind}", scene(112, 56), exif=exif)
        check(media, path)
        with Image.open(path) as plain:
            assert_array_equal(media.image(path, ignore_exif=True), plain)


def exif_block(orientation):
    exif = Image.Exif()
    exif[274] = orientation
    return exif.tobytes()


XMP = [
    b'<rdf:Description tiff:Orientation="6"/>',
    b"<x>tiff:Orientation</x><tiff:Orientation>7</tiff:Orientation>",
]


@pytest.mark.parametrize("kind", ["jpg", "webp", "tiff"])
@pytest.mark.parametrize("xmp", XMP)
def test_orientation_in_xmp_yields_to_exif(media, tmp_path, kind, xmp):
    options = {"tiffinfo": {700: xmp}} if kind == "tiff" else {"xmp": xmp}
    path = saved(tmp_path / f"a.{kind}", scene(40, 40), **options)
    assert (as_pillow_shows(path) != as_pillow_shows(saved(tmp_path / f"b.{kind}", scene(40, 40)))).any()
    check(media, path)
    both = {"tiffinfo": {700: xmp, 274: 3}} if kind == "tiff" else {"xmp": xmp, "exif": exif_block(3)}
    check(media, saved(path, scene(40, 24), **both))


def png_metadata():
    block = exif_block(6)
    profile = f"\nexif\n{len(block):8}\n{block[:9].hex()}\n{block[9:].hex()}\n".encode()
    yield chunk(b"eXIf", block[6:])
    yield chunk(b"tEXt", b"Raw profile type exif\0" + profile)
    yield chunk(b"zTXt", b"Raw profile type exif\0\0" + zlib.compress(profile))
    yield chunk(b"iTXt", b"XML:com.adobe.xmp\0\0\0\0\0" + XMP[0])
    yield chunk(b"iTXt", b"XML:com.adobe.xmp\0\1\0en\0key\0" + zlib.compress(XMP[1]))


@pytest.mark.parametrize("size", [(9, 5), (400, 300)], ids=["small", "longer than a probe"])
def test_orientation_anywhere_in_a_png(media, tmp_path, size):
    path = saved(tmp_path / "a.png", noise(*size))
    content, comment = path.read_bytes(), chunk(b"tEXt", b"Comment\0" + b"x" * 50)
    for metadata in png_metadata():
        for at in [content.index(b"IDAT") - 4, len(content) - 12]:
            path.write_bytes(content[:at] + comment + metadata + comment + content[at:])
            assert as_pillow_shows(path).shape[:2] == size[::-1]
            check(media, path)


@pytest.mark.parametrize("name, options", [("a.png", {}), ("a.tiff", {"compression": "tiff_lzw"})])
@pytest.mark.parametrize("bits", [8, 12, 16])
def test_16_bit_grey_shows_the_bits_in_use(media, tmp_path, name, options, bits):
    grey = np.random.default_rng(0).integers(0, 1 << bits, (37, 53), np.uint16)
    path = saved(tmp_path / name, grey, **options)
    expected = (grey >> (bits - 8)).astype(np.uint8)[..., None].repeat(3, 2)
    check(media, path, None if bits == 8 else expected)  # Pillow clips the others to white
    if name == "a.tiff" and shutil.which("tiffcp"):
        run("tiffcp", "-t", "-w", 16, "-l", 32, "-B", path, tmp_path / "tiled.tiff")
        check(media, tmp_path / "tiled.tiff", expected)


@pytest.mark.parametrize(
    "suffix, name",
    [("jp2", "JPEG 2000"), ("j2k", "JPEG 2000"), ("eps", "EPS")]
    + [(name.lower(), name) for name in ["PPM", "TGA", "ICO", "QOI", "DDS", "PCX", "SGI"]],
)
def test_other_formats_are_refused_by_name(media, tmp_path, suffix, name):
    path = saved(tmp_path / f"a.{suffix}", scene(32, 32)).rename(tmp_path / "a.jpg")
    assert re.search(f"does not read .*{name}", media.refusal("probe", path))


def test_files_that_pass_for_pictures_are_named(media, tmp_path):
    contents = {
        "SVG": b'<?xml version="1.0"?>\n<svg xmlns="http://www.w3.org/2000/svg"/>',
        "PGM": b"P5 1 1 255 a",
        "git lfs pull": b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 5\n",
        "MP4": b"\0\0\0\x18ftypisom\0\0\0\0",
    }
    for name, content in contents.items():
        (tmp_path / "a.png").write_bytes(content)
        assert name in media.refusal("probe", tmp_path / "a.png")


def test_alpha_is_laid_on_white_or_dropped(media, tmp_path):
    pixels = np.zeros((256, 256, 4), np.uint8)
    pixels[..., 0], pixels[..., 3] = np.mgrid[:256, :256]
    path = saved(tmp_path / "a.png", pixels)
    check(media, path)
    assert_array_equal(media.image(path, drop_alpha=True), pixels[..., :3])


CUT_KINDS = [
    ("a.jpg", {}),
    ("a.jpg", {"progressive": True}),
    ("a.jpg", {"restart_marker_rows": 1}),
    ("a.png", {}),
    ("a.webp", {}),
    ("a.tiff", {}),
    ("a.tiff", {"compression": "tiff_lzw"}),
    *[pytest.param(f"a.{kind}", {}, marks=needs_ffmpeg) for kind in ["gif", "bmp"]],
    pytest.param("a.avif", {}, marks=needs_heif),
    pytest.param("a.pdf", {}, marks=needs_pdf),
]


@pytest.mark.parametrize("name, options", CUT_KINDS)
def test_cut_off_files_are_found_by_the_probe(media, tmp_path, name, options):
    path = saved(tmp_path / name, noise(64, 64), **options)
    content = path.read_bytes()
    for size in [*range(20, len(content) - 40, len(content) // 23), len(content) // 2]:
        path.write_bytes(content[:size])
        for action in ["probe", "image"]:
            message = media.refusal(action, path)
            assert message.startswith(f"{path}: ") and "cut off" in message


def test_tiffs_of_measurements_are_refused(media, tmp_path):
    for mode in ["F", "I"]:
        assert "32-bit" in media.refusal("probe", saved(tmp_path / "a.tiff", scene(37, 53), mode))


def test_damaged_tiff(media, tmp_path):
    content = saved(tmp_path / "a.tiff", noise(64, 64), compression="tiff_deflate").read_bytes()
    (tmp_path / "a.tiff").write_bytes(content[:8] + bytes(100) + content[108:])
    assert "damaged" in media.refusal("image", tmp_path / "a.tiff")


def test_an_end_mark_neither_makes_nor_breaks_a_file(media, tmp_path):
    for path, mark_size in [(tmp_path / "a.jpg", 2), (tmp_path / "a.png", 12)]:
        content = saved(path, noise(64, 64)).read_bytes()
        expected = as_pillow_shows(path)
        for harmless in [content[:-mark_size], content + bytes(5000)]:
            path.write_bytes(harmless)
            check(media, path, expected)
        path.write_bytes(content[: len(content) // 2] + content[-mark_size:])
        media.refusal("image", path)


@pytest.mark.parametrize("name, options", CUT_KINDS[:1] + CUT_KINDS[2:4])
def test_cut_off_files_may_be_tolerated(tmp_path, monkeypatch, name, options):
    path = saved(tmp_path / name, noise(200, 300), **options)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    with Media(stderr=subprocess.PIPE) as media:
        assert media.get("probe", path, allow_cut_off=True)["size"] == [200, 300]
        assert_array_equal(media.image(path, allow_cut_off=True), as_pillow_shows(path))
    assert media.messages.count(f"{path}: the image is cut off".encode()) == 1


def test_refusals(media, tmp_path):
    (tmp_path / "empty").touch()
    (tmp_path / "page.jpg").write_text("<html>Not found</html>")
    (tmp_path / "words").write_text("Not found")
    os.mkfifo(tmp_path / "pipe")
    write_png(tmp_path / "flat", (0, 5), 8, 2, b"")
    write_png(tmp_path / "huge", (20_000, 20_000), 8, 2, b"")
    causes = {
        "absent": "No such file",
        "empty": "empty",
        "page.jpg": "an HTML page",
        "words": "not a JPEG",
        "pipe": "not a regular file",
        "flat": "5x0",
        "huge": "over the limit of 268435456 pixels",
    }
    for name, cause in causes.items():
        for action in ["probe", "image"]:
            message = media.refusal(action, name, folder=tmp_path)
            assert message.startswith(f"{tmp_path / name}: ") and cause in message


@pytest.mark.parametrize("name, options", CUT_KINDS)
def test_damage_gives_a_picture_or_bad_data(media, tmp_path, name, options):
    path = saved(tmp_path / name, scene(24, 24), **options)
    content, random = path.read_bytes(), np.random.default_rng(1)
    for _ in range(150):
        damaged = bytearray(content)
        damaged[random.integers(len(content)) // random.choice([1, 8])] ^= 1 << random.integers(8)
        path.write_bytes(damaged)
        answer = media.ask("image", path, size=[4, 4])
        assert answer.get("status") == 3 or len(answer["bytes"]) == 48


def test_uris(media, tmp_path):
    pixels = noise(5, 7)
    path = saved(tmp_path / "größe 1.png", pixels)
    literal = saved(tmp_path / "a%20b.png", pixels)
    content = path.read_bytes()
    for source in [
        path.as_uri(),
        f"file://{path}",
        f"file://localhost{path}",
        f"file:{path}",
        f"file://{literal}",
        f"data:image/png;base64,{base64.encodebytes(content).decode()}",
        f"data:;base64,{base64.urlsafe_b64encode(content).decode().rstrip('=')}",
        "data:image/png," + "".join(f"%{byte:02x}" for byte in content),
    ]:
        check(media, source, pixels)
    assert media.refusal("image", "data:image/png;base64,AA*A").startswith(
        "data:image/png;base64,...: character 3"
    )


def test_http_only_where_allowed(media, tmp_path):
    pixels, asked = noise(5, 7), []
    path = saved(tmp_path / "a.png", pixels)

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            code, _, place = self.path[1:].partition("?")
            self.send_response(int(code))
            self.send_header("Location", place)
            self.end_headers()
            self.wfile.write(path.read_bytes())

        def log_message(self, *_):
            pass

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        host = f"127.0.0.1:{server.server_port}"
        assert "--allow_http" in media.refusal("probe", f"http://{host}/200")
        assert not asked
        assert_array_equal(media.image(f"http://{host}/302?/200", allow_http=True), pixels)
        message = media.refusal("image", f"http://me:secret@{host}/404?secret", allow_http=True)
        assert "HTTP 404" in message and "secret" not in message
        media.refusal("image", f"http://{host}/503", status=IO, allow_http=True)
        media.refusal("image", f"http://{host}/302?{path.as_uri()}", allow_http=True)
        server.shutdown()


def test_without_the_modules_only_rare_formats_fail(tmp_path):
    (tmp_path / "bin").mkdir()
    with Media(shutil.copy(tool("prep/media"), tmp_path / "bin")) as media:
        check(media, saved(tmp_path / "a.png", noise(5, 7)))
        assert "FFmpeg module" in media.refusal(
            "probe", saved(tmp_path / "a.bmp", noise(5, 7)), status=FAILED
        )
        for name, package in [("a.avif", "libheif-dev"), ("a.pdf", "libpoppler-glib-dev")]:
            assert package in media.refusal("probe", saved(tmp_path / name, noise(5, 7)), status=FAILED)
        assert "FFmpeg module" in media.refusal("scan", tmp_path / "a.mp4", status=FAILED)


def test_encoders(media, tmp_path):
    pixels = noise(201, 303)
    path = saved(tmp_path / "a.png", pixels)
    assert_array_equal(Image.open(io.BytesIO(media.get("image", path, encode="png")["bytes"])), pixels)
    ours = Image.open(io.BytesIO(media.get("image", path, encode="jpeg", quality=92)["bytes"]))
    assert_array_equal(
        ours, as_pillow_shows(saved(tmp_path / "a.jpg", pixels, quality=92, subsampling="4:4:4"))
    )


@pytest.mark.skipif("VLTUNE_SAMPLE_DATA" not in os.environ, reason="VLTUNE_SAMPLE_DATA is not set")
def test_real_photos(media):
    paths = sorted(Path(os.environ["VLTUNE_SAMPLE_DATA"]).rglob("*.jpg"))
    assert paths
    for path in paths:
        whole = as_pillow_shows(path)
        size = media.get("fit", size=whole.shape[:2], factor=28, min_pixels=200704, max_pixels=937664)["size"]
        assert_array_equal(media.image(path, read_size=size), Image.fromarray(whole).resize(size[::-1]))
