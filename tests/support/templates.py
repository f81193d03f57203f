"""Tiny models with other chat templates, and their samples as text."""

import functools
import itertools
import json
import re
import shutil

from tokenizers import Tokenizer

from support.inspecting import dumped, tiny_model


def template_of(model):
    if not (model / "chat_template.json").exists():
        return (model / "chat_template.jinja").read_text()
    return json.loads((model / "chat_template.json").read_text())["chat_template"]


def with_template(folder, template, family="qwen2-vl"):
    """A copy of the tiny model whose only template is this one, or that has none."""
    shutil.copytree(tiny_model(family), folder, dirs_exist_ok=True)
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    del settings["chat_template"]
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    (folder / "chat_template.json").unlink()
    if template is not None:
        (folder / "chat_template.json").write_text(json.dumps({"chat_template": template}))
    return folder


@functools.cache
def tokenizer_of(model):
    return Tokenizer.from_file(str(model / "tokenizer.json"))


def marked(path, **flags):
    """Each record's sample, by record: its labels stand between ⟦ and ⟧, and a medium has one pad."""
    tokenizer = tokenizer_of(flags.get("model_name_or_path", tiny_model()))

    def describe(sample):
        tokens = zip(sample["input_ids"].tolist(), sample["labels"].tolist(), strict=True)
        made = ""
        for is_trained, run in itertools.groupby(tokens, lambda token: token[1] >= 0):
            words = tokenizer.decode([token for token, _ in run], skip_special_tokens=False)
            made += f"⟦{words}⟧" if is_trained else words
        return re.sub(r"(<\|(?:image|video)_pad\|>)+", r"\1", made)

    return {record: describe(sample) for record, sample in dumped(path, **flags).items()}
