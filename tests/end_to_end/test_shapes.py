"""Records as other tools publish them give the sample of the same chat in "messages", or a clear error."""

import base64
import json
import re
import shlex

import pytest
from support.data import chat, picture, write_records
from support.inspecting import assert_all_equal, dumped, index_of, on, refusal, shown, tiny_model
from support.programs import PREP, run, train


def user(content, **more):
    return {"role": "user", "content": content, **more}


def assistant(content, **more):
    return {"role": "assistant", "content": content, **more}


def call(name, **more):
    return {"role": "tool_call", "content": json.dumps({"name": name, "arguments": {"x": 1}}), **more}


@pytest.fixture
def folder(tmp_path):
    picture(tmp_path / "a.png")
    picture(tmp_path / "b.jpg", (84, 56), "blue")
    return tmp_path


def assert_groups_agree(folder, groups, **flags):
    """In one run: each group's records give one sample, and no other group's."""
    samples = dumped(write_records(folder / "a.jsonl", [r for group in groups for r in group]), **flags)
    numbers, firsts = iter(sorted(samples)), set()
    for group in groups:
        found = [samples[next(numbers)] for _ in group]
        assert_all_equal(found)
        firsts.add(found[0]["input_ids"].tobytes() + found[0]["labels"].tobytes())
    assert len(firsts) == len(groups)


def test_every_shape(folder):
    png, jpeg = (base64.b64encode((folder / name).read_bytes()).decode() for name in ("a.png", "b.jpg"))
    text, part = {"type": "text", "text": "Who?"}, {"type": "image"}
    pairs = [{"user": "Who?", "assistant": "A cat."}, {"user": "Sure?", "assistant": "Yes."}]
    one_picture = [
        chat("<image>Who?", "A cat.", images=["a.png"]),
        chat("Who?", "A cat.", image="a.png"),
        chat("<img>a.png</img>Who?", "A cat."),
        chat("<|vision_start|>a.png<|vision_end|>Who?", "A cat."),
        chat("<|vision_start|><|image_pad|><|vision_end|>Who?", "A cat.", image="a.png"),
        chat([{**part, "image": "a.png"}, text], "A cat.", images=["a.png"]),
        chat([{**part, "base64": png}, text], "A cat."),
        chat("Who?", "A cat.", images=[{"bytes": png, "path": None}]),
        {"messages": json.dumps([user("Who?"), assistant("A cat.")]), "images": '["a.png"]'},
        {"conversations": {"from": ["human", "gpt"], "value": ["Who?", "A cat."]}, "image": png},
        {"messages": [user("Who?")], "answer": "A cat.", "image": "a.png"},
        {"conversations": [{"from": "Human", "value": "Who?"}], "answer": "A cat.", "image": "a.png"},
        {"images": ["a.png"], "texts": pairs[:1], "relevance_min": 5},
        {"images": ["a.png"], "prompt": [user([part, text])], "completion": [assistant("A cat.")]},
        {"image": "a.png", "prompt": "Who?", "completion": "A cat.", "label": True},
        {"images": ["a.png"], "query": "<image>Who?", "response": "A cat.", "history": []},
        {"images": ["a.png"], "instruction": "Who?", "input": "", "output": "A cat."},
        {"image": "a.png", "question": "Who?", "answer": "A cat.", "rejected": None, "audios": []},
        {"image": "a.png", "question": "Who?", "answer": ["A cat.", "Cat"]},
        {"image": "a.png", "question": "Who?", "answers": [{"answer": "A cat."}]},
        json.dumps({"image": "a.png", "question": "Who?", "answer": "A cat.", "title": "\ud83d \\ud83d"}),
    ]
    two_turns = [
        chat("<image><image>Who?", "A cat.", "Sure?", "Yes.", images=["a.png", "b.jpg"], system="Be brief."),
        {"texts": pairs, "images": [png, jpeg], "system": "Be brief."},
        {
            "conversation": [{"human": pair["user"], "assistant": pair["assistant"]} for pair in pairs],
            "images": ["a.png", "b.jpg"],
            "system": "Be brief.",
        },
        {
            "history": [["Who?", "A cat."]],
            "query": "Sure?",
            "response": "Yes.",
            "images": ["a.png", "b.jpg"],
            "system": "Be brief.",
        },
    ]
    context = [user("1?"), assistant("One.")]
    last = [user("2?"), assistant("Two.")]
    untrained_first = [
        *(
            {"messages": [context[0], {**context[1], **flag}, *last]}
            for flag in ({"weight": 0}, {"loss": False}, {"loss_scale": 0.0}, {"train": False})
        ),
        {"prompt": [*context, last[0]], "completion": last[1:]},
    ]
    calls = [{"name": name, "arguments": {"x": 1}} for name in "fg"]
    tool_turns = [
        {"messages": [user("Go."), assistant("So.", tool_calls=calls)]},
        {"messages": [user("Go."), assistant("So."), call("f"), call("g")]},
    ]
    untrained_calls = [
        {"messages": [user("Go."), assistant(None, tool_calls=calls, weight=0), *last]},
        {"messages": [user("Go."), call("f", loss=False), call("g"), *last]},
    ]
    developer = {"role": "developer", "content": "A"}
    assert_groups_agree(
        folder,
        [
            one_picture,
            two_turns,
            untrained_first,
            [{"messages": context + last}, chat("1?", "One.", "2?", "Two.", answer="2")],
            tool_turns,
            untrained_calls,
            [chat("Add\n1 2", "3"), {"instruction": "Add", "input": "1 2", "output": 3}],
            [{"messages": [developer, *last], "system": "B"}, {"messages": last, "system": "A"}],
            [chat("<image>", "Cat", image="a.png"), {"image": "a.png", "answer": "Cat", "id": "x"}],
        ],
    )


