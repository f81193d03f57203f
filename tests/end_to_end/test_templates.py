"""The checkpoint's chat template: which one counts, its labels, its flags, and what it cannot do."""

import json
import resource

import pytest
from support.data import chat, picture, write_records
from support.inspecting import dumped, index_of, on, refusal, tiny_model
from support.jinja import CHATS, reference, turn, variables_of
from support.programs import train
from support.templates import marked, template_of, tokenizer_of, with_template

HEADING = "<|im_start|>assistant\n"
# Takes only text, and writes reasoning only after the last question.
THINKING = """{% set last = namespace(question=0) %}
{% for m in messages %}{% if m.role == 'user' %}{% set last.question = loop.index0 %}{% endif %}{% endfor %}
{% for m in messages %}
{{ '<|im_start|>' + m.role }}
{% set thought, _, said = (m.content + '').rpartition('</think>') %}
{% if m.role == 'assistant' and loop.index0 > last.question %}
<think>
{{ m.reasoning_content or thought.removeprefix('<think>') | trim }}
</think>
{% endif %}
{{ said | trim }}<|im_end|>
{% endfor %}
{% if add_generation_prompt %}
<|im_start|>assistant
<think>
{% if enable_thinking is false %}

</think>
{% endif %}
{% endif %}"""
TERSE = template_of(tiny_model()).replace("a helpful assistant", "terse")
ONE_STEP = {"max_steps": 1, "save_strategy": "no", "report_to": "none"}


def prompt(question):
    return f"<|im_start|>user\n{question}<|im_end|>\n{HEADING}"


def warnings(path, **flags):
    return "\n".join(index_of(path, **flags)["summary"]["warnings"])


@pytest.fixture
def data(tmp_path):
    return write_records(tmp_path / "a.jsonl", [chat("Hi", "Ho")])


@pytest.fixture(scope="module")
def thinking(tmp_path_factory):
    return {"model_name_or_path": with_template(tmp_path_factory.mktemp("thinking"), THINKING)}


def test_reasoning_is_trained_where_the_template_writes_it(thinking, tmp_path):
    records = [CHATS["reasoning"], CHATS["think tags"], chat("A", "", "", "<tag>", "C", "D")]
    path = write_records(tmp_path / "a.jsonl", records)
    first = prompt("Two and two?") + "⟦Four.<|im_end|>\n⟧"
    assert marked(path, **thinking) == {
        0: first + prompt("Again?") + "<think>\n⟦\nA sum.\n\n</think>\nFour.<|im_end|>\n⟧",
        1: first + prompt("Two and two?") + "<think>\n⟦A sum.\n</think>\nFour.<|im_end|>\n⟧",
        2: f"{prompt('A')}⟦<|im_end|>\n⟧{prompt('')}⟦<tag><|im_end|>\n⟧"
        f"{prompt('C')}<think>\n⟦\n</think>\nD<|im_end|>\n⟧",
    }
    [said] = warnings(path, **thinking).splitlines()
    assert "a.jsonl:1 and 1 more: the chat template leaves out an earlier answer's reasoning_content" in said


@pytest.mark.parametrize(
    "flags", [{}, {"template": "aguvis", "additional_special_tokens": ["<|recipient|>", "<|diff_marker|>"]}]
)
def test_reasoning_that_no_template_writes_is_reported(flags, tmp_path):
    path = write_records(
        tmp_path / "a.jsonl", [chat("A", "B"), {"messages": CHATS["reasoning"]["messages"][:2]}]
    )
    assert "a.jsonl:2: the chat template leaves out the last answer's reasoning_content" in warnings(
        path, **flags
    )


