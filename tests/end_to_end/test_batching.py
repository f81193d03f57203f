"""The generator's scheduler: no answer depends on what runs beside it, or on how small the KV cache is."""

import json
import re

import pytest
from support.data import chat, picture, write_records
from support.inspecting import tiny_model
from support.programs import train

COPIES = 3
LIMITS = [1, 15, 16, 17, 40, 5, 33]  # of the answers, around a page's 16 tokens


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """Prompts whose lengths fall on every place of a page, a third of them with a picture."""
    folder = tmp_path_factory.mktemp("data")
    picture(folder / "a.png", (84, 56))
    records = [
        chat("<image>" * (i % 3 == 0) + "7" * (i + 1), images=["a.png"] * (i % 3 == 0))
        | {"max_new_tokens": limit}
        for i, limit in enumerate(LIMITS * 3)
    ]
    return write_records(folder / "prompts.jsonl", records)


def predict(family, data, **flags):
    sampling = dict(
        do_sample=True, top_p=0.9, repetition_penalty=1.2, num_return_sequences=COPIES, logprobs=True
    )
    done = train(
        "predict",
        model_name_or_path=tiny_model(family),
        data_path=data,
        max_new_tokens=40,
        **sampling | flags,
    )
    return [json.loads(line) for line in done.stdout.splitlines()], done.stderr


@pytest.mark.parametrize("family", ["qwen3-vl", "qwen3.5"])
def test_answers_do_not_depend_on_the_batch(family, data):
    alone, said = predict(family, data, max_num_seqs=1)
    assert "for 1 answer at once" in said
    assert [len(line["token_ids"]) for line in alone if line["finish"] == "length"] == [
        LIMITS[line["record"] % len(LIMITS)] for line in alone if line["finish"] == "length"
    ]
    assert len({tuple(line["token_ids"]) for line in alone if line["record"] == 4}) == COPIES
    # With the least cache, a prompt's answers start one by one, and the prompt is computed again for each.
    for flags in (
        {},
        {"max_num_seqs": 7, "pack_tokens": 128},
        {"kv_cache_tokens": 400},
        {"kv_cache_tokens": 1},
    ):
        lines, _ = predict(family, data, **flags)
        assert [line["token_ids"] for line in lines] == [line["token_ids"] for line in alone], flags
        for line, expected in zip(lines, alone, strict=True):
            assert line["logprobs"] == pytest.approx(expected["logprobs"], abs=1e-4)


def test_the_answers_to_a_prompt_share_its_tower_pass(data):
    def pictures_cut(**flags):
        return int(
            re.search(r"^patches \d+ +(\d+)", predict("qwen2-vl", data, profile=True, **flags)[1], re.M)[1]
        )

    assert (pictures_cut(), pictures_cut(max_num_seqs=1)) == (len(LIMITS), COPIES * len(LIMITS))


def test_the_cache_shrinks_to_the_memory_that_there_is(data):
    def answers_at_once(**flags):
        flags = dict(model_name_or_path=tiny_model("qwen2-vl"), data_path=data, max_new_tokens=20000, **flags)
        return int(re.search(r"for (\d+) answers? at once", train("predict", **flags).stderr)[1])

    assert answers_at_once() == 3 * len(LIMITS)
    assert 1 <= answers_at_once(memory_limit_gib=0.1) < 3 * len(LIMITS)
    assert answers_at_once(kv_cache_tokens=1 << 30) == 3 * len(LIMITS)


def test_a_refusal_names_a_length_of_answers_that_fits(data):
    flags = dict(model_name_or_path=tiny_model("qwen2-vl"), data_path=data, memory_limit_gib=0.05)
    said = train("predict", **flags, max_new_tokens=1 << 17, status=1).stderr
    train("predict", **flags, max_new_tokens=re.search(r"answers of at most (\d+) tokens", said)[1])
