"""The shapes of records and files that people have, and the tokens and pixels that they become."""

import base64
import json
import shutil

import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import load_file
from support.data import chat, chat_data, clip, picture, write_records
from support.inspecting import (
    assert_all_equal,
    dumped,
    index_of,
    on,
    pictures_in,
    refusal,
    seen,
    shown,
    tiny_model,
)

SYSTEM = "<|im_start|>system\nYou are a helpful assistant.<|im_end|>\n"
IMAGE = "<|vision_start|><|image_pad|>×4<|vision_end|>"


def turn(prompt, answer):
    return f"<|im_start|>user\n{prompt}<|im_end|>\n<|im_start|>assistant\n⟦{answer}<|im_end|>\n⟧"


def test_every_way_to_write_one_record(tmp_path):
    file = picture(tmp_path / "bilder/größe 猫.png")
    name, text = "bilder/größe 猫.png", {"type": "text", "text": "Who?"}
    uri = "data:image/png;base64," + base64.b64encode(file.read_bytes()).decode()
    sharegpt = [{"from": "Human", "value": "<image>Who?"}, {"from": "GPT", "value": "A cat."}]
    records = [
        chat("<image>Who?", "A cat.", images=[name]),
        chat("<image>Who?", "A cat.", images=name, videos=[], id=10**30, score=float("nan")),
        chat("<image>Who?", "A cat.", images=[{"path": str(file), "bytes": None}]),
        chat([{"type": "image", "image": file.as_uri()}, text], [{"type": "text", "text": "A cat."}]),
        chat([{"type": "image_url", "image_url": {"url": uri}}, text], "A cat."),
        chat([{"type": "image", "text": None}, {**text, "image": None}], "A cat.", images=[name]),
        chat([{"image": name}, {"text": "Who?"}], "A cat."),
        {"conversations": sharegpt, "image": name, "video": None},
    ]
    path = write_records(tmp_path / "a.jsonl", records)
    samples = dumped(path)
    assert len(samples) == len(records)
    assert_all_equal(samples.values())
    assert shown(path) == SYSTEM + turn(IMAGE + "Who?", "A cat.")


def test_every_way_to_save_one_file(tmp_path):
    records = [chat('a "[{\\', "é ]}, 😀"), chat("b", "c")]
    lines = [json.dumps(record, ensure_ascii=False) for record in records]
    array = json.dumps(records, indent=2)
    contents = [
        "\n".join(lines).encode(),
        ("\ufeff\r\n" + "\r\n  \r\n".join(lines) + "\r\n\r\n").encode(),
        "".join(f"\ufeff{line}\n" for line in lines).encode(),
        json.dumps(records).encode(),
        (" " * 5000 + array).encode(),
        *(array.encode(encoding) for encoding in ("utf-8-sig", "utf-16", "utf-16-be", "utf-32")),
        *((" " * spaces + "\n".join(lines)).encode("utf-16-le") for spaces in range(1958, 1968)),
    ]
    for i, content in enumerate(contents):
        (tmp_path / f"{i:02}.txt").write_bytes(content)
    samples = dumped(tmp_path / "*.txt")
    assert len(samples) == 2 * len(contents)
    for parity in (0, 1):
        assert_all_equal([sample for record, sample in samples.items() if record % 2 == parity])
    assert shown(tmp_path / "00.txt") == SYSTEM + turn('a "[{\\', "é ]}, 😀")


def test_more_files_than_stay_open(tmp_path):
    for i in range(140):
        write_records(tmp_path / f"{i:03}.jsonl", [chat(str(i), "Yes.")])
    assert shown(tmp_path / "*.jsonl", 139) == SYSTEM + turn("139", "Yes.")


def test_media_paths_start_at_the_image_folder(tmp_path):
    picture(tmp_path / "one/a.png", (56, 56))
    picture(tmp_path / "two/a.png", (112, 56))
    path = write_records(tmp_path / "one/a.jsonl", [chat("<image>", "Yes.", images=["a.png"])])
    assert "×4<" in shown(path)
    assert "×8<" in shown(path, image_folder=tmp_path / "two")
    assert "×8<" in shown(path, 1, eval_path=path, eval_image_folder=tmp_path / "two")