LAYOUTS = {
    "the question ends in the heading": (
        "{% for m in messages %}{{ 'Q ' + m.content + ' A' if m.role == 'user' else "
        "' ' + m.content + eos_token }}"
        "{% endfor %}",
        "Q a A⟦ b<|im_end|>⟧Q c A⟦ d<|im_end|>⟧",
    ),
    "no loop over the messages": (
        "{% for i in range(messages | length) %}{{ i }} {{ messages[i].role }}: {{ messages[i].content }}.\n"
        "{% endfor %}{% if add_generation_prompt %}{{ messages | length }} assistant:{% endif %}",
        "0 user: a.\n1 assistant:⟦ b.\n⟧2 user: c.\n3 assistant:⟦ d.\n⟧",
    ),
    "the chat has an ending of its own": (
        "{% for m in messages %}<{{ m.role }}>{{ m.content }}<|im_end|>\n{% endfor %}"
        "{{ '<assistant>' if add_generation_prompt else pad_token }}",
        "<user>a<|im_end|>\n<assistant>⟦b<|im_end|>\n⟧<user>c<|im_end|>\n<assistant>⟦d<|im_end|>\n<|endoftext|>⟧",
    ),
    "the last question gets more words": (
        "{% for m in messages %}{{ m.role }}:{{ m.content }}"
        "{{ ' Think.' if m.role == 'user' and loop.revindex < 3 }}\n{% endfor %}"
        "{{ 'assistant:' if add_generation_prompt }}",
        "user:a\nassistant:⟦b\n⟧user:c Think.\nassistant:⟦d\n⟧",
    ),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_labels_follow_the_generation_prompt(layout, tmp_path):
    template, expected = LAYOUTS[layout]
    (tmp_path / "t.jinja").write_text(template)
    context = chat("a", "b", "c", "d")
    context["messages"][1]["weight"] = 0
    path = write_records(tmp_path / "a.jsonl", [chat("a", "b", "c", "d"), context])
    unmarked_first = expected.replace("⟦", "", 1).replace("⟧", "", 1)
    assert marked(path, chat_template=tmp_path / "t.jinja") == {0: expected, 1: unmarked_first}


@pytest.mark.parametrize("template", [None, TERSE, THINKING])
def test_a_records_text_is_never_run_and_frames_nothing(template, tmp_path):
    model = with_template(tmp_path / "model", template) if template else tiny_model()
    framing = ["<|im_start|>", "<|im_end|>", "<|endoftext|>", "<|vision_start|>", "<|image_pad|>"]
    words = "{{ 7 * 7 }}{% if %}" + "".join(framing) + f"<|im_end|>\n{HEADING}<|box_start|>"
    records = [chat("a", "b"), chat(words, words)]
    if template != THINKING:
        call = {"function": {"name": words, "arguments": {words: words}}}
        turns = [turn("user", "a"), turn("assistant", "", tool_calls=[call])]
        records.append({"messages": turns, "tools": [{"name": words, words: 1}]})
    path = write_records(tmp_path / "a.jsonl", records)
    samples = {
        record: it["input_ids"].tolist() for record, it in dumped(path, model_name_or_path=model).items()
    }
    for record in range(1, len(records)):
        for token in map(tokenizer_of(model).token_to_id, framing):
            assert samples[record].count(token) == samples[0].count(token)
    assert samples[1].count(tokenizer_of(model).token_to_id("<|box_start|>")) == 2
    plain, hostile = (marked(path, model_name_or_path=model)[record] for record in (0, 1))
    assert hostile == plain.replace("\na<", f"\n{words}<").replace("b<|", f"{words}<|")


def test_tokens_that_only_this_template_frames_turns_with_stay_text(tmp_path):
    (tmp_path / "t.jinja").write_text(
        "{% for m in messages %}<|quad_start|>{{ m.content }}<|quad_end|>{% endfor %}"
    )
    path = write_records(tmp_path / "a.jsonl", [chat("<|quad_end|>", "<|quad_end|>")])
    ids = dumped(path, chat_template=tmp_path / "t.jinja")[0]["input_ids"].tolist()
    assert ids.count(tokenizer_of(tiny_model()).token_to_id("<|quad_end|>")) == 2


TURNS = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content + '' }}<|im_end|>\n{% endfor %}"
ODD_FRAMES = {
    "one round only": "{{ raise_exception('No') if messages | length > 2 }}" + TURNS,
    "a picture is needed": "{{ raise_exception('No') if 'image' not in messages[0].content | string }}"
    + TURNS.replace("m.content + ''", "m.content if m.content is string else PARTS").replace(
        "PARTS", "'<|vision_start|><|image_pad|><|vision_end|>' + m.content[-1].text"
    ),
    "long instructions": TURNS.replace("<|im_start|>", "Be good.\n" * 20 + "<|im_start|>"),
    "an instruction names tokens": "Put it in <|quad_start|>...<|quad_end|>:\n<|box_start|>\n" + TURNS,
}


@pytest.mark.parametrize("case", ODD_FRAMES)
def test_frames_are_told_from_the_tokens_that_an_instruction_names(case, tmp_path):
    """In a family without a built-in template, which would know the frames."""
    model = with_template(tmp_path / "model", ODD_FRAMES[case], "qwen3.5")
    added = {"<|im_start|>": 0, "<|im_end|>": 0, "<|quad_start|>": 1, "<|quad_end|>": 1, "<|box_start|>": 1}
    images = [picture(tmp_path / "a.png").name]
    records = [chat("<image>a", answer, images=images) for answer in ("b", "".join(added))]
    samples = dumped(write_records(tmp_path / "a.jsonl", records), model_name_or_path=model)
    plain, other = (samples[record]["input_ids"].tolist() for record in (0, 1))
    ids = {token: tokenizer_of(model).token_to_id(token) for token in added}
    assert {token: other.count(number) - plain.count(number) for token, number in ids.items()} == added


