"""Sizes, resampling and augmentation, against Pillow, torchvision and transformers."""

import math
from collections import Counter

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from PIL import Image, ImageEnhance, ImageOps
from support.media import BICUBIC, BICUBIC_FLOAT, LANCZOS, Media, noise, saved, scene

EDGE_SIZES = [
    ((1, 1), (56, 56)),
    ((2, 3), (1, 1)),
    ((27, 500), (28, 504)),
    ((900, 9), (28, 28)),
    ((9, 2000), (28, 28)),
    ((64, 64), (64, 31)),
    ((64, 64), (31, 64)),
    ((100, 100), (90, 95)),
    ((100, 100), (90, 96)),
    ((100, 100), (99, 101)),
    ((360, 640), (280, 504)),
    ((9, 400), (7, 100)),
    ((9, 401), (7, 100)),
    ((400, 5), (3, 120)),
    ((260, 260), (2, 2)),
]


@pytest.fixture(scope="module")
def media():
    with Media() as running:
        yield running


def size_pairs(count):
    sides = np.exp(np.random.default_rng(0).uniform(0, 5.5, (count, 2, 2))).astype(int)
    return EDGE_SIZES + sides.tolist()


def harsh(height, width):
    """Noise with black and white in it, which drives the filters past both ends of a byte."""
    pixels = noise(height, width)
    return np.where(pixels < 80, 0, np.where(pixels > 175, 255, pixels)).astype(np.uint8)


def on_every_path(media, path, **fields):
    results = [media.image(path, simd=simd, **fields) for simd in range(media.get("simd")["simd"] + 1)]
    for result in results[1:]:
        assert_array_equal(result, results[0])
    return results[0]


@pytest.mark.parametrize("ours, theirs", [(BICUBIC, Image.BICUBIC), (LANCZOS, Image.LANCZOS)])
def test_every_path_gives_pillows_bytes(media, tmp_path, ours, theirs):
    for source, size in size_pairs(150):
        pixels = harsh(*source)
        result = on_every_path(
            media, saved(tmp_path / "a.png", pixels, compress_level=0), size=size, filter=ours
        )
        assert_array_equal(result, Image.fromarray(pixels).resize(size[::-1], theirs), f"{source} to {size}")


def test_resizing_while_decoding_gives_pillows_bytes(media, tmp_path):
    kinds = [{}, {"progressive": True}, {"mode": "L"}, {"mode": "CMYK"}, {"subsampling": "4:4:4"}]
    for number, (source, size) in enumerate([*size_pairs(150), ((64, 64), (64, 64))]):
        path = saved(tmp_path / "a.jpg", harsh(*source), **kinds[number % len(kinds)])
        with Image.open(path) as image:
            expected = image.convert("RGB").resize(size[::-1])
        assert_array_equal(media.image(path, read_size=size), expected, f"{source} to {size}")


def test_crop(media, tmp_path):
    pixels = harsh(90, 120)
    path = saved(tmp_path / "a.png", pixels)
    for top, left, height, width in [(0, 0, 90, 120), (7, 9, 50, 61), (40, 60, 50, 60), (89, 119, 1, 1)]:
        expected = Image.fromarray(pixels[top : top + height, left : left + width]).resize((60, 50))
        assert_array_equal(media.image(path, box=[top, left, height, width], size=[50, 60]), expected)


@pytest.mark.reference
def test_float_filter_is_torchvisions_but_for_ties(media, tmp_path):
    import torch
    from torchvision.transforms import InterpolationMode, functional

    different = total = 0
    for source, size in size_pairs(40):
        if min(*source, *size) == 1:
            continue  # torch mistakes the layout of such tensors
        pixels = harsh(*source)
        path = saved(tmp_path / "a.png", pixels, compress_level=0)
        planes = torch.from_numpy(pixels).permute(2, 0, 1)
        expected = functional.resize(planes, size, InterpolationMode.BICUBIC, antialias=True).permute(1, 2, 0)
        error = np.abs(on_every_path(media, path, size=size, filter=BICUBIC_FLOAT) - expected.int().numpy())
        assert error.max() <= 1
        different, total = different + error.sum(), total + error.size
    assert different / total < 1e-3


@pytest.mark.reference
def test_size_rule(media):
    from qwen_vl_utils import smart_resize as utils_rule
    from transformers.models.qwen2_vl.image_processing_qwen2_vl import smart_resize

    sides = np.exp(np.random.default_rng(0).uniform(1.6, 6.9, (300, 2))).astype(int).tolist()
    for size in [(1, 1), (27, 500), (14, 900), (42, 70), (1080, 1920), (3024, 4032), (18, 3600), *sides]:
        for factor, least, most in [(28, 3136, 12845056), (28, 200704, 937664), (32, 4096, 200000)]:
            rule = {"size": size, "factor": factor, "min_pixels": least, "max_pixels": most}
            assert tuple(media.get("fit", **rule)["size"]) == smart_resize(*size, factor, least, most)
            expected = [max(side, factor) for side in utils_rule(*size, factor, least, most)]
            assert media.get("fit", round_up_thin_sides=True, **rule)["size"] == expected


