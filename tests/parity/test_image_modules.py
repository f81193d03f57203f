"""AVIF against Pillow, HEIC against the picture that it was made from, and PDF pages against pdftocairo."""

import base64
import os
import shutil
import subprocess

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from PIL import Image
from support import data
from support.inspecting import dumped, on, refusal, seen, tiny_model
from support.media import Media, as_pillow_shows, needs_heif, needs_pdf, saved, scene, write_pdf
from support.programs import run, train


@pytest.fixture(scope="module")
def media():
    with Media() as running:
        yield running


def differences(media, path, expected):
    assert media.get("probe", path)["size"] == list(expected.shape[:2])
    return np.abs(media.image(path).astype(int) - expected)


@needs_heif
@pytest.mark.parametrize(
    "channels, mode, options",
    [
        (3, None, {}),
        (3, None, {"range": "limited"}),
        (3, "L", {"subsampling": "4:0:0"}),
        (4, None, {}),
        (4, None, {"alpha_premultiplied": True}),
        (3, None, {"save_all": True, "append_images": [Image.new("RGB", (53, 37))]}),
    ],
    ids=lambda value: "-".join(value) if isinstance(value, dict) else None,
)
def test_avif_differs_only_by_rounding(media, tmp_path, channels, mode, options):
    options = {"subsampling": "4:4:4", "speed": 10, **options}
    path = saved(tmp_path / "a.avif", scene(37, 53, channels), mode, **options)
    assert (
        differences(media, path, as_pillow_shows(path)).max() <= 3
    )  # the two libraries convert colours themselves


@needs_heif
@pytest.mark.parametrize("orientation", range(1, 9))
def test_avif_is_turned_once(media, tmp_path, orientation):
    """With halved colours, as most files have them, which libheif may spread otherwise than Pillow."""
    exif = Image.Exif()
    exif[274], exif[271] = orientation, "a camera"
    path = saved(tmp_path / "a.avif", scene(201, 303), exif=exif, speed=10)
    assert differences(media, path, as_pillow_shows(path)).mean() < 1.5


@needs_heif
@pytest.mark.skipif(not shutil.which("heif-enc"), reason="no heif-enc, and Pillow writes no HEIC")
@pytest.mark.parametrize("channels, size", [(3, (200, 304)), (4, (200, 304)), (3, (201, 303))])
def test_heic(media, tmp_path, channels, size):
    source = saved(tmp_path / "a.png", scene(*size, channels))
    run("heif-enc", "-q", 95, "-p", "preset=ultrafast", source, "-o", tmp_path / "a.heic")
    assert differences(media, tmp_path / "a.heic", as_pillow_shows(source)).mean() < 1.5


@needs_heif
@pytest.mark.skipif(not shutil.which("heif-enc"), reason="no heif-enc, and Pillow writes only 8 bits")
def test_10_bits(media, tmp_path):
    source = saved(tmp_path / "a.png", scene(96, 128))
    run("ffmpeg", "-i", source, "-pix_fmt", "rgb48be", tmp_path / "deep.png")
    run("heif-enc", "-b", 10, "-q", 95, tmp_path / "deep.png", "-o", tmp_path / "a.heic")
    run("ffmpeg", "-i", source, "-pix_fmt", "yuv444p10le", "-crf", 2, "-cpu-used", 8, tmp_path / "a.avif")
    for name in ["a.heic", "a.avif"]:
        assert differences(media, tmp_path / name, as_pillow_shows(source)).mean() < 3


PAGES = [("One", ""), ("Two", "/Rotate 90"), ("Three", "/CropBox[5 5 100 90]")]