def test_tags_that_name_no_picture_stay_text(folder):
    prompt = "Is <img>this</img> or <img src='a.png'> HTML?"
    assert prompt in shown(write_records(folder / "a.jsonl", [chat(prompt, "No.")]))


def test_columns_and_the_default_prompt(folder):
    columns = dict(q="question", question="answer", p1="images", p2="images", rejected=None)
    group = [
        chat("<image><image>Say.", "Two.", images=["a.png", "b.jpg"]),
        {"p2": "b.jpg", "p1": "a.png", "question": "Two.", "q": "Say.", "rejected": "One."},
        {"p1": ["a.png", "b.jpg"], "question": "Two.", "source": "web"},
    ]
    assert_groups_agree(folder, [group], columns=json.dumps(columns), default_prompt="Say.")
    path = write_records(folder / "b.jsonl", [chat("Hi", "Ho")])
    assert (
        'renames "question", which no record has' in on("check", path, columns='{"question": "query"}').stderr
    )
    assert "no meaning here" in refusal(path, 2, columns='{"text": "anwser"}')
    assert "must be a JSON object" in refusal(path, 2, columns="text=answer")


@pytest.mark.parametrize(
    "record, fields, prompt",
    [
        ({"image": "a.png", "text": "A cat."}, '"image" (text), "text" (text)', "Describe this."),
        ({"n": 1, "pic": "a.png", "it's": "Who?", "b": "A cat."}, '"n" (a number), "pic" (text)', "Who?"),
        ({"image": "a.png", "url": "a", "caption": "A cat."}, '"url" (text)', "Describe this."),
        ({"solution": "A cat.", "problem": "Who?", "image": "a.png"}, '"solution" (text)', "Who?"),
        ({"image": "a.png", "problem": "Who?", "answer": "A cat."}, '"problem" (text)', "Who?"),
        ({"img": "a.png", "question": "Who?", "answer": "A cat."}, '"img" (text)', "Who?"),
        ({"dialog": [user("Who?"), assistant("A cat.")], "img": "a.png"}, '"dialog" (a list)', "Who?"),
        (chat("<image>Who?", "A cat.", photo="a.png"), '"photo" (text)', "Who?"),
    ],
)
def test_the_proposed_flags_work(folder, record, fields, prompt):
    path = write_records(folder / "a.jsonl", [record])
    error = refusal(path)
    assert fields in error
    flags = shlex.split(re.search("; try (.*?);", error)[1])
    text = run(PREP, "show", *flags, model_name_or_path=tiny_model(), data_path=path).stdout
    assert f"<|vision_end|>{prompt}<|im_end|>\n<|im_start|>assistant\n⟦A cat.<|im_end|>" in text


