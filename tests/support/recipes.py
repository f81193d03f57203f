"""For each recipe, a small working folder as its project lays one out, with the awkward cases in it."""

import base64
import io
import json
import shutil

import numpy as np
from PIL import Image

from support.data import picture, write_records
from support.programs import ROOT

FIXTURES = ROOT / "tests/fixtures/recipes"
CLIP = FIXTURES / "clip.mp4"  # 6 s of 64x48 at 25 frames a second, each with its number painted on it


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def write_pictures(folder):
    """A small, a wide, a transparent and a turned one."""
    picture(folder / "small.png", (160, 210), "red", 1)
    picture(folder / "wide.png", (1000, 61), "green", 2)
    with Image.open(picture(folder / "clear.png", (90, 75), "blue", 3)) as image:
        image.putalpha(Image.linear_gradient("L").resize(image.size))
        image.save(folder / "clear.png")
    exif = Image.Exif()
    exif[0x0112] = 6
    with Image.open(picture(folder / "turned.png", (120, 70), "red", 4)) as image:
        image.save(folder / "turned.png", exif=exif)


def write_deepspeed(folder):
    write(folder / "scripts/zero3.json", json.dumps({"zero_optimization": {"stage": 3}}))
    offloaded = {"stage": 3, "offload_optimizer": {"device": "cpu"}}
    write(folder / "scripts/zero3_offload.json", json.dumps({"zero_optimization": offloaded}))


def human(text):
    return {"from": "human", "value": text}


def gpt(text, **keys):
    return {"from": "gpt", "value": text, **keys}


def aguvis(folder):
    write_deepspeed(folder)
    write_pictures(folder / "data/aguvis/images/shots")
    click = gpt("pyautogui.click(x=0.91, y=0.07)", recipient="os", end_turn=True)
    thought = gpt("Action: tap the gear.\n", recipient="all", end_turn=False)
    system = {"from": "system", "value": "Use these:\n- home\n\n- back"}
    records = [
        {"image": "small.png", "conversations": [human("<image>\nOpen settings."), thought, click]},
        {"image": "clear.png", "conversations": [system, human("Go\nback. <image> Now"), gpt("\nback()")]},
        {
            "image": ["turned.png", "wide.png", "small.png"],
            "conversations": [human("<image>\nFirst"), click, human("Then\n<image>\n好"), click],
        },
    ]
    write_records(folder / "data/first.json", records)
    write_records(folder / "data/second.jsonl", records[:2] * 2)
    mix = """# Both kinds of file.
datasets:
  - {json_path: data/first.json, images_folder: shots/, sampling_strategy: all}
  - json_path: "data/second.jsonl"
    images_folder: shots
    sampling_strategy: "end:26%"
"""
    write(folder / "data/stage1.yaml", mix)


def write_with_seeks(path, records, unlisted=()):
    lines = [json.dumps(record) + "\n" for record in records]
    starts = [sum(map(len, lines[:number])) for number in range(len(lines)) if number not in unlisted]
    write(path.with_name(path.name.replace("_with_seeks", "_seeks")), json.dumps(starts))
    return write(path, "".join(lines) + json.dumps(starts) + "\n")


def stream(start, end, words, previous=None, video="clip.mp4", **keys):
    query = {"type": "text", "text": "Narrate."} | ({} if previous is None else {"previous": previous})
    clip = {"type": "video", "video": video, "video_start": start, "video_end": end}
    answer = {"type": "text", "text": "", "text_stream": words, **keys}
    return [{"role": "user", "content": [clip, query]}, {"role": "assistant", "content": [answer]}]


def streaming_vlm(folder):
    write_deepspeed(folder)
    shutil.copy(CLIP, write(folder / "streams/clip.mp4", ""))
    words = [
        [1.1, 1.6, "Nice"],
        [1.7, 2.0, " pass,\u00a0"],
        [2.2, 2.4, "and"],
        [3.9, 4.3, "in!"],
        [9, 9.5, "late"],
    ]
    questions = [[0, 1.5, "Who?", "Ann."], [0, 3.25, "Score?", "2:1\n"]]
    chat = stream(0.5, 4.0, None, "Earlier.")
    chat[1]["content"] = [{"type": "text", "text": "A scene drifts by."}]
    records = [
        stream(1.0, 4.6, words, " ".join(f"word{number}" for number in range(400)), qa_stream=questions),
        stream(0.0, 1.0, []),
        stream(0.25, 2.45, words, "Tip-off."),
        chat,
    ]
    for split in ("train", "valid"):
        write_with_seeks(folder / f"streams/{split}_s12w24_with_seeks.jsonl", records, unlisted=[1])
        write_with_seeks(folder / f"streams/{split}_livecc_with_seeks.jsonl", records[1:2])


