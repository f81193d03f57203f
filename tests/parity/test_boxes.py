"""Boxes and points equal ms-swift's rule, and stay on their object through turns, crops and flips."""

import json
import re
from copy import deepcopy
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image
from support.data import chat, picture, write_records
from support.inspecting import dumped, index_of, on, pictures_in, shown, tiny_model
from support.installed import installed_classes
from support.programs import train
from tokenizers import Tokenizer

SIZE, BOX = (300, 200), (30, 20, 130, 80)


def texts_of(samples, family, name="labels"):
    tokenizer = Tokenizer.from_file(str(tiny_model(family) / "tokenizer.json"))
    return [tokenizer.decode([int(i) for i in samples[n][name] if i >= 0], False) for n in sorted(samples)]


SWIFT_TEMPLATES = {
    "qwen2-vl": "Qwen2VLTemplate",
    "qwen2.5-vl": "Qwen2_5VLTemplate",
    "qwen3-vl": "Qwen3VLTemplate",
}


def written_by_ms_swift(family, syntax, record, folder, max_pixels):
    """The record's first name and all its boxes, from the methods of ms-swift's template in their order."""
    paths = ["swift/template/base.py", "swift/template/templates/qwen.py"]
    members = {"norm_bbox", "version", "_get_height_width", "normalize_bbox", "_get_bbox_str"}
    members |= {"replace_tag", "replace_ref", "replace_bbox"}
    classes = installed_classes("ms-swift", paths, ["Template", *SWIFT_TEMPLATES.values()], members)
    template = classes[SWIFT_TEMPLATES[family]]()
    template.mode, template.bbox_format = "train", syntax
    template.processor = SimpleNamespace(image_processor=SimpleNamespace(patch_size=16))

    images, objects = [Image.open(folder / name) for name in record["images"]], deepcopy(record["objects"])
    inputs = SimpleNamespace(images=images, objects=objects, chat_template_kwargs={"max_pixels": max_pixels})
    template._get_height_width(inputs)
    for number in range(len(images)):
        template.replace_tag("image", number, inputs)
    template.normalize_bbox(inputs)
    boxes = [template.replace_bbox(box, n, inputs)[0] for n, box in enumerate(objects["bbox"])]
    return template.replace_ref(objects["ref"][0], 0, inputs)[0], "".join(boxes)


@pytest.mark.reference
@pytest.mark.parametrize("family", SWIFT_TEMPLATES)
def test_boxes_equal_ms_swifts(tmp_path, family):
    sizes = [(400, 200), (131, 97)]
    images = [picture(tmp_path / f"{n}.png", size).name for n, size in enumerate(sizes)]
    draw = np.random.default_rng(0)
    ids = [0, 0, *draw.integers(0, 2, 30).tolist()]
    shares = [np.sort(draw.random((2, 2)), axis=0).ravel()[: draw.choice([2, 4])] for _ in ids]
    pixels = [
        (share * np.resize(sizes[i], len(share))).round(1).tolist()
        for share, i in zip(shares, ids, strict=True)
    ]
    pixels[:2] = [[1, 0.5, 3, 1.5], [0, 0, 400, 200]]  # halves, and edges
    kinds = [(pixels, {}), ([share.tolist() for share in shares], {"bbox_type": "norm1"})]
    records = [
        chat("<image><image>Find <ref-object>.", "<bbox>" * len(ids), images=images,
             objects={"ref": ["<bbox> é"], "bbox": boxes, "image_id": ids, **more})
        for boxes, more in kinds
    ]  # fmt: skip
    flags = dict(model_name_or_path=tiny_model(family), max_pixels=30000)
    path = write_records(tmp_path / "a.jsonl", records)
    samples = dumped(path, **flags)
    syntax = "legacy" if family == "qwen2-vl" else "new"
    expected = [written_by_ms_swift(family, syntax, record, tmp_path, 30000) for record in records]
    assert texts_of(samples, family) == [f"{boxes}<|im_end|>\n" for _, boxes in expected]
    assert f"Find {expected[0][0]}." in texts_of(samples, family, "input_ids")[0]
    _, as_tokens = written_by_ms_swift(family, "legacy", records[0], tmp_path, 30000)
    assert as_tokens in shown(path, box_format="tokens", **flags)


