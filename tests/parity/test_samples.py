"""What `vltune-prep dump` writes, against transformers' processors and get_rope_index."""

import functools
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import load_file
from support import data
from support.checkpoints import FAMILIES, checkpoint
from support.programs import prep

pytestmark = pytest.mark.reference
SAMPLE_DATA = os.environ.get("VLTUNE_SAMPLE_DATA")


@functools.cache
def reference(family):
    """The processor with its Pillow back end, and the model that has get_rope_index."""
    import transformers

    folder = checkpoint(family)
    processor = transformers.AutoProcessor.from_pretrained(folder)
    processor.image_processor = transformers.Qwen2VLImageProcessorPil.from_pretrained(folder)
    return processor, transformers.AutoModel.from_pretrained(folder)


def dump(family, path, folder, **flags):
    done = prep("dump", model_name_or_path=checkpoint(family), data_path=path, output_dir=folder, **flags)
    assert "warning" not in done.stderr
    return [load_file(file) for file in sorted(folder.glob("*.safetensors"), key=lambda f: int(f.stem))]


def with_parts(messages):
    """Messages whose marks have become typed parts."""
    result = []
    for message in messages:
        parts = []
        for piece in message["content"].replace("<image>", "\0i\0").replace("<video>", "\0v\0").split("\0"):
            kind = {"i": "image", "v": "video"}.get(piece)
            parts.append({"type": kind} if kind else {"type": "text", "text": piece})
        result.append({"role": message["role"], "content": parts})
    return result


def expected(family, messages, prompt=False, **inputs):
    processor, model = reference(family)
    text = processor.apply_chat_template(with_parts(messages), add_generation_prompt=prompt, tokenize=False)
    batch = processor(text=[text], return_tensors="pt", **inputs)
    positions, _ = model.get_rope_index(**{k: v for k, v in batch.items() if not k.startswith("pixel")})
    result = {name: value.numpy() for name, value in batch.items()}
    ids = result["input_ids"][0]
    del result["attention_mask"], result["mm_token_type_ids"]

    token = processor.tokenizer.convert_tokens_to_ids
    header = processor.tokenizer.encode("<|im_start|>assistant\n")
    labels = np.full_like(ids, -100)
    for start in np.flatnonzero(ids == token("<|im_start|>")):
        first = start + len(header)
        if list(ids[start:first]) == header and first < len(ids):
            end = first + list(ids[first:]).index(token("<|im_end|>")) + 2
            labels[first:end] = ids[first:end]
    return {**result, "input_ids": ids, "labels": labels, "position_ids": positions[:, 0].numpy()}


def assert_same(sample, wanted, but=()):
    assert sample.keys() == wanted.keys()
    for name in wanted.keys() - set(but):
        assert sample[name].dtype == wanted[name].dtype, name
        np.testing.assert_array_equal(sample[name], wanted[name], name)


def assert_file_matches(family, path, folder, limits=None):
    text = path.read_text()
    records = json.loads(text) if path.suffix == ".json" else [json.loads(r) for r in text.splitlines()]
    flags = dict(zip(["min_pixels", "max_pixels"], limits or [], strict=False))
    size = {"size": dict(zip(["shortest_edge", "longest_edge"], limits, strict=True))} if limits else {}
    for record, sample in zip(records, dump(family, path, folder, **flags), strict=True):
        images = [Image.open(path.parent / name) for name in record.get("images", [])]
        assert_same(sample, expected(family, record["messages"], images=images or None, **size))


@pytest.mark.parametrize("family", FAMILIES)
def test_generated_chats(family, tmp_path):
    assert_file_matches(family, data.chat_data(tmp_path, 12), tmp_path / "dump")


@pytest.mark.parametrize("family", FAMILIES)
def test_odd_sizes_and_texts(family, tmp_path):
    sizes = [(1, 1), (27, 500), (13, 300), (1920, 1080), (42, 70)]
    files = [data.picture(tmp_path / f"{i}.png", size).name for i, size in enumerate(sizes)]
    records = [data.chat("\n <image>\n", "这是 <|box_start|>(1,2)<|box_end|> ", images=[f]) for f in files]
    records[0]["messages"].insert(0, {"role": "system", "content": "Be brief."})
    records[1]["messages"].append({"role": "user", "content": "Thanks"})
    path = data.write_records(tmp_path / "odd.json", records)
    assert_file_matches(family, path, tmp_path / "dump", limits=(3136, 200000))


@pytest.mark.skipif(not SAMPLE_DATA, reason="VLTUNE_SAMPLE_DATA is not set")
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("name", ["photos/chat.jsonl", "llama-factory/mllm_demo.json"])
def test_real_data(family, name, tmp_path):
    assert_file_matches(family, Path(SAMPLE_DATA) / name, tmp_path, limits=(3136, 401408))


@pytest.mark.parametrize("family", FAMILIES)
def test_a_class_record_is_an_open_prompt(family, tmp_path):
    path = data.class_data(tmp_path, 3)
    records = [json.loads(line) for line in path.read_text().splitlines()]
    for record, sample in zip(records, dump(family, path, tmp_path / "dump", task="classify"), strict=True):
        assert sample.pop("target") == ["blue", "green", "red"].index(record["label"])
        messages = [{"role": "user", "content": "<image>" + record["prompt"]}]
        assert_same(sample, expected(family, messages, True, images=[Image.open(tmp_path / record["image"])]))


