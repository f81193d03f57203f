"""Small checkpoints of SmolVLM and SmolVLM2. transformers writes the model, with no round size; the tokenizer
and the processor's files are those of the tiny presets."""

import functools
import json
import shutil

from support.inspecting import tiny_model

FAMILIES = ["smolvlm", "smolvlm2"]
# Llama 3.1's, as in Idefics3-8B. These heads have waves that it keeps, blends and slows.
SCALING = dict(
    rope_type="llama3",
    factor=8.0,
    low_freq_factor=1.0,
    high_freq_factor=4.0,
    original_max_position_embeddings=128,
)


def make_model(folder, family, tied, text, vision):
    import transformers

    skipped = shutil.ignore_patterns("*.safetensors", "config.json")
    shutil.copytree(tiny_model(family), folder, ignore=skipped, dirs_exist_ok=True)
    config = json.loads((tiny_model(family) / "config.json").read_text())
    config["text_config"] |= dict(
        hidden_size=72,
        intermediate_size=107,
        num_attention_heads=6,
        num_key_value_heads=2,
        rope_theta=1000.0,
        rope_scaling=dict(SCALING) if family == "smolvlm" else None,
        tie_word_embeddings=tied,
        **text,
    )
    config["vision_config"] |= dict(hidden_size=60, intermediate_size=83, num_attention_heads=3, **vision)
    del config["vltune_preset"]
    config = transformers.AutoConfig.for_model(**config | {"tie_word_embeddings": tied})
    return transformers.AutoModelForImageTextToText.from_config(config)


@functools.cache
def pillow_processor(folder):
    import transformers

    processor = transformers.AutoProcessor.from_pretrained(folder)
    name = type(processor).__name__.replace("Processor", "ImageProcessorPil")
    processor.image_processor = getattr(transformers, name).from_pretrained(folder)
    return processor
