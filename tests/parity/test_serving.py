"""An output, and the line that is printed to serve it, prepare pictures, video and text as training did.

vLLM decodes a clip by --media-io-kwargs, and hands its frames and --mm-processor-kwargs to transformers'
processor for the served folder. These tests do the same.
"""

import functools
import json
import shlex
import shutil

import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import load_file
from support.data import chat, clip, picture, write_records
from support.programs import prep, train

SECONDS, RATE, SIZE = 3, 10, (320, 192)


@pytest.fixture(scope="module")
def media(tmp_path_factory):
    folder = tmp_path_factory.mktemp("media")
    picture(folder / "a.png", (300, 200))
    clip(folder / "a.mp4", SECONDS * RATE, RATE, SIZE)
    write_records(folder / "picture.jsonl", [chat("<image>What?", "A disc.", images=["a.png"])])
    write_records(
        folder / "both.jsonl", [chat("<image><video>What?", "Grey.", images=["a.png"], videos=["a.mp4"])]
    )
    write_records(folder / "text.jsonl", [chat("One?", "Two.")])
    return folder


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    @functools.cache
    def make(family):
        folder = tmp_path_factory.mktemp("base")
        train("init", preset=f"{family}-tiny", output_dir=folder, decoder_layers=1, tower_layers=1)
        return folder

    return make


def tune(model, data, folder, **flags):
    """Returns the log."""
    flags = {"max_steps": 1, "save_strategy": "no", "report_to": "none", "freeze_vision_tower": True, **flags}
    return train(model_name_or_path=model, data_path=data, output_dir=folder, **flags).stderr


def printed(log, start):
    (line,) = (line for line in log.splitlines() if line.startswith(f"  {start} "))
    return shlex.split(line)


def served(log, folder):
    """Runs the merge that the log asks for, and returns the served folder and vLLM's flags."""
    if "must be merged" in log:
        train(*printed(log, "vltune-train merge")[1:], cwd=folder, device=None)
    _, _, model, *words = (word for word in printed(log, "vllm serve") if word != "--enable-lora")
    return folder / model, dict(zip(words[::2], words[1::2], strict=True))


def sample(model, data, folder, **flags):
    prep("dump", model_name_or_path=model, data_path=data, output_dir=folder, **flags)
    return load_file(folder / "0.safetensors")


def as_vllm(model, flags, media, **inputs):
    from transformers import AutoProcessor

    kwargs = json.loads(flags.get("--mm-processor-kwargs", "{}"))
    return AutoProcessor.from_pretrained(model)(images=[Image.open(media / "a.png")], **inputs, **kwargs)


def video_inputs(flags):
    loading = json.loads(flags["--media-io-kwargs"])["video"]
    count = min(max(int(SECONDS * loading["fps"]), loading["min_frames"]), loading["max_frames"])
    indices = np.linspace(0, SECONDS * RATE - 1, count).round().astype(int).tolist()
    return {
        "text": "<|vision_start|><|image_pad|><|vision_end|><|vision_start|><|video_pad|><|vision_end|>",
        "videos": [np.zeros((count, SIZE[1], SIZE[0], 3), np.uint8)],
        "video_metadata": [{"total_num_frames": SECONDS * RATE, "fps": RATE, "frames_indices": indices}],
        "do_sample_frames": False,
    }


FRAME_LIMITS = {"fps": 4, "video_min_pixels": 3136, "video_max_pixels": 8192}
BUDGET = {"max_frames": 4, "video_min_pixels": 3136, "video_total_pixels": 30000}
QWEN = [
    # family, flags, whether an adapter must be merged
    ("qwen2-vl", FRAME_LIMITS, False),
    ("qwen2.5-vl", BUDGET, True),
    ("qwen3-vl", FRAME_LIMITS, True),
    ("qwen3-vl", {"nframes": 8, "video_total_pixels": 50000}, False),
]