def decode(path):
    import av

    with av.open(str(path)) as container:
        return np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)])


def assert_frames_close(sample, wanted):
    """Within two levels: the two decoders may round colours apart."""
    assert np.abs(sample["pixel_values_videos"] - wanted["pixel_values_videos"]).max() < 2.1 / 255 / 0.26


@pytest.mark.parametrize(
    "frames, size", [(20, (84, 56)), (25, (320, 180)), (37, (64, 96)), (3, (20, 30)), (64, (200, 120))]
)
def test_qwen3_video(frames, size, tmp_path):
    video = decode(data.clip(tmp_path / "a.mp4", frames, 10, size))
    image = data.picture(tmp_path / "a.png")
    record = data.chat("See <video> and <image>", "Yes.", videos=["a.mp4"], images=["a.png"])
    [sample] = dump("qwen3-vl", data.write_records(tmp_path / "a.jsonl", [record]), tmp_path / "dump")
    metadata = {"total_num_frames": frames, "fps": 10}
    inputs = dict(videos=[video], video_metadata=[metadata], images=[Image.open(image)])
    wanted = expected("qwen3-vl", record["messages"], **inputs)
    assert_same(sample, wanted, but=["pixel_values_videos"])
    assert_frames_close(sample, wanted)


@pytest.mark.parametrize("family", FAMILIES[:2])
def test_qwen2_video(family, tmp_path):
    video = decode(data.clip(tmp_path / "a.mp4", 20, 10, (84, 56)))[[0, 6, 13, 19]]
    record = data.chat("<video>What?", "Grey.", videos=["a.mp4"])
    path = data.write_records(tmp_path / "a.jsonl", [record])
    [sample] = dump(family, path, tmp_path / "dump", video_min_pixels=3136)
    metadata = {"total_num_frames": 20, "fps": 10, "frames_indices": [0, 6, 13, 19]}
    inputs = dict(videos=[video], video_metadata=[metadata], do_sample_frames=False)
    wanted = expected(family, record["messages"], **inputs)
    assert_same(sample, wanted, but=["pixel_values_videos"])
    assert_frames_close(sample, wanted)


@pytest.mark.parametrize(
    "family, fps, times",
    [
        ("qwen2.5-vl", 1, [0, 4, 8]),
        ("qwen2.5-vl", 2, [0, 2, 4, 6, 8, 10]),
        ("qwen2.5-vl", 3, [0, 1, 2, 4, 5, 6, 8, 9, 10]),
        ("qwen2.5-vl", 6, [0, 0, 1, 2, 2, 3, 4, 4, 5, 6, 6, 7, 8, 8, 9, 10, 10, 11]),
        ("qwen2-vl", 2, [0, 1, 2, 3, 4, 5]),
    ],
)
def test_video_positions_worked_by_hand(family, fps, times, tmp_path):
    """Six seconds at two tokens a second, in grids of 2 x 3. transformers rounds the step down first, and
    resumes text after the rows and columns alone."""
    data.clip(tmp_path / "a.mp4", 60, 10, (84, 56))
    path = data.write_records(tmp_path / "a.jsonl", [data.chat("<video>", "Grey.", video="a.mp4")])
    [sample] = dump(family, path, tmp_path / "dump", fps=fps, video_min_pixels=3136)
    pad = reference(family)[0].video_token_id
    first = list(sample["input_ids"]).index(pad)
    grid = [
        [first + time, first + row, first + column]
        for time in times
        for row in (0, 1)
        for column in (0, 1, 2)
    ]
    after = len(sample["input_ids"]) - first - len(grid)
    text = [[first + times[-1] + 1 + i] * 3 for i in range(after)]
    assert sample["position_ids"].T.tolist() == [[i] * 3 for i in range(first)] + grid + text
    if family == "qwen2.5-vl":
        assert sample["second_per_grid_ts"] == np.float32(2 / fps)


def test_prompt_and_answer_are_tokenized_apart(tmp_path):
    """Tokenized as one text, the two newlines would merge, which inference can never give."""
    from tokenizers import Tokenizer

    model = shutil.copytree(checkpoint("qwen3-vl"), tmp_path / "model")
    content = json.loads((model / "tokenizer.json").read_text())
    bpe = content["model"]
    bpe["vocab"]["ĊĊ"] = bpe["vocab"].pop("".join(bpe["merges"].pop()))
    bpe["merges"].append(["Ċ", "Ċ"])
    (model / "tokenizer.json").write_text(json.dumps(content))

    def encode(text):
        return Tokenizer.from_file(str(model / "tokenizer.json")).encode(text).ids

    prompt, answer = "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n", "\nA cat.<|im_end|>\n"
    assert encode(prompt + answer) != encode(prompt) + encode(answer)
    path = data.write_records(tmp_path / "a.jsonl", [data.chat("Hi", "\nA cat.")])
    prep("dump", model_name_or_path=model, data_path=path, output_dir=tmp_path)
    sample = load_file(tmp_path / "0.safetensors")
    assert sample["input_ids"].tolist() == encode(prompt) + encode(answer)
    assert sample["labels"].tolist() == [-100] * len(encode(prompt)) + encode(answer)