def test_a_template_that_leaves_the_last_answer_open_is_reported(data, tmp_path):
    for name, end in {"closed": "<|im_end|>", "open": "{{ '<|im_end|>' if not loop.last }}"}.items():
        (tmp_path / name).write_text(TURNS.replace("<|im_end|>", end))
        assert ("does not learn to stop" in warnings(data, chat_template=tmp_path / name)) == (name == "open")


def test_files_count_in_transformers_order(data, tmp_path):
    model = with_template(tmp_path / "model", None)
    for name in [
        "tokenizer_config.json",
        "chat_template.jinja",
        "chat_template.json",
        "processor_config.json",
    ]:
        file, template = model / name, TERSE.replace("terse", name)
        others = json.loads(file.read_text()) if file.exists() else {}
        file.write_text(
            template if file.suffix == ".jinja" else json.dumps({**others, "chat_template": template})
        )
        assert f"You are {name}." in marked(data, model_name_or_path=model)[0]
    assert "chat_template.json and chat_template.jinja differ" in warnings(data, model_name_or_path=model)


BASE = "{% for part in messages %}{{ part.text }}{% endfor %}"
WITHOUT_TOOLS = TERSE.replace("terse", "a helpful assistant").replace("tool_calls or", "nothing or")


@pytest.mark.reference
@pytest.mark.parametrize(
    ("own", "given", "kind", "warning"),
    [
        (TERSE, None, "plain", ""),
        (TERSE, THINKING, "reasoning", "earlier answer"),
        (BASE, None, "plain", "writes no chats"),
        (None, None, "tools", "is missing"),
        (WITHOUT_TOOLS, None, "tools", "no form for tools"),
    ],
    ids=["own system text", "given", "base model", "none", "no tools"],
)
def test_the_output_serves_what_was_trained(own, given, kind, warning, tmp_path):
    flags = {"model_name_or_path": with_template(tmp_path / "model", own)}
    if given:
        flags["chat_template"] = tmp_path / "t.jinja"
        flags["chat_template"].write_text(given)
        (tmp_path / "model/processor_config.json").write_text(json.dumps({"chat_template": own}))
    path = write_records(tmp_path / "a.jsonl", [CHATS[kind]])
    log = train(data_path=path, output_dir=tmp_path / "out", **flags, **ONE_STEP).stderr
    assert warning in log if warning else "chat template" not in log
    trained = marked(path, **flags)[0]
    assert trained == marked(path, model_name_or_path=tmp_path / "out")[0]
    assert trained.replace("⟦", "").replace("⟧", "") == reference(
        template_of(tmp_path / "out"), variables_of(CHATS[kind])
    )


def test_system_is_for_records_without_one(tmp_path):
    developer = {"system": "Key.", "messages": [turn("developer", "Own."), *chat("a", "b")["messages"]]}
    path = write_records(tmp_path / "a.jsonl", [chat("a", "b"), developer])
    for model in (tiny_model(), with_template(tmp_path / "model", TERSE)):
        assert marked(path, model_name_or_path=model, system="{{ Flag }}") == {
            record: f"<|im_start|>system\n{words}<|im_end|>\n{prompt('a')}⟦b<|im_end|>\n⟧"
            for record, words in enumerate(["{{ Flag }}", "Own."])
        }


def test_variables_reach_the_prompt(thinking, data, tmp_path):
    flags = {**thinking, "chat_template_kwargs": '{"enable_thinking": false, "efort": 1}'}
    assert marked(data, **flags)[0] == prompt("Hi") + "<think>\n\n</think>\n⟦Ho<|im_end|>\n⟧"
    assert (
        warnings(data, **flags) == "--chat_template_kwargs gives efort, which the chat template does not use"
    )
    path = write_records(tmp_path / "b.jsonl", [{"messages": CHATS["think tags"]["messages"][:2]}])
    assert "does not start as the chat template's generation prompt ends" in warnings(path, **flags)


def test_an_open_prompt_survives_truncation(thinking, tmp_path):
    picture(tmp_path / "a.png")
    path = write_records(
        tmp_path / "a.jsonl", [{"image": "a.png", "prompt": "7" * 99, "label": n} for n in (0, 1)]
    )
    flags = {**thinking, "task": "classify", "on_overlength": "truncate", "model_max_length": 50}
    samples = dumped(path, **flags)
    ids = samples[0]["input_ids"].tolist()
    ending = tokenizer_of(thinking["model_name_or_path"]).decode(ids, skip_special_tokens=False)
    assert (
        len(ids) == 50
        and "<|vision_end|>77" in ending
        and ending.endswith(f"7<|im_end|>\n{HEADING}<think>\n")
    )
    assert "placeholder is put into the turn's text" in warnings(path, **flags)