@pytest.mark.reference
@pytest.mark.parametrize("lora", [False, True], ids=["model", "adapter"])
@pytest.mark.parametrize(("family", "flags", "needs_merge"), QWEN)
def test_qwen_is_served_and_run_again_as_it_was_trained(
    base, media, tmp_path, family, flags, needs_merge, lora
):
    flags, data = {**flags, "max_pixels": 20000}, media / "both.jsonl"
    trained = sample(base(family), data, tmp_path / "trained", **flags)
    assert len(trained["input_ids"]) != len(
        sample(base(family), data, tmp_path / "plain", max_pixels=20000)["input_ids"]
    )
    log = tune(base(family), data, tmp_path / "out", lora_enable=lora, **flags)
    assert ("must be merged" in log) == (lora and needs_merge)

    model, vllm_flags = served(log, tmp_path)
    theirs = as_vllm(model, vllm_flags, media, **video_inputs(vllm_flags))
    for grid in ("image_grid_thw", "video_grid_thw"):
        assert np.asarray(theirs[grid]).tolist() == trained[grid].tolist()

    adapter = tmp_path / "out" if lora and not needs_merge else None
    again = sample(model, data, tmp_path / "again", adapter=adapter)
    assert all(np.array_equal(again[name], trained[name]) for name in trained)


@pytest.mark.reference
def test_transformers_takes_the_trained_frames_from_the_files(base, media, tmp_path):
    from transformers import AutoProcessor

    tune(
        base("qwen3-vl"),
        media / "both.jsonl",
        tmp_path,
        fps=4,
        max_frames=10,
        max_pixels=4096,
        video_total_pixels=20000,
    )
    frames, metadata = np.zeros((30, 64, 64, 3), np.uint8), {"total_num_frames": 30, "fps": RATE}
    theirs = AutoProcessor.from_pretrained(tmp_path).video_processor([frames], video_metadata=[metadata])
    assert theirs["video_grid_thw"][0][0] == 10 // 2


def test_flags_go_before_those_that_a_model_carries(base, media, tmp_path):
    model, data = base("qwen2.5-vl"), media / "both.jsonl"
    tune(model, data, tmp_path / "first", nframes=4, video_max_pixels=8192, max_pixels=4096)
    tune(tmp_path / "first", media / "text.jsonl", tmp_path / "second")
    ours = sample(tmp_path / "second", data, tmp_path / "ours", fps=2)
    expected = sample(model, data, tmp_path / "expected", video_max_pixels=8192, max_pixels=4096)
    assert ours["video_grid_thw"].tolist() == expected["video_grid_thw"].tolist() == [[3, 4, 8]]


@pytest.mark.parametrize(
    ("flags", "said", "unsaid"),
    [
        ({"lora_rank": 300}, ["--max-lora-rank 320"], ["merged", "PeftModel", "--chat-template"]),
        ({"lora_rank": 513}, ["since its rank is above 512"], ["PeftModel"]),
        ({"model_revision": "v2"}, ["--revision v2"], ["merge"]),
        ({"end_token": "<|endoftext|>"}, ["--generation-config"], ["merge"]),
        ({"vision_lora": True}, ["adapts the vision tower", "llama.cpp"], ["PeftModel"]),
        ({"lora_target_modules": "lm_head"}, ["the embedding or the head"], ["PeftModel"]),
        (
            {"freeze_merger": False, "model_revision": "v2"},
            ["PeftModel", "--model_revision v2"],
            ["--enable-lora"],
        ),
    ],
)
def test_the_run_says_what_an_adapter_needs(base, media, tmp_path, flags, said, unsaid):
    log = tune(base("qwen2-vl"), media / "text.jsonl", tmp_path, lora_enable=True, **flags)
    advice = log[log.index("The adapter is in") :].partition("\n")[2]
    assert [words for words in said if words not in advice] == []
    assert [words for words in unsaid if words in advice] == []


def edit_json(path, **keys):
    path.write_text(json.dumps({**(json.loads(path.read_text()) if path.exists() else {}), **keys}))


def nest_processors(folder):
    """As transformers 5 saves them."""
    names = {
        "image_processor": "preprocessor_config.json",
        "video_processor": "video_preprocessor_config.json",
    }
    for key, name in names.items():
        if (folder / name).exists():
            edit_json(folder / "processor_config.json", **{key: json.loads((folder / name).read_text())})
            (folder / name).unlink()


TOKENIZER = ["tokenizer.json", "tokenizer_config.json"]
LAYOUTS = {
    # what the adapter's folder has beside its weights, and whose processor files are nested
    "peft": ([], None),
    "TRL": (TOKENIZER, None),
    "LLaMA-Factory": ([*TOKENIZER, "preprocessor_config.json"], None),
    "Unsloth on a newer base": ([*TOKENIZER, "preprocessor_config.json"], "base"),
    "nested, without video": (["tokenizer.json", "preprocessor_config.json"], "adapter"),
}