@needs_pdf
@pytest.mark.skipif(not shutil.which("pdftocairo"), reason="no pdftocairo")
@pytest.mark.parametrize("dpi", [None, 100])
def test_pdf_pages(media, tmp_path, dpi):
    path = write_pdf(tmp_path / "a.pdf", *PAGES)
    run("pdftocairo", "-png", "-cropbox", "-r", dpi or 144, path, tmp_path / "page")
    for page in [1, 2, 3]:
        expected = as_pillow_shows(tmp_path / f"page-{page}.png")
        assert (expected == (255, 0, 0)).all(2).any() and (expected == 0).all(2).any()
        assert_array_equal(media.image(f"{path}#page={page}", pdf_dpi=dpi), expected)
        assert media.get("probe", f"{path}#page={page}", pdf_dpi=dpi)["size"] == list(expected.shape[:2])


@needs_pdf
def test_naming_a_page(media, tmp_path):
    path = write_pdf(tmp_path / "a.pdf", *PAGES)
    second = media.image(f"{path}#page=2")
    assert_array_equal(media.image(write_pdf(tmp_path / "alone.pdf", PAGES[1])), second)
    assert_array_equal(media.image(write_pdf(tmp_path / "b.pdf#page=3", PAGES[1])), second)
    assert_array_equal(media.image(f"{path.as_uri()}#page=2"), second)
    assert_array_equal(
        media.image(f"data:;base64,{base64.b64encode(path.read_bytes()).decode()}#page=2"), second
    )

    assert "has 3 pages; name one" in media.refusal("probe", path)
    assert "no page 4" in media.refusal("probe", f"{path}#page=4")
    assert "No such file" in media.refusal("probe", f"{path}#page=0")
    assert "only a PDF" in media.refusal("probe", f"{saved(tmp_path / 'a.png', second)}#page=2")
    huge = write_pdf(tmp_path / "huge.pdf", ("", "/MediaBox[0 0 14000 14000]"))
    assert "over the limit" in media.refusal("probe", huge)


@needs_pdf
def test_a_page_is_refused_if_its_text_would_be_missing(tmp_path):
    (tmp_path / "fonts.conf").write_text("<fontconfig/>")
    environment = {**os.environ, "FONTCONFIG_FILE": str(tmp_path / "fonts.conf")}
    with Media(env=environment, stderr=subprocess.DEVNULL) as media:
        assert "'Helvetica'" in media.refusal("image", write_pdf(tmp_path / "a.pdf", PAGES[0]))
        assert media.image(saved(tmp_path / "scan.pdf", scene(20, 30))).shape == (40, 60, 3)


@needs_pdf
def test_records_name_pages_on_many_threads(media, tmp_path):
    path = write_pdf(tmp_path / "a.pdf", *[(f"Page {number}", "") for number in range(48)])
    for page in range(1, 49):
        saved(tmp_path / f"{page}.png", media.image(f"{path}#page={page}", pdf_dpi=90))

    def naming(name, form):
        records = [data.chat("<image>Which?", "This.", images=[form.format(n)]) for n in range(1, 49)]
        return data.write_records(tmp_path / name, records)

    pages, pictures = naming("pages.jsonl", "a.pdf#page={}"), naming("pictures.jsonl", "{}.png")
    ours, expected = dumped(pages, pdf_dpi=90, threads=8), dumped(pictures)
    for record in range(48):
        assert_array_equal(ours[record]["pixel_values"], expected[record]["pixel_values"])
    assert seen(pages, 2)[0].shape == (196, 308, 3)
    assert "a.pdf#page=3: 301x200" in on("show", pages, record=2).stdout
    flags = {"model_name_or_path": tiny_model(), "max_samples": 1, "max_new_tokens": 1}
    assert f'"{path}#page=1"' in train("predict", **flags, data_path=pages, output_format="records").stdout
    frames = data.chat("<video>Which?", "These.", video=["a.pdf#page=1", "a.pdf#page=2"])
    assert len(seen(data.write_records(tmp_path / "frames.jsonl", [frames]))) == 2
    assert f"whole.jsonl:1: {path}: the PDF has 48 pages" in refusal(naming("whole.jsonl", "a.pdf"))
