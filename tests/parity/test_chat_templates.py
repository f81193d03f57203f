"""Samples that Jinja templates write: text and labels against transformers, trl and the first release."""

import itertools
import re

import pytest
from safetensors.numpy import load_file
from support.data import picture, write_records
from support.inspecting import assert_all_equal, dumped, tiny_model
from support.jinja import CHATS, published_templates, reference, text, trl_templates, variables_of
from support.programs import run
from support.released import released_programs
from support.templates import marked, template_of, with_template

pytestmark = pytest.mark.reference

QWEN_IMAGE = "<|vision_start|><|image_pad|><|vision_end|>"


def write_chats(folder, chats):
    picture(folder / "a.png")

    def media(chat, kind):
        parts = [
            part for turn in chat["messages"] if isinstance(turn["content"], list) for part in turn["content"]
        ]
        return [["a.png"] * 2 if kind == "video" else "a.png" for part in parts if part["type"] == kind]

    records = [{**chat, "images": media(chat, "image"), "videos": media(chat, "video")} for chat in chats]
    return write_records(folder / "chats.jsonl", records)


def shapes(chat):
    """As it is, and for templates that take only one shape, with all content as parts or as text."""

    def as_parts(content):
        return [text(content)] if isinstance(content, str) else content

    def as_text(content):
        placeholders = {"image": QWEN_IMAGE, "video": QWEN_IMAGE.replace("image", "video")}
        return "".join(placeholders.get(part["type"]) or part["text"] for part in as_parts(content))

    yield chat
    for shape in (as_parts, as_text):
        yield {**chat, "messages": [{**turn, "content": shape(turn["content"])} for turn in chat["messages"]]}


def label_spans(sample):
    """Where the labels lie in the text without its marks."""
    pieces = re.split("[⟦⟧]", sample)
    edges = list(itertools.accumulate(map(len, pieces)))
    return "".join(pieces), list(zip(edges[::2], edges[1::2], strict=False))


def check_labels(template, chat, sample):
    """An answer starts where its prompt ends, and ends where the chat up to it does, if the template writes
    those parts as it does the whole. Its words are labels in any case, and other turns' never."""
    whole, spans = label_spans(sample)
    answers = [number for number, turn in enumerate(chat["messages"]) if turn["role"] == "assistant"]
    assert len(spans) == len(answers)
    for number, (first, end) in zip(answers, spans, strict=True):
        for turns, prompt, edge in [(number, True, first), (number + 1, False, end)]:
            part = {**chat, "messages": chat["messages"][:turns]}
            written = reference(template, variables_of(part, add_generation_prompt=prompt))
            assert not written or not whole.startswith(written) or len(written) == edge
    trained = "".join(whole[first:end] for first, end in spans)
    assert trained.count("Four.") == whole.count("Four.") and not re.search(
        "Two and|Sure|Again|Rain|brief", trained
    )


def may_be_refused(chat, served):
    """If transformers fails on it too, leaves something out, or writes another family's placeholders."""
    media = str(chat).count("'image'") + str(chat).count("'video'")
    needed = [words for words in ("Looks it up", "2.5", "Rain", "Be brief") if words in str(chat)]
    return not served or served.count("_pad|>") < media or not all(words in served for words in needed)


@pytest.mark.parametrize("source", [trl_templates, published_templates])
def test_samples_are_what_transformers_renders(source, tmp_path):
    if not source():
        pytest.skip("VLTUNE_SAMPLE_DATA names no published folders")
    path, file, checked = write_chats(tmp_path, CHATS.values()), tmp_path / "template.jinja", 0
    for name, template in source().items():
        if name.endswith("_training") or reference(template, variables_of(CHATS["plain"])) == "":
            continue  # the next test has the first kind, and the second is a base model's
        file.write_text(template)
        samples = marked(path, chat_template=file, on_bad_record="skip", threads=1)
        for number, (kind, chat) in enumerate(CHATS.items()):
            print(name, kind, repr(samples.get(number)))
            if number not in samples:
                assert may_be_refused(chat, reference(template, variables_of(chat)))
                continue
            whole, _ = label_spans(samples[number])
            served = (it for it in shapes(chat) if reference(template, variables_of(it)) == whole)
            check_labels(template, next(served), samples[number])
            checked += 1
    assert checked > 2 * len(source())


@pytest.mark.parametrize("name", ["smolvlm_v2", "idefics3", "qwen2_5_vl", "qwen3_vl", "gemma3"])
def test_labels_are_the_generation_blocks_of_trl(name, tmp_path):
    template, file = trl_templates()[f"{name}_training"], tmp_path / "template.jinja"
    file.write_text(template)
    for tag, mark in [("generation", "⟦"), ("endgeneration", "⟧")]:
        template = re.sub(rf"(\{{%-? *){tag}( *-?%\}})", rf"\1if true %}}{mark}{{% endif\2", template)
    samples = marked(write_chats(tmp_path, CHATS.values()), chat_template=file, on_bad_record="skip")
    assert len(samples) >= 5
    for number, sample in samples.items():
        assert sample in [
            reference(template, variables_of(it)) for it in shapes(list(CHATS.values())[number])
        ]


@pytest.mark.parametrize(("family", "name"), [("qwen2.5-vl", "qwen2_5_vl"), ("qwen3-vl", "qwen3_vl")])
def test_standard_templates_give_the_first_releases_samples(family, name, tmp_path):
    """As published, as the presets have them, and with a change that only makes the engine run them."""
    later_system = {"messages": [*CHATS["plain"]["messages"], *CHATS["system"]["messages"]]}
    path = write_chats(tmp_path, [*CHATS.values(), later_system])
    flags = {"model_name_or_path": tiny_model(family), "data_path": path, "output_dir": tmp_path / "old"}
    run(released_programs() / "vltune-prep", "dump", **flags)
    texts = [trl_templates()[name], template_of(tiny_model(family))]
    for number, (template, comment) in enumerate(itertools.product(texts, ["", "{# #}"])):
        model = with_template(tmp_path / str(number), comment + template, family)
        samples = dumped(path, model_name_or_path=model)
        assert len(samples) == len(CHATS) + 1
        for record, sample in samples.items():
            assert_all_equal([load_file(tmp_path / f"old/{record}.safetensors"), sample])