@pytest.mark.reference
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_merge_takes_from_the_base_what_the_adapter_lacks(base, media, tmp_path, layout):
    from transformers import AutoProcessor

    kept, nested = LAYOUTS[layout]
    model, adapter = shutil.copytree(base("qwen3-vl"), tmp_path / "base"), tmp_path / "adapter"
    tune(model, media / "text.jsonl", adapter, lora_enable=True, max_pixels=12345)
    for path in adapter.glob("*.*"):
        if path.name not in kept and not path.name.startswith("adapter_"):
            path.unlink()
    if "tokenizer_config.json" in kept:
        edit_json(adapter / "tokenizer_config.json", chat_template="{{ messages[0].content + '!' }}")
    if nested:
        nest_processors(tmp_path / nested)
    train("merge", adapter=adapter, output_dir=tmp_path / "merged")

    before, after = (AutoProcessor.from_pretrained(folder) for folder in (model, tmp_path / "merged"))
    assert after.chat_template == after.tokenizer.chat_template == before.chat_template
    assert after.tokenizer.eos_token == before.tokenizer.eos_token == "<|im_end|>"
    assert after.video_processor.size == before.video_processor.size
    limit = 12345 if "preprocessor_config.json" in kept else before.image_processor.size["longest_edge"]
    assert after.image_processor.size["longest_edge"] == limit


@pytest.mark.reference
@pytest.mark.parametrize("lora", [False, True], ids=["model", "adapter"])
@pytest.mark.parametrize("flags", [{"longest_edge": 192}, {"do_image_splitting": False}], ids=str)
def test_smolvlm_is_served_with_the_trained_tiles(base, media, tmp_path, flags, lora):
    model, data = base("smolvlm"), media / "picture.jsonl"
    tiles = len(sample(model, data, tmp_path / "trained", **flags)["pixel_values"])
    assert tiles != len(sample(model, data, tmp_path / "plain")["pixel_values"])
    log = tune(model, data, tmp_path / "out", lora_enable=lora, **flags)
    assert len(as_vllm(*served(log, tmp_path), media, text="<image>")["pixel_values"][0]) == tiles


def test_smolvlm2_keeps_its_frames_and_says_that_vllm_takes_none(base, media, tmp_path):
    model, data, flags = base("smolvlm2"), media / "both.jsonl", {"fps": 3, "max_frames": 5}
    assert "vLLM takes no video" in tune(model, data, tmp_path / "out", **flags)
    trained = sample(model, data, tmp_path / "trained", **flags)["input_ids"].tolist()
    assert sample(tmp_path / "out", data, tmp_path / "again")["input_ids"].tolist() == trained
    assert sample(model, data, tmp_path / "plain")["input_ids"].tolist() != trained


TEMPLATE = (
    "{% for turn in messages %}<|im_start|>{{ turn.role }} {{ mood }}\n"
    "{{ turn.content if turn.content is string else turn.content[0].text }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant {{ mood }}\n{% endif %}"
)


@pytest.mark.reference
@pytest.mark.parametrize("lora", [False, True], ids=["model", "adapter"])
def test_the_template_and_its_variables_go_with_the_output(base, media, tmp_path, lora):
    from transformers import AutoProcessor

    model, data, out = (
        shutil.copytree(base("qwen2-vl"), tmp_path / "base"),
        media / "text.jsonl",
        tmp_path / "out",
    )
    edit_json(
        model / "processor_config.json", chat_template=AutoProcessor.from_pretrained(model).chat_template
    )
    (tmp_path / "own.jinja").write_text(TEMPLATE)
    flags = {"chat_template": tmp_path / "own.jinja", "chat_template_kwargs": '{"mood": "it\'s fine"}'}
    trained = sample(model, data, tmp_path / "trained", **flags)["input_ids"].tolist()
    _, vllm_flags = served(tune(model, data, out, lora_enable=lora, **flags), tmp_path)
    assert vllm_flags.get("--chat-template") == (str(out / "chat_template.jinja") if lora else None)

    if lora:
        train("merge", adapter=out, output_dir=(out := tmp_path / "merged"))
    processor, variables = (
        AutoProcessor.from_pretrained(out),
        json.loads(vllm_flags["--default-chat-template-kwargs"]),
    )
    for writer in (processor, processor.tokenizer):
        text = writer.apply_chat_template(chat("One?", "Two.")["messages"], tokenize=False, **variables)
        assert processor.tokenizer(text)["input_ids"] == trained
    assert sample(out, data, tmp_path / "again")["input_ids"].tolist() == trained
    sample(out, data, tmp_path / "built-in", template="qwen2-vl")
