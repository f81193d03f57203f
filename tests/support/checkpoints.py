"""Small checkpoints that transformers writes, with a tokenizer and processor files.

No size is round and no norm or bias is trivial, so that a swapped axis or a forgotten term shows.
"""

import atexit
import base64
import functools
import json
import shutil
import tempfile
from pathlib import Path

from support import tiled
from support.installed import installed_file

FAMILIES = ["qwen2-vl", "qwen2.5-vl", "qwen3-vl"]
HYBRIDS = ["qwen3.5", "qwen3.5-moe", "qwen3-vl-moe"]
SPARE_ROWS = 5  # the tables are longer than the tokenizer, as the published ones are

SPECIAL_TOKENS = [
    f"<|{name}|>"
    for name in (
        *("endoftext", "im_start", "im_end", "object_ref_start", "object_ref_end", "box_start", "box_end"),
        *("quad_start", "quad_end", "vision_start", "vision_end", "vision_pad", "image_pad", "video_pad"),
    )
]

CORPUS = """system
You are a helpful assistant.
user
What is in this picture? Describe the image and the video. Who are they, and what are they doing?
assistant
There is a red circle on the left, a green square in the middle and a blue triangle on the right.

It's a cat, and they're playing. 这是一只猫。 Ça va très bien! def f(x):\n    return x + 1
"""


def chat_template(family):
    """Renders as the family's published template does, for conversations without tools."""
    system = (
        "{% if messages[0].role != 'system' %}"
        "<|im_start|>system\nYou are a helpful assistant.<|im_end|>\n{% endif %}"
    )
    return ("" if family.startswith("qwen3") else system) + (
        "{% for turn in messages %}<|im_start|>{{ turn.role }}\n"
        "{% if turn.content is string %}{{ turn.content }}{% else %}{% for part in turn.content %}"
        "{% if part.type == 'text' %}{{ part.text }}"
        "{% elif part.type == 'video' %}<|vision_start|><|video_pad|><|vision_end|>"
        "{% else %}<|vision_start|><|image_pad|><|vision_end|>{% endif %}"
        "{% endfor %}{% endif %}<|im_end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )


def bare_tokenizer(model):
    """A model of the `tokenizers` library, inside the steps that Qwen's tokenizer.json has."""
    from tokenizers import Regex, Tokenizer, decoders, normalizers, pre_tokenizers

    words = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    split = pre_tokenizers.Split(Regex(words + r"|\s*[\r\n]+|\s+(?!\S)|\s+"), "isolated")
    tokenizer = Tokenizer(model)
    tokenizer.normalizer = normalizers.NFC()
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [split, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)]
    )
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


@functools.cache
def real_vocabulary():
    """Qwen's ranks as tokenizer.json has them: a merge for every way to cut a token into two others."""
    import tokenizers

    path = installed_file("qwen-agent", "qwen_agent/utils/qwen.tiktoken")
    kept = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    moved = {byte: 0x100 + place for place, byte in enumerate(sorted(set(range(256)) - set(kept)))}
    ranks = {}
    for token, rank in map(str.split, path.read_text().splitlines()):
        ranks[base64.b64decode(token).decode("latin-1").translate(moved)] = int(rank)
    merges = []
    for token in ranks:
        cuts = [
            (token[:at], token[at:])
            for at in range(1, len(token))
            if token[:at] in ranks and token[at:] in ranks
        ]
        merges += sorted(cuts, key=lambda pair: (ranks[pair[0]], ranks[pair[1]]))
    tokenizer = bare_tokenizer(tokenizers.models.BPE(ranks, merges))
    tokenizer.add_special_tokens(SPECIAL_TOKENS)
    return tokenizer


def make_tokenizer():
    import tokenizers
    import transformers

    alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=384, initial_alphabet=alphabet, show_progress=False)
    bare = bare_tokenizer(tokenizers.models.BPE())
    bare.train_from_iterator([CORPUS], trainer)
    model = json.loads(bare.to_str())["model"]
    tokenizer = transformers.Qwen2Tokenizer(model["vocab"], [tuple(pair) for pair in model["merges"]])
    tokenizer.add_special_tokens({"additional_special_tokens": SPECIAL_TOKENS[1:]})
    tokenizer.eos_token = "<|im_end|>"
    return tokenizer