def test_fields_that_change_the_meaning_are_refused(folder):
    hi = [user("Hi")]
    cases = [
        (chat("Hi", "Ho", rejected_response="Bah"), '"rejected_response" belongs to a preference pair'),
        (chat("Hi", "Ho", rejected_images=["a.png"]), '"rejected_images" belongs'),
        ({"prompt": hi, "chosen": [assistant("Ho")], "rejected": [assistant("Bah")]}, '"rejected" belongs'),
        ({"prompt": "Hi", "completion": "Bah", "label": False}, '"label" is false'),
        (chat("Hi", "Bah", kto_tag=False), '"kto_tag" is false'),
        ({"query": "Hi", "response": "Bah", "loss": False}, '"loss" is false'),
        ({"question": "Hi", "choices": '["Ho", "Hey"]', "answer": "1"}, 'is a number beside "choices"'),
        (chat("<audio>", "Ho", audios=["a.wav"]), '"audios" holds sound'),
        ({"messages": [*hi, assistant("Ho", loss_scale=2)]}, '"loss_scale" must be 0 or 1'),
        ({"messages": [*hi, assistant("Ho"), call("f", loss=False)]}, "only one of them is to be trained"),
        (chat([{"type": "image", "image": "a.png"}], "Ho", images=["b.jpg"]), "names another file"),
        ({"question": "Hi", "answer": {"a": 1}}, '"answer" must be text, a number, or a list of those'),
        ({"question": 1, "answer": "Ho"}, '"question" must be text or a list of messages, but is a number'),
        ({"messages": str(hi)}, "text that is no JSON list"),
        ({"question": "Hi", "answers": str(["Ho", "Hey"])}, '"answers" is a list as Python prints it'),
        ({"question": "Hi", "choices": ["Ho", "Hey"], "answer": 1}, 'is a number beside "choices"'),
        (chat("Where?", "<bbox>", objects=[{"bbox": [1, 2]}]), '"objects" cannot fill the <bbox>'),
        (chat("Hi", "Ho", system=["Be brief."]), '"system" must be text'),
    ]
    path = write_records(folder / "a.jsonl", [record for record, _ in cases])
    lines = on("check", path, status=1).stdout.splitlines()
    for number, (_, cause) in enumerate(cases):
        assert lines[number].startswith(f"{path}:{number + 1}: ") and cause in lines[number]


def test_a_pair_of_texts_may_be_marked_as_context(folder):
    texts = [{"user": "Hi", "assistant": "Bah", "loss": False}, {"user": "Well?", "assistant": "Ho"}]
    text = shown(write_records(folder / "a.jsonl", [{"texts": texts}]))
    assert "Bah" in text and "⟦Bah" not in text and "⟦Ho" in text


def test_unused_fields_are_counted(folder):
    records = [
        chat("Hi", "Ho", id=1, source="web", note=None, tags=[]),
        {"messages": [user("Hi"), assistant("Ho", score=3)], "source": "book"},
    ]
    path = write_records(folder / "a.jsonl", records)
    line = "unused fields: source (2 records), a turn's score (1 record)\n"
    assert line in on("check", path).stderr
    assert (
        line
        in train(model_name_or_path=tiny_model(), data_path=path, output_dir=folder / "o", max_steps=1).stderr
    )


def test_max_samples_takes_the_first(folder):
    for name in "abc":
        write_records(folder / f"{name}.jsonl", [chat(name, "1"), chat(name, "2")])
    (folder / "c.jsonl").write_text("[cut")
    index = index_of(folder / "*.jsonl", max_samples=3, eval_path=folder / "a.jsonl")
    assert (index["train"], index["eval"]) == ([0, 1, 2], [3, 4])