def marked(path, orientation=1):
    """A white rectangle on black, in the stored pixels."""
    image, exif = Image.new("RGB", SIZE), Image.Exif()
    image.paste("white", BOX)
    exif[0x0112] = orientation
    image.save(path, exif=exif)
    return path.name


def white_part(sample):
    """Its corners in the pixels that the model gets, from their patches."""
    _, rows, columns = sample["image_grid_thw"][0]
    patches = sample["pixel_values"].reshape(rows // 2, columns // 2, 2, 2, 3, 2, 14, 14)[..., 0, 0, :, :]
    red = patches.transpose(0, 2, 4, 1, 3, 5).reshape(rows * 14, columns * 14)
    ys, xs = np.nonzero(red > (red.min() + red.max()) / 2)
    return [xs.min(), ys.min(), xs.max() + 1, ys.max() + 1]


def boxes_and_objects(path, **flags):
    samples = dumped(path, model_name_or_path=tiny_model("qwen2.5-vl"), max_pixels=30000, **flags)
    boxes = [json.loads(text.removesuffix("<|im_end|>\n")) for text in texts_of(samples, "qwen2.5-vl")]
    return np.array(boxes), np.array([white_part(samples[n]) for n in sorted(samples)])


def located(image, box=BOX, **more):
    return chat("<image>Where?", "<bbox>", images=[image], objects={"bbox": [box], **more})


def test_marks_in_a_tool_call_are_filled_in_their_order(tmp_path):
    def zoom(first, second, **more):
        call = {"role": "tool_call", "content": json.dumps({"name": "zoom", "arguments": {"to": [first]}})}
        question, answer = chat("<image>Where?", second)["messages"]
        turns = [question, call, {"role": "tool", "content": "Done."}, answer]
        return {"messages": turns, "image": marked(tmp_path / "a.png"), **more}

    records = [
        zoom("<bbox>", "<bbox>", objects={"bbox": [[30, 50], [150, 200]]}),
        zoom("[100, 250]", "[500, 1000]"),
    ]
    samples = dumped(write_records(tmp_path / "a.jsonl", records), model_name_or_path=tiny_model("qwen3-vl"))
    np.testing.assert_array_equal(samples[0]["input_ids"], samples[1]["input_ids"])


def test_boxes_follow_exif_turns(tmp_path):
    shares = [number / SIZE[i % 2] for i, number in enumerate(BOX)]
    images = [marked(tmp_path / f"{n}.png", n) for n in range(1, 9)]
    records = [
        *map(located, images),
        located("7.png", shares, bbox_type="norm1"),
        located("6.png", [120, 30, 180, 130], bbox_type="upright"),
    ]
    boxes, objects = boxes_and_objects(write_records(tmp_path / "a.jsonl", records))
    assert np.abs(boxes - objects).max() <= 1 and len(np.unique(boxes, axis=0)) == 8
    boxes, objects = boxes_and_objects(tmp_path / "a.jsonl", ignore_exif=True, max_samples=8)
    assert np.abs(boxes - objects).max() <= 1 and len(np.unique(boxes, axis=0)) == 1


def test_boxes_follow_crops_and_flips(tmp_path):
    path = write_records(
        tmp_path / "a.jsonl", [located(marked(tmp_path / f"{n % 2}.png", 1 + 5 * (n % 2))) for n in range(40)]
    )
    boxes, objects = boxes_and_objects(path, random_flip=True)
    assert np.abs(boxes - objects).max() <= 1 and len(np.unique(boxes, axis=0)) == 4
    boxes, objects = boxes_and_objects(path, random_flip=True, random_crop=0.2)
    assert np.abs(boxes - objects).max() <= 1 and len(np.unique(boxes, axis=0)) > 30
    boxes, objects = boxes_and_objects(path, rand_augment=True)
    assert np.abs(boxes - objects).max() <= 2, "equalising spreads the edge, but nothing moves"


@pytest.mark.parametrize("reduction", ["tokens", "samples"])
def test_the_loss_of_moving_boxes_is_a_mean_over_their_labels(tmp_path, reduction):
    """The index counts the widest numbers. The reference spells out the same draw, on a black picture."""
    Image.new("RGB", (56, 56)).save(tmp_path / "a.png")
    path = write_records(tmp_path / "a.jsonl", [located("a.png", [0, 0, n, 1]) for n in range(6)])
    model = dict(model_name_or_path=tiny_model("qwen3-vl"))
    answers = [
        text.removesuffix("<|im_end|>\n")
        for text in texts_of(dumped(path, random_flip=True, **model), "qwen3-vl")
    ]
    assert len(set(map(len, answers))) > 1
    spelled = write_records(
        tmp_path / "b.jsonl", [chat("<image>Where?", answer, images=["a.png"]) for answer in answers]
    )
    losses = []
    for data, flip in ((path, True), (spelled, False)):
        flags = dict(max_steps=1, logging_steps=1, per_device_train_batch_size=6, loss_reduction=reduction)
        train(**model, **flags, data_path=data, random_flip=flip, output_dir=tmp_path / data.stem)
        losses.append(
            json.loads((tmp_path / data.stem / "trainer_state.json").read_text())["log_history"][0]["loss"]
        )
    assert losses[0] == pytest.approx(losses[1], rel=1e-6)


def test_check_reports_and_the_page_draws(tmp_path):
    image, model = marked(tmp_path / "a.png"), dict(model_name_or_path=tiny_model("qwen3-vl"))
    cases = [
        (
            located(image, [0, 0, 302, 9]),
            'box 1 of "objects": x is 302, which is outside the picture of 300x200',
        ),
        (located(image, [9, -5]), "y is -5, which is outside"),
        (located(image, bbox_type="norm1"), "x is 30, which is outside the picture of 1x1"),
        (located(image, [50, 50, 20, 20]), "it ends before it starts"),
        (located(image, [1, 2, 3]), "it must be [x, y] or [x1, y1, x2, y2]"),
        (located(image, image_id=[1]), "it belongs to image 1, counted from 0, but the record has 1"),
        (located(image, bbox_type="xywh"), '"bbox_type" must be'),
        (
            chat("<ref-object>", "<bbox>", image=image, objects={"bbox": [BOX]}),
            '1 <ref-object> mark but 0 "ref"',
        ),
        (chat("Where?", "Here.", image=image, objects={"bbox": [BOX]}), '0 <bbox> marks but 1 "bbox"'),
    ]
    path = write_records(tmp_path / "a.jsonl", [record for record, _ in cases])
    lines = on("check", path, status=1, **model).stdout.splitlines()
    for number, (_, cause) in enumerate(cases):
        assert lines[number].startswith(f"{path}:{number + 1}: ") and cause in lines[number]

    inside = '{"bbox_2d": [100, 250, 500, 1000]} <|box_start|>(500,500)<|box_end|> <bbox>1</bbox>'
    answers = [inside, '{"point_2d": [1500, 900]}', "<bbox>"]
    records = [
        *(chat("Where?", answer, image=image) for answer in answers),
        located(image, [-0.5, 100, 300.9, 200]),
    ]
    path = write_records(tmp_path / "b.jsonl", records)
    marks, outside = index_of(path, **model)["summary"]["warnings"]
    assert f"{path}:3" in marks and "<bbox> or <ref-object> stays text" in marks
    assert f"{path}:2" in outside and "outside the model's frame" in outside
    plain = dumped(path, **model)
    moved = dumped(path, random_crop=0.1, random_flip=True, **model)
    assert [np.array_equal(plain[n]["pixel_values"], moved[n]["pixel_values"]) for n in range(3)] == [
        True,
        True,
        False,
    ]

    for record, shares in [(0, [0.1, 0.25, 0.4, 0.75, 0.5, 0.5]), (3, [0, 0.5, 1, 0.5])]:
        on("show", path, record=record, html=tmp_path / "a.html", **model)
        height, width, _ = pictures_in(tmp_path / "a.html")[0].shape
        shapes = re.search("<svg.*?>(.*)</svg>", (tmp_path / "a.html").read_text())[1]
        numbers = [float(number) for number in re.findall(r'[^r]="([-\d.]+)"', shapes)]
        assert numbers == pytest.approx(np.array(shares) * np.resize([width, height], len(shares)), abs=0.06)