def make_config(family, tokenizer, tied, text, vision):
    import transformers

    token = tokenizer.convert_tokens_to_ids
    decoder = dict(
        vocab_size=len(tokenizer) + SPARE_ROWS,
        hidden_size=72,
        intermediate_size=107,
        num_hidden_layers=2,
        num_attention_heads=6,
        num_key_value_heads=2,
        rms_norm_eps=1e-6,
        rope_parameters={"rope_type": "default", "rope_theta": 1000.0, "mrope_section": [1, 2, 3]},
        bos_token_id=token("<|endoftext|>"),
        eos_token_id=token("<|im_end|>"),
    )
    if family.startswith("qwen3"):
        decoder.update(head_dim=20, num_hidden_layers=3)
        decoder["rope_parameters"].update(mrope_section=[4, 3, 3], mrope_interleaved=True)
    if family.startswith("qwen3.5"):
        decoder["rope_parameters"].update(mrope_section=[2, 2, 2], partial_rotary_factor=0.6)
        decoder.update(linear_num_key_heads=2, linear_num_value_heads=6, linear_key_head_dim=10)
        decoder.update(
            linear_value_head_dim=7, layer_types=["linear_attention", "full_attention", "linear_attention"]
        )
    if family.endswith("moe"):
        decoder.update(num_experts=7, num_experts_per_tok=3, moe_intermediate_size=19)
    if family == "qwen3.5-moe":
        decoder.update(
            shared_expert_intermediate_size=23, num_hidden_layers=2, layer_types=decoder["layer_types"][:2]
        )
    if family == "qwen3-vl-moe":
        decoder.update(mlp_only_layers=[1])
    decoder.update(text)
    width = decoder["hidden_size"]
    later = dict(hidden_size=60, intermediate_size=83, out_hidden_size=width, num_heads=3, depth=3)
    kind, tower = {
        "qwen2-vl": ("Qwen2VL", dict(embed_dim=60, mlp_ratio=3, hidden_size=width, num_heads=3, depth=2)),
        "qwen2.5-vl": (
            "Qwen2_5_VL",
            dict(later, window_size=56, fullatt_block_indexes=[1], tokens_per_second=2),
        ),
        "qwen3-vl": ("Qwen3VL", dict(later, num_position_embeddings=25, deepstack_visual_indexes=[0, 1])),
        "qwen3-vl-moe": (
            "Qwen3VLMoe",
            dict(later, num_position_embeddings=25, deepstack_visual_indexes=[0, 1]),
        ),
        "qwen3.5": ("Qwen3_5", dict(later, num_position_embeddings=25, depth=1)),
        "qwen3.5-moe": ("Qwen3_5Moe", dict(later, num_position_embeddings=25, depth=1)),
    }[family]
    return kind, getattr(transformers, f"{kind}Config")(
        text_config=decoder,
        vision_config={**tower, **vision},
        tie_word_embeddings=tied,
        image_token_id=token("<|image_pad|>"),
        video_token_id=token("<|video_pad|>"),
        vision_start_token_id=token("<|vision_start|>"),
        vision_end_token_id=token("<|vision_end|>"),
    )


def make_processor(family, kind, tokenizer):
    import transformers

    later = family.startswith("qwen3")
    unit = 32 * 32 if later else 28 * 28
    shared = dict(patch_size=16, image_mean=[0.5] * 3, image_std=[0.5] * 3) if later else {}
    video_kind = transformers.Qwen3VLVideoProcessor if later else transformers.Qwen2VLVideoProcessor
    return getattr(transformers, "Qwen3VLProcessor" if later else f"{kind}Processor")(
        image_processor=transformers.Qwen2VLImageProcessor(
            size={"shortest_edge": 4 * unit, "longest_edge": 30 * unit}, **shared
        ),
        video_processor=video_kind(
            size={"shortest_edge": 4 * unit, "longest_edge": (96 if later else 12) * unit}, **shared
        ),
        tokenizer=tokenizer,
        chat_template=chat_template(family),
    )


def randomise(model):
    import torch

    generator = torch.Generator().manual_seed(7)
    for name, tensor in model.named_parameters():
        noise = torch.randn(tensor.shape, generator=generator)
        if name.endswith("A_log"):  # from heads that forget at once to heads that hardly do
            tensor.data = torch.linspace(-6, 3, len(tensor))
        elif ".experts." in name:
            tensor.data = noise * tensor.shape[-1] ** -0.5
        elif tensor.ndim > 1:
            tensor.data = noise * tensor[0].numel() ** -0.5
        else:
            tensor.data = noise * 0.1 if name.endswith("bias") else 1 + noise * 0.2


def rewrite_as_published(folder, family):
    """The hub's layout: a flat config.json before Qwen3-VL, and separate processor files."""

    def take(name):
        content = json.loads((folder / name).read_text())
        (folder / name).unlink()
        return content

    config, processor = take("config.json"), take("processor_config.json")
    text, image = config["text_config"], processor["image_processor"]
    rope = text.pop("rope_parameters")
    text.update(rope_theta=rope.pop("rope_theta"), rope_scaling=rope)
    config["vision_config"].pop("rope_parameters", None)
    files = {"config.json": config, "preprocessor_config.json": image}
    if family == "qwen3-vl":
        files["video_preprocessor_config.json"] = processor["video_processor"]
    else:
        text["rope_scaling"] = {"type": "mrope", "mrope_section": rope["mrope_section"]}
        files["config.json"] = {**config.pop("text_config"), **config, "torch_dtype": config["dtype"]}
        del files["config.json"]["dtype"]
        size = image.pop("size")
        image.update(min_pixels=size["shortest_edge"], max_pixels=size["longest_edge"])
    files["chat_template.json"] = {"chat_template": chat_template(family)}
    (folder / "chat_template.jinja").unlink()
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content, indent=2))


def write_checkpoint(
    folder, family, *, tied=False, dtype="float32", published=False, sharded=False, text=None, vision=None
):
    """`text` and `vision` override entries of the two configurations.

    With `published`, files and tensor names are as on the hub; else as transformers 5 has them in memory.
    """
    import torch
    import transformers

    folder = Path(folder)
    if family in tiled.FAMILIES:
        model = tiled.make_model(folder, family, tied, text or {}, vision or {})
    else:
        tokenizer = make_tokenizer()
        kind, config = make_config(family, tokenizer, tied, text or {}, vision or {})
        model = getattr(transformers, f"{kind}ForConditionalGeneration")(config)
        make_processor(family, kind, tokenizer).save_pretrained(folder)
    randomise(model)
    model.to(getattr(torch, dtype)).save_pretrained(
        folder, max_shard_size="300KB" if sharded else "50GB", save_original_format=published
    )
    if published:
        rewrite_as_published(folder, family)
    return folder


@functools.cache
def made_once(family, options):
    folder = tempfile.mkdtemp(prefix=f"vltune-{family}-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return write_checkpoint(folder, family, **json.loads(options))


def checkpoint(family="qwen2-vl", **options):
    """The folder of write_checkpoint(), made once in a test run. Copy it before changing it."""
    return made_once(family, json.dumps(options, sort_keys=True))