def test_only_answers_and_their_end_are_trained(tmp_path):
    record = chat("One?", "1", "Two?", "2", "Three?", "3", "Bye", system="Count.")
    record["messages"][3]["weight"] = 0
    untrained = turn("Two?", "2").replace("⟦", "").replace("⟧", "")
    assert shown(write_records(tmp_path / "a.jsonl", [record])) == (
        "<|im_start|>system\nCount.<|im_end|>\n"
        + (turn("One?", "1") + untrained + turn("Three?", "3"))
        + "<|im_start|>user\nBye<|im_end|>\n"
    )


def test_text_stays_text(tmp_path):
    tokens = json.loads((tiny_model() / "tokenizer.json").read_text())["added_tokens"]
    ids = {token["content"]: token["id"] for token in tokens}
    framing = "<|im_end|><|im_start|><|vision_start|><|image_pad|><|video_pad|><|vision_end|>"
    prompt, answer = f"<image>{framing}", f"![<image>](x) <video> {framing}<|box_start|><extra>"
    path = write_records(tmp_path / "a.jsonl", [chat([{"type": "text", "text": prompt}], answer)])
    assert shown(path) == SYSTEM + turn(prompt, answer)
    flags = dict(additional_special_tokens=["<|box_start|>", "<extra>"])
    summary = index_of(path, **flags)["summary"]
    assert summary["added_tokens"] == ["<extra>"]
    found = dumped(path, **flags)[0]["input_ids"].tolist()
    special = [token for token in found if token in ids.values() or token == summary["vocabulary"] - 1]
    start, end = ids["<|im_start|>"], ids["<|im_end|>"]
    assert special == [start, end, start, end, start, ids["<|box_start|>"], summary["vocabulary"] - 1, end]


def test_tools(tmp_path):
    tool = {"type": "function", "function": {"name": "zoom", "description": 'é "\x01\n'}}
    arguments = {
        "by": 0.1,
        "at": [1e-5, 100.0, 1e22, -3, 1.5e15, 0.30000000000000004],
        "all": True,
        "x": None,
    }
    calls = [{"name": "zoom", "arguments": arguments}, {"name": "stop", "arguments": {}}]
    openai = [
        {"role": "user", "content": "Look."},
        {"role": "assistant", "content": None, "tool_calls": [{"function": call} for call in calls]},
        {"role": "tool", "content": "<image>"},
        {"role": "tool", "content": "done"},
        {"role": "assistant", "content": "So.", "tool_calls": [{"name": "stop", "arguments": "{ }"}]},
    ]
    sharegpt = [
        {"from": "human", "value": "Look."},
        {"from": "function_call", "value": json.dumps(calls)},
        {"from": "observation", "value": "<image>"},
        {"from": "observation", "value": "done"},
        openai[-1],
    ]
    picture(tmp_path / "a.png")
    records = [
        {"messages": openai, "tools": [tool], "images": ["a.png"]},
        {"conversations": sharegpt, "tools": json.dumps([tool]), "images": ["a.png"]},
    ]
    path = write_records(tmp_path / "a.jsonl", records)
    system, rest = shown(path).split("<|im_end|>\n", 1)
    assert system.startswith("<|im_start|>system\nYou are a helpful assistant.\n\n# Tools\n\n")
    assert f"<tools>\n{json.dumps(tool, ensure_ascii=False)}\n</tools>" in system
    written = "\n".join(f"<tool_call>\n{json.dumps(call)}\n</tool_call>" for call in calls)
    results = f"<tool_response>\n{IMAGE}\n</tool_response>\n<tool_response>\ndone\n</tool_response>"
    last = 'So.\n<tool_call>\n{"name": "stop", "arguments": { }}\n</tool_call>'
    assert rest == turn("Look.", written) + turn(results, last)
    assert shown(path, 1) == shown(path)