def qwen_vl_finetune(folder, video=True):
    write_deepspeed(folder)
    write_pictures(folder / "data/images")
    picture(folder / "here.png", (70, 70))
    shutil.copy(CLIP, folder / "data/images")
    two = [human("See\n<image>\n\nand"), gpt("\nOne."), human("\n<image>\n<image>?"), gpt("Two.")]
    records = [
        {"id": 1, "image": "small.png", "conversations": [human("<image>\nWho?"), gpt("A cat.")]},
        {"image": ["clear.png", "turned.png", "wide.png"], "conversations": two},
        {"conversations": [human("Hi\n"), gpt("Hello.")]},
        {
            "image": ["here.png", "small.png"],
            "video": "none.mp4",
            "conversations": [human("<image>"), gpt("Red")],
        },
        {"video": "clip.mp4", "conversations": [human("<video>\nWhat?"), gpt("Drift.")]},
    ]
    write_records(folder / "data/train.json", records if video else records[:-1])


def qwen_vl_cls(folder):
    write_deepspeed(folder)
    write_pictures(folder / "data/images")
    for number in range(3):
        picture(folder / f"data/images/frame{number}.png", (64, 48), seed=number)
    records = [
        {"image": "small.png", "prompt": "Ripe?", "label": "B"},
        {"image": ["clear.png", "turned.png"], "label": "A"},
        {"prompt": "\nOnly text", "label": "A"},
        {"video": [f"frame{number}.png" for number in range(3)], "prompt": "Moving?", "label": "B"},
    ]
    write_records(folder / "data/train.json", records)
    write_records(folder / "data/eval.json", records[:3])


def request(name, size=(2048, 121), prompt="Read this.\nRAW_TEXT_START\n a b \nRAW_TEXT_END"):
    tile = np.random.default_rng(len(name)).integers(0, 256, (16, 23, 3), dtype=np.uint8)
    page = io.BytesIO()
    Image.fromarray(np.tile(tile, (size[1] // 16 + 1, size[0] // 23 + 1, 1))).crop((0, 0, *size)).save(
        page, "png"
    )
    address = "data:image/png;base64," + base64.b64encode(page.getvalue()).decode()
    parts = [{"type": "text", "text": text} for text in ("Unused.", prompt)]
    parts += [{"type": "image_url", "image_url": {"url": address}}]
    messages = [{"role": "system", "content": [parts[0]]}, {"role": "user", "content": parts}]
    return {
        "custom_id": name,
        "method": "POST",
        "url": "/v1/chat/completions",
        "body": {"messages": messages},
    }


def result(name, text, reason="stop"):
    choice = {"message": {"content": text}, "finish_reason": reason}
    return {"custom_id": name, "response": {"body": {"choices": [choice]}}}


def write_batch(folder, requests, results):
    write_records(folder / "requests/0.jsonl", requests)
    write(folder / "results/0.json", "".join(json.dumps(line) + "\n" for line in results))


def olmocr(folder):
    requests = [request("d.pdf-1"), request("cut"), request("lost"), request("d.pdf-22", (175, 2048))]
    results = [
        result("d.pdf-22", '\n{"text": "Två"}'),
        result("d.pdf-1", "Old"),
        result("cut", "Hel", "length"),
    ]
    write_batch(folder / "train", requests, [*results, result("d.pdf-1", "Hello\n")])
    write_batch(folder / "valid", requests[:1], results[1:2])


def mplug_owl(folder, side=56):
    write_pictures(folder)
    long = " and so on" * 20
    records = [
        {"image": ["small.png"], "text": "Be brief.\nHuman: <image>\nHuman: Who?\nAI: A cat."},
        {"text": "Chat.\nHuman: Hé!\nAI: Hello\nthere\nHuman: More?\nAI: No."},
        {
            "image": ["clear.png", "turned.png"],
            "text": "Two.\nHuman: <image> or <image>\nAI: Both.\nHuman: Ok",
        },
        {"image": "wide.png", "text": f"Long.\nHuman: <image>\nAI: Cut{long}\nHuman: Why?\nAI: Unseen."},
        {"text": f"Long.\nHuman: Hi\nAI: Yes.\nHuman: Cut{long}\nAI: Unseen."},
    ]
    records = [{**record, "task_type": "llava_sft"} for record in records]
    write_records(folder / "train.jsonl", records)
    write_records(folder / "dev.jsonl", records)
    settings = f"""data_files: ['train.jsonl', 'dev.jsonl']
train_processors: {{sft: {{type: 'CaptionProcessor', image_size: {side}, min_scale: 0.5, randaug: True}}}}
valid_processors: {{sft: {{type: 'DefaultProcessor', image_size: {side}}}}}
"""
    write(folder / "configs/instruction_tuning/v0.yaml", settings)


PROJECTS = {
    "aguvis": aguvis,
    "streaming-vlm": streaming_vlm,
    "qwen-vl-finetune": qwen_vl_finetune,
    "qwen-vl-cls": qwen_vl_cls,
    "olmocr": olmocr,
    "mplug-owl": mplug_owl,
}