def test_sizes_without_a_fit(media):
    rule = {"factor": 28, "min_pixels": 3136, "max_pixels": 1e12}
    assert "4096x18 has an aspect ratio over 200" in media.refusal("fit", size=[18, 4096], **rule)
    assert "no pixel" in media.refusal("fit", size=[0, 5], **rule)
    assert "over the limit" in media.refusal("fit", size=[50_000, 50_000], **rule)


def test_random_crops(media, tmp_path):
    rows, columns = np.mgrid[:200, :200].astype(np.uint8)
    path = saved(tmp_path / "a.png", np.stack([rows, columns, rows], axis=2))
    shares, aspects, flips = [], [], 0
    for key in range(400):
        result = media.image(path, key=key, size=[200, 200], min_scale=0.5, flip=True).astype(int)
        height, width = result[-1, 0, 0] - result[0, 0, 0], result[0, -1, 1] - result[0, 0, 1]
        flips += width < 0
        shares.append((height + 1) * (abs(width) + 1) / 200**2)
        aspects.append((abs(width) + 1) / (height + 1))
    assert 0.49 < min(shares) < 0.52 and max(shares) > 0.95
    assert 0.74 < min(aspects) < 0.78 and 1.28 < max(aspects) < 1.35
    assert 160 < flips < 240
    assert_array_equal(media.image(path, key=399, size=[200, 200], min_scale=0.5, flip=True), result)


def test_a_panorama_gets_the_centre_crop(media, tmp_path):
    pixels = noise(30, 300)
    result = media.image(saved(tmp_path / "a.png", pixels), key=1, size=[30, 40], min_scale=0.5)
    assert_array_equal(result, pixels[:, 130:170])


def rand_augment_operations(image):
    """Pillow counts from pixel corners, so each map is shifted by half a pixel."""

    def warp(xx, xy, x0, yx, yy, y0):
        framed = ImageOps.expand(image, 2, (128, 128, 128))
        x0, y0 = x0 + 2.5 - (xx + xy) / 2, y0 + 2.5 - (yx + yy) / 2
        return framed.transform(
            image.size, Image.AFFINE, (xx, xy, x0, yx, yy, y0), Image.BILINEAR, 1, (128,) * 3
        )

    results = {
        "none": image,
        "autocontrast": ImageOps.autocontrast(image),
        "equalise": ImageOps.equalize(image),
        "brightness": ImageEnhance.Brightness(image).enhance(1.36),
        "sharpness": ImageEnhance.Sharpness(image).enhance(1.36),
    }
    x, y = image.width / 2, image.height / 2
    for sign in [1, -1]:
        cosine, sine = math.cos(math.radians(21)), sign * math.sin(math.radians(21))
        results[f"shear x {sign}"] = warp(1, sign * 0.21, 0, 0, 1, 0)
        results[f"shear y {sign}"] = warp(1, 0, 0, sign * 0.21, 1, 0)
        results[f"shift x {sign}"] = warp(1, 0, sign * 7, 0, 1, 0)
        results[f"shift y {sign}"] = warp(1, 0, 0, 0, 1, sign * 7)
        results[f"turn {sign}"] = warp(
            cosine, -sine, x - cosine * x + sine * y, sine, cosine, y - sine * x - cosine * y
        )
    return results


def test_rand_augment_is_two_known_operations(media, tmp_path):
    pixels = scene(32, 32) // 2 + noise(32, 32) // 4 + 20
    path = saved(tmp_path / "a.png", pixels)
    pairs = {
        (first, second): np.asarray(twice, dtype=np.int16)
        for first, once in rand_augment_operations(Image.fromarray(pixels)).items()
        for second, twice in rand_augment_operations(once).items()
    }
    names, candidates, seen = list(pairs), np.stack(list(pairs.values())), Counter()
    for key in range(300):
        result = media.image(path, key=key, size=[32, 32], min_scale=4, rand_augment=True)
        errors = np.abs(candidates - result).mean(axis=(1, 2, 3))
        # Pillow truncates where vltune rounds, once per warp.
        assert errors.min() < 1.5, names[errors.argmin()]
        seen.update(names[errors.argmin()])
    assert len(seen) == 15
    assert 0.48 < seen["none"] / 600 < 0.62