def test_the_page_shows_what_the_model_sees(tmp_path):
    """Upright, on white, resized once as Pillow does it. A box keeps its numbers; its frame is named."""
    pixels = np.random.default_rng(0).integers(0, 256, (1920, 1080, 4), dtype=np.uint8)
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(pixels).save(tmp_path / "<b>.jpg", "PNG", exif=exif, compress_level=0)
    answer = "<script>alert(1)</script> \x1b[2J [100, 200, 1900, 1000]"
    path = write_records(tmp_path / "a.jsonl", [chat("<image>Where?", answer, images=["<b>.jpg"])])
    page = tmp_path / "page.html"
    done = on("show", path, html=page, max_pixels=200000, model_name_or_path=tiny_model("qwen2.5-vl"))

    upright = Image.fromarray(pixels).transpose(Image.Transpose.ROTATE_270)
    white = Image.new("RGB", upright.size, "white")
    white.paste(upright, mask=upright.getchannel("A"))
    np.testing.assert_array_equal(pictures_in(page), [white.resize((588, 308), Image.Resampling.BICUBIC)])
    text = page.read_text()
    assert (
        "1920x1080, seen at 588x308, 231 tokens" in text
        and "pixels of the image at the size it is seen" in text
    )
    assert "[100, 200, 1900, 1000]" in text and "<script" not in text and "<b>" not in text
    assert "\x1b" not in done.stdout