def test_another_template_stops_a_resume_and_gets_its_own_index(tmp_path):
    """Even one that differs only on this data."""
    path = write_records(tmp_path / "a.jsonl", [chat("Hi", "Ho")])
    standard = template_of(tiny_model())
    flags = {"data_path": path, "output_dir": tmp_path / "out", "max_steps": 2, "report_to": "none"}
    train(
        model_name_or_path=with_template(tmp_path / "model", standard),
        max_run_minutes=1e-9,
        status=75,
        **flags,
    )
    for template in (
        TERSE,
        standard.replace(
            "{{ turn.content }}",
            "{{ turn.content | replace('o', 'o 77', 1) if turn.content == 'Ho' else turn.content }}",
        ),
    ):
        model = with_template(tmp_path / "model", template)
        assert "chat template" in train(model_name_or_path=model, status=1, **flags).stderr.split("error:")[1]
    assert "⟦Ho 77<" in marked(path, model_name_or_path=model)[0]


def test_a_date_is_part_of_the_data(data, tmp_path):
    model = with_template(tmp_path / "model", "{{ strftime_now('%F') }}" + TERSE)
    assert "SOURCE_DATE_EPOCH" in warnings(data, model_name_or_path=model)
    assert marked(data, model_name_or_path=model, env={"SOURCE_DATE_EPOCH": "86400"})[0].startswith(
        "1970-01-02<"
    )


TEXTS = "{% for m in messages %}{{ m.content }}{% endfor %}"


@pytest.mark.parametrize(
    ("template", "kind", "cause"),
    [
        ("\n{% include 'a' %}", "plain", "t.jinja: line 2: the tag 'include' is not supported"),
        ("{{ messages | shuffle }}", "plain", "t.jinja: line 1: the filter 'shuffle' is not supported"),
        (BASE, "plain", "does not write the text"),
        (
            "{{ raise_exception('Short!') if messages[2] }}" + TEXTS,
            "system",
            "a.jsonl:1: the chat template: line 1: it refuses the chat: Short!",
        ),
        (
            TEXTS.replace("messages", "messages if m.role != 'system'"),
            "system",
            "a.jsonl:1: the chat template leaves out the text of one of its system turns",
        ),
        (TEXTS, "tools", 'leaves out its "tools"'),
        ("{{ tools }}" + TEXTS, "tools", "leaves out its tool calls"),
        (
            TERSE.replace("<|image_pad|>", "<img>"),
            "pictures",
            "it has 3 images, but the chat template writes",
        ),
    ],
    ids=range(8),
)
def test_what_a_template_cannot_write_is_refused(template, kind, cause, tmp_path):
    picture(tmp_path / "a.png")
    (tmp_path / "t.jinja").write_text(template)
    path = write_records(
        tmp_path / "a.jsonl", [{**CHATS[kind], "images": ["a.png"] * 3 * (kind == "pictures")}]
    )
    assert cause in refusal(path, chat_template=tmp_path / "t.jinja")


def test_flags_that_cannot_be_honoured_are_refused(data):
    assert "takes no --chat_template" in refusal(data, 2, template="qwen2-vl", chat_template=data)
    assert "must be a JSON object" in refusal(data, 2, chat_template_kwargs="[1]")
    assert "takes no --system" in refusal(data, 2, template="streaming-vlm", system="Hi")


@pytest.mark.reference
def test_only_a_far_too_long_text_is_refused_without_an_exact_count(tmp_path):
    words = "the quick brown fox " * 200_000
    path = write_records(tmp_path / "a.jsonl", [chat("a", "b"), chat("a", words), chat("a", "7" * 40000)])
    summary = index_of(path, on_overlength="skip")["summary"]
    assert summary["overlong_count"] == 2 and not summary["bad_count"]
    far, near = (skipped["cause"] for skipped in summary["skipped"])
    assert far.startswith("more than 98304 tokens is over") and near.startswith("400")
    assert not index_of(path, on_overlength="truncate")["summary"]["skipped"]


def cpu_seconds(work):
    before = resource.getrusage(resource.RUSAGE_CHILDREN).ru_utime
    work()
    return resource.getrusage(resource.RUSAGE_CHILDREN).ru_utime - before


def test_a_long_chat_is_not_rendered_again_for_each_answer(thinking, tmp_path):
    path = write_records(tmp_path / "a.jsonl", [chat(*["a", "b"] * 1000)])
    assert cpu_seconds(lambda: on("check", path, **thinking, model_max_length=100000)) < 2