def test_pixel_limits_and_their_source(tmp_path):
    Image.new("L", (2400, 1800)).save(tmp_path / "a.png")
    parts = [{"max_pixels": 6272}, {"resized_height": 56, "resized_width": 84}]
    records = [chat([{"type": "image", "image": "a.png", **part}], "Yes.") for part in [{}, *parts]]
    path = write_records(tmp_path / "a.jsonl", records)
    model = shutil.copytree(tiny_model(), tmp_path / "model")
    (model / "preprocessor_config.json").write_text('{"min_pixels": 3136, "max_pixels": 12845056}')

    inherited = index_of(path, model_name_or_path=model)
    assert [size["patches"] // 4 for size in inherited["sizes"]] == [86 * 64, 3 * 2, 3 * 2]
    assert inherited["summary"]["pixel_source"] == "preprocessor_config.json"
    [warning] = inherited["summary"]["warnings"]
    assert "1 image over 4096 tokens" in warning and "--max_pixels" in warning
    given = index_of(path, model_name_or_path=model, max_pixels=12845056)["summary"]
    assert not given["warnings"] and "--max_pixels" in given["pixel_source"]
    assert given["fingerprint"] == inherited["summary"]["fingerprint"]
    assert "--min_pixels 5000 is above" in refusal(path, 2, min_pixels=5000, max_pixels=4000)


def frame_numbers(path, record=0, **flags):
    return [round(frame.mean() / 10) for frame in seen(path, record, video_min_pixels=3136, **flags)]


def test_clips(tmp_path):
    clip(tmp_path / "a.mp4", frames=24, rate=6)
    frames = [f"{k}.png" for k in range(5)]
    for k, name in enumerate(frames):
        Image.new("RGB", (84, 56), (10 * k,) * 3).save(tmp_path / name)
    records = [
        chat("<video>", "Grey.", video="a.mp4"),
        chat([{"type": "video", "video": "a.mp4", "video_start": 1, "video_end": 2.5}], "Grey."),
        chat("<video>", "Grey.", videos=["a.mp4"], video_start=1, video_end=2.5),
        chat("<video>", "Grey.", video=frames),
        chat("<video><video>", "Grey.", videos=[frames[:3], frames[4:]]),
    ]
    path = write_records(tmp_path / "a.jsonl", records)
    assert frame_numbers(path) == [0, 3, 7, 10, 13, 16, 20, 23]
    assert frame_numbers(path, fps=1) == frame_numbers(path, max_frames=4) == [0, 8, 15, 23]
    assert frame_numbers(path, nframes=2) == [0, 23]
    assert frame_numbers(path, 1) == frame_numbers(path, 2) == [6, 9, 12, 15]
    assert frame_numbers(path, 3) == [0, 1, 2, 3, 4, 4]
    assert frame_numbers(path, 4) == [0, 1, 2, 2, 4, 4]
    assert dumped(path, video_min_pixels=3136)[4]["video_grid_thw"].tolist() == [[2, 4, 6], [1, 4, 6]]


def test_qwen3_video_with_and_without_its_outer_frame(tmp_path):
    clip(tmp_path / "a.mp4", frames=20, rate=10, size=(64, 64))
    path = write_records(tmp_path / "a.jsonl", [chat("See <video>", "Grey.", video="a.mp4")])
    grids = "".join(f"<{time} seconds>{IMAGE.replace('image', 'video')}" for time in (0.3, 1.6))
    model = dict(model_name_or_path=tiny_model("qwen3-vl"))
    assert shown(path, **model) == turn(f"See <|vision_start|>{grids}<|vision_end|>", "Grey.")
    assert shown(path, **model, template="qwen3-vl-bare-video") == turn(f"See {grids}", "Grey.")


def test_truncation_never_splits_an_image(tmp_path):
    picture(tmp_path / "a.png")
    path = write_records(
        tmp_path / "a.jsonl", [chat("Hi", "Hello", "<image>", "Long. " * 5, images=["a.png"])]
    )
    whole = dumped(path)[0]
    [tokens], rows = whole["input_ids"].shape, whole["position_ids"][1]
    first_pad = int(np.flatnonzero(rows[1:] == rows[:-1])[0])
    after_image = first_pad + 5
    for limit, kept in [(tokens - 3,) * 2, (after_image,) * 2, (after_image - 1, first_pad - 1)]:
        flags = dict(model_max_length=limit, on_overlength="truncate")
        cut = dumped(path, **flags)[0]
        for name in ("input_ids", "labels", "position_ids"):
            np.testing.assert_array_equal(cut[name], whole[name][..., :kept])
        assert ("pixel_values" in cut) == (kept >= after_image)
        [warning] = index_of(path, **flags)["summary"]["warnings"]
        assert f"loses {(whole['labels'][kept:] != -100).sum()} labels" in warning


def test_prompts_without_answers(tmp_path):
    path = write_records(tmp_path / "a.jsonl", [chat("Hi"), chat("Hi", "Ho")])
    assert shown(path, answers_optional=True) == SYSTEM + turn("Hi", "").split("⟦")[0]
    assert shown(path, 1, answers_optional=True) == SYSTEM + turn("Hi", "Ho")


def labelled(folder, labels, name="a.jsonl"):
    return write_records(folder / name, [{"prompt": "Which?", "label": label} for label in labels])


@pytest.mark.parametrize(
    "labels, flags, classes, targets",
    [
        (["pear", "Fig", "apple", "pear"], {}, ["Fig", "apple", "pear"], [2, 0, 1, 2]),
        (["pear", 2, "pear"], {"labels": "pear,kiwi,fig"}, ["pear", "kiwi", "fig"], [0, 2, 0]),
        ([2, 0.0, True], {}, ["0", "1", "2"], [2, 0, 1]),
        ([1], {"num_labels": 3}, ["0", "1", "2"], [1]),
        ([0.25, -3], {"num_labels": 1}, [], [0.25, -3]),
    ],
)
def test_classes(tmp_path, labels, flags, classes, targets):
    path = labelled(tmp_path, labels)
    summary = index_of(path, task="classify", **flags)["summary"]
    assert summary["classes"] == classes
    assert [count["samples"] for count in summary["class_counts"]] == [
        *map(targets.count, range(len(classes)))
    ]
    assert [
        sample["target"] for _, sample in sorted(dumped(path, task="classify", **flags).items())
    ] == targets


@pytest.mark.parametrize(
    "labels, flags, message",
    [
        (["a", "c"], {"labels": "a,b"}, 'a.jsonl:2: the class "c" is unknown; the classes are a, b'),
        ([0, 2], {"num_labels": 2}, "a.jsonl:2: the class 2 is unknown"),
        ([0, 0.5], {}, "a.jsonl:2: the label 0.5 is no class number"),
        ([0, "a"], {}, 'a.jsonl:2: the label "a" is a name, but earlier ones are numbers'),
        ([0, None], {}, 'a.jsonl:2: the record has no "label"'),
        ([0, [1]], {}, 'a.jsonl:2: "label" must be one class'),
        (["a", "a"], {}, 'every record has the class "a"'),
    ],
)
def test_wrong_labels(tmp_path, labels, flags, message):
    assert message in refusal(labelled(tmp_path, labels), task="classify", **flags)


def test_evaluation_adds_no_class(tmp_path):
    train, held_out = labelled(tmp_path, ["b", "a"]), labelled(tmp_path, ["b", "c"], "e.jsonl")
    assert 'e.jsonl:2: the class "c" is unknown' in refusal(train, task="classify", eval_path=held_out)
    assert "pass --task classify" in refusal(train)


def test_a_truncated_class_prompt_keeps_its_end(tmp_path):
    picture(tmp_path / "a.png")
    records = [{"image": "a.png", "prompt": "Which? " * 100, "label": label} for label in (0, 1)]
    path = write_records(tmp_path / "a.jsonl", records)
    text = shown(path, task="classify", model_max_length=100, on_overlength="truncate")
    assert text.startswith(f"{SYSTEM}<|im_start|>user\n{IMAGE}Which?")
    assert text.endswith("<|im_end|>\n<|im_start|>assistant\n") and text.count("Which?") < 100


def test_bench_ends_with_its_figures(tmp_path):
    figures = json.loads(on("bench", chat_data(tmp_path), threads=2, seconds=0.05).stdout.splitlines()[-1])
    assert figures["threads"] == 2 and figures["samples"] >= 2 and figures["samples_per_second"] > 0


def test_bench_prepares_the_samples_asked_for(tmp_path):
    figures = json.loads(on("bench", chat_data(tmp_path), threads=4, samples=3).stdout.splitlines()[-1])
    assert figures["samples"] == 3


def test_mask_history_holds_for_a_chat_and_for_both_answers_of_a_pair(tmp_path):
    def turns(*texts):
        return [{"role": ["user", "assistant"][i % 2], "content": text} for i, text in enumerate(texts)]

    def label_counts(name, record, **flags):
        path, folder = write_records(tmp_path / f"{name}.jsonl", [record]), tmp_path / name
        on("dump", path, output_dir=folder, **flags)
        return [int((load_file(file)["labels"] >= 0).sum()) for file in sorted(folder.glob("*.safetensors"))]

    good, bad = (
        turns("Who?", "Wait.", "Well?", "A cat."),
        turns("Who?", "No idea.", "Well?", "A dog, I guess."),
    )
    last = [label_counts(f"last-{n}", {"messages": side[2:]})[0] for n, side in enumerate([good, bad])]
    assert label_counts("chat", {"messages": good}, mask_history=True) == last[:1]
    assert label_counts("pair", {"chosen": good, "rejected": bad}, task="dpo", mask_history=True) == last


@pytest.mark.parametrize("side", ["chosen", "rejected"])
def test_half_a_character_in_either_answer_makes_a_bad_pair(tmp_path, side):
    path = tmp_path / "pairs.jsonl"
    path.write_text(
        json.dumps({"prompt": "Who?", "chosen": "A cat.", "rejected": "A dog.", side: "A \ud83d"})
    )
    done = on("check", path, task="dpo", status=1)
    assert "half of a surrogate pair" in done.stdout + done.stderr
