"""The tokenizers give the ids of the `tokenizers` and `sentencepiece` libraries."""

import io
import json
import random
import subprocess
import unicodedata

import pytest
import sentencepiece
import tokenizers
from support.checkpoints import CORPUS, SPECIAL_TOKENS, bare_tokenizer, real_vocabulary
from support.programs import ROOT, tool
from tokenizers.pre_tokenizers import ByteLevel, Digits, Sequence, Split

SCRIPTS = [
    *[(0x21, 0x7F), (0xA1, 0x250), (0x300, 0x350), (0x370, 0x530), (0x5D0, 0x5EB), (0x620, 0x670)],
    *[(0x900, 0x980), (0xE01, 0xE5C), (0x1100, 0x1200), (0x1E00, 0x2000), (0x2100, 0x2800), (0x3041, 0x3100)],
    *[(0x4E00, 0x6000), (0xAC00, 0xD7A4), (0xF900, 0xFA6E), (0xFF01, 0xFFA0), (0x1F300, 0x1F650)],
]
SPACES = [
    *" \t\n\r\v\f\x00\x1c\x85\xa0\u1680\u180e\u2003\u200b\u2028\u2029\u202f\u3000\ufeff",
    "\r\n",
    "  ",
    " \n ",
]
ODDITIES = [
    *[
        "'s",
        "'S",
        "'ſ",
        "'LL",
        "’ve",
        "👩‍👩‍👧‍👦",
        "🇸🇪",
        "👍🏽",
        "1️⃣",
        "e\u0301\u0323",
        "\u212b",
        "\ud6fc\u11a7\u11a7",
        "한",
        "3.14159",
        "²½",
    ],
    *[
        "<|im_end|>",
        "<|im_",
        "<|box_start|>(1,2)",
        "<s>",
        "</s>",
        "▁",
        "▁▁a",
        "=" * 300,
        " " * 200,
        "ab" * 150,
    ],
]
NUMBERS = ["Steps:\n\n1. Pay  12.50 for x2y", "in 2024, 1234567 ²½ ٣٤ Ⅷ 一二", "7", " 7  "]


def mixed_texts(count):
    """Code, prose, and runs of each script, some of them decomposed, between odd white space."""
    draw = random.Random(1)
    prose = CORPUS + "".join(path.read_text() for path in sorted((ROOT / "shared/base").glob("*.c")))

    def run():
        kind = draw.random()
        if kind < 0.2:
            start = draw.randrange(len(prose))
            return prose[start : start + draw.randrange(120)]
        if kind < 0.6:
            script = draw.choice(SCRIPTS)
            text = "".join(chr(draw.randrange(*script)) for _ in range(draw.randrange(1, 12)))
            return unicodedata.normalize("NFD", text) if kind < 0.3 else text
        return draw.choice(SPACES if kind < 0.92 else ODDITIES)

    return ["", *SPACES, *ODDITIES] + [
        "".join(run() for _ in range(draw.randrange(60))) for _ in range(count)
    ]


def ask(folder, requests):
    """The tool's answers; the last has the size and the hash."""
    line = [tool("shared/model_files"), "tokenize", "--model_name_or_path", folder]
    done = subprocess.run(line, input=json.dumps(requests).encode(), stdout=subprocess.PIPE, check=True)
    return [json.loads(answer) for answer in done.stdout.splitlines()]


def assert_same_ids(folder, reference, texts, **options):
    answers = ask(folder, [{"text": text, **options} for text in texts])
    assert len(answers) == len(texts) + 1
    for text, answer in zip(texts, answers, strict=False):
        ids = reference.encode(text).ids
        assert answer["ids"] == ids, repr(text)
        assert answer["text"] == reference.decode(ids, skip_special_tokens=False)


@pytest.mark.reference
def test_the_real_vocabulary_on_over_a_megabyte(tmp_path):
    reference = real_vocabulary()
    assert reference.encode("<|im_start|>system\nHello").ids == [151644, 8948, 198, 9707]
    reference.save(str(tmp_path / "tokenizer.json"), pretty=False)
    texts = mixed_texts(2000)
    assert sum(len(text.encode()) for text in texts) > 1 << 20
    assert_same_ids(tmp_path, reference, texts)


@pytest.fixture
def small(tmp_path):
    """A tokenizer with every kind of added token, saved in tmp_path."""
    tokenizer = bare_tokenizer(tokenizers.models.BPE())
    alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=900, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator(mixed_texts(30), trainer)
    tokenizer.add_special_tokens(SPECIAL_TOKENS)
    added = tokenizers.AddedToken
    tokenizer.add_tokens([added("<|im_end|>!", normalized=False), added("<中é>", normalized=True)])
    tokenizer.add_tokens(
        [added("<l>", lstrip=True, normalized=False), added("<r>", rstrip=True, normalized=False)]
    )
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    return tokenizer


def test_added_tokens_match_as_in_the_library(tmp_path, small):
    texts = [
        "a<|im_end|>!<|im_end|>?",
        "<中e\u0301> <中é>",
        "a \u3000<l> b <r>\n\u2003c",
        "<r> <l>",
        "<|im_end|>\u0338",
    ]
    assert_same_ids(tmp_path, small, texts + mixed_texts(60))


def test_byte_level_with_its_own_pattern(tmp_path):
    """As the library's ByteLevelBPETokenizer trains it."""
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(mixed_texts(30), 900, special_tokens=SPECIAL_TOKENS, show_progress=False)
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    assert_same_ids(tmp_path, tokenizer, mixed_texts(60))


def trained(*steps, cuts, **model):
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(**model))
    tokenizer.pre_tokenizer, tokenizer.decoder = (
        ByteLevel(False, use_regex=False),
        tokenizers.decoders.ByteLevel(),
    )
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=1200, initial_alphabet=ByteLevel.alphabet(), show_progress=False
    )
    # Learnt from uncut text, the merges cross every place where a step cuts.
    tokenizer.train_from_iterator([*mixed_texts(30), *NUMBERS * 50], trainer)
    tokenizer.pre_tokenizer = Sequence([*steps, ByteLevel(False, use_regex=cuts)])
    return tokenizer


@pytest.mark.parametrize(
    "steps, cuts",
    [
        ([Digits(individual_digits=True)], True),
        ([Digits(individual_digits=False)], False),
        ([Split(tokenizers.Regex(r"\p{L}+|\s+$"), "isolated"), Digits(individual_digits=True)], True),
        ([], False),
    ],
)
def test_each_step_cuts_what_the_one_before_left(tmp_path, steps, cuts):
    tokenizer = trained(*steps, cuts=cuts)
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    assert_same_ids(tmp_path, tokenizer, NUMBERS + mixed_texts(60))


def test_a_word_that_is_a_token_ignores_the_merges(tmp_path):
    """As in Llama 3, whose merges do not reach all of its tokens."""
    words = Split(tokenizers.Regex(r"[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}|\s+(?!\S)|\s+"), "isolated")
    content = json.loads(trained(words, cuts=False).to_str())
    content["model"]["vocab"]["Ġunreached"] = 1200
    hashes = set()
    for ignores in [False, True]:
        content["model"]["ignore_merges"] = ignores
        (tmp_path / "tokenizer.json").write_text(json.dumps(content))
        reference = tokenizers.Tokenizer.from_str(json.dumps(content))
        assert (reference.encode(" unreached").ids == [1200]) == ignores
        assert_same_ids(tmp_path, reference, [" unreached unreachedness", *NUMBERS, *mixed_texts(30)])
        hashes.add(ask(tmp_path, [])[-1]["hash"])
    assert len(hashes) == 2


@pytest.mark.reference
@pytest.mark.parametrize("name", ["Qwen2Tokenizer", "Qwen3_5Tokenizer", "GPT2Tokenizer"])
@pytest.mark.parametrize("listed", [False, True])
def test_vocabulary_and_merges_in_files_of_their_own(tmp_path, name, listed):
    from transformers import AutoTokenizer

    content = json.loads(trained(cuts=True).to_str())["model"]
    size = len(content["vocab"])
    added = {"<|done|>": size + 1, "<é>": size + 2}
    settings = {"tokenizer_class": name, "eos_token": "<|done|>"}
    if listed:
        ids = {"<|endoftext|>": size, **added}
        settings["added_tokens_decoder"] = {i: {"content": t, "normalized": False} for t, i in ids.items()}
    files = {
        "vocab.json": {**content["vocab"], "<|endoftext|>": size},
        "added_tokens.json": added,
        "special_tokens_map.json": {"unk_token": {"content": "<|endoftext|>", "normalized": False}},
        "tokenizer_config.json": settings,
    }
    for file, value in files.items():
        (tmp_path / file).write_text(json.dumps(value))
    (tmp_path / "merges.txt").write_text("\n".join(["#version: 0.2", *map(" ".join, content["merges"]), ""]))
    paths = dict(vocab=str(tmp_path / "vocab.json"), merges=str(tmp_path / "merges.txt"))
    told = paths if name == "Qwen3_5Tokenizer" else {}  # that class does not look for the files itself
    reference = AutoTokenizer.from_pretrained(tmp_path, **told).backend_tokenizer
    texts = ["a<|endoftext|><|done|> <é> <e\u0301>", *NUMBERS, *mixed_texts(40)]
    for text, answer in zip(texts, ask(tmp_path, [{"text": text} for text in texts]), strict=False):
        assert answer["ids"] == reference.encode(text).ids, repr(text)


def test_a_vocabulary_without_every_byte(tmp_path):
    tokenizer = bare_tokenizer(tokenizers.models.BPE())
    tokenizer.train_from_iterator([CORPUS], tokenizers.trainers.BpeTrainer(show_progress=False))
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    assert_same_ids(tmp_path, tokenizer, [CORPUS, CORPUS[::-1]])


@pytest.mark.timeout(60)
def test_a_long_pile_of_accents_is_no_stall(tmp_path, small):
    assert_same_ids(tmp_path, small, ["a" + "\u0301\u0323\u0302" * 50000])


def test_tokens_that_are_not_honoured_stay_text(tmp_path, small):
    text, end = "a <|im_end|> b<|box_start|>", small.token_to_id("<|im_end|>")
    some, none, _ = ask(tmp_path, [{"text": text, "except": [end]}, {"text": text, "none": True}])
    box = small.token_to_id("<|box_start|>")
    small.encode_special_tokens = True
    assert some["ids"] == small.encode("a <|im_end|> b").ids + [box]
    assert none["ids"] == small.encode(text).ids


def test_broken_characters_decode_as_in_the_library(tmp_path, small):
    draw = random.Random(2)
    runs = [[draw.randrange(94, 256) for _ in range(12)] for _ in range(400)]
    for ids, answer in zip(runs, ask(tmp_path, [{"ids": ids} for ids in runs]), strict=False):
        assert answer["text"] == small.decode(ids)


def test_the_hash_follows_content_and_not_formatting(tmp_path, small):
    before = ask(tmp_path, [])[-1]
    assert before["size"] == small.get_vocab_size()
    content = json.loads(small.to_str())
    content["model"]["merges"] = [" ".join(pair) for pair in content["model"]["merges"]]
    (tmp_path / "tokenizer.json").write_text(json.dumps(content, sort_keys=True))
    assert ask(tmp_path, [{"add": "<|im_end|>"}])[-1] == before

    _, encoded, after = ask(tmp_path, [{"add": "<new>"}, {"text": "a<new>"}])
    small.add_special_tokens(["<new>"])
    assert encoded["ids"] == small.encode("a<new>").ids
    assert after["hash"] != before["hash"]
    listed = {str(before["size"]): {"content": "<new>", "special": True}}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"added_tokens_decoder": listed}))
    assert ask(tmp_path, [])[-1] == after


@pytest.mark.parametrize("squeezes", [False, True])
def test_sentencepiece(tmp_path, squeezes):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(mixed_texts(40)),
        model_writer=model,
        model_type="bpe",
        vocab_size=2500,
        character_coverage=0.98,
        byte_fallback=True,
        split_digits=True,
        allow_whitespace_only_pieces=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=squeezes,
        num_threads=1,
        minloglevel=2,
    )
    (tmp_path / "tokenizer.model").write_bytes(model.getvalue())
    reference = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
    texts = ["AI: ", "\nHuman: ", *mixed_texts(300)]
    *answers, facts = ask(tmp_path, [{"text": text, "none": True} for text in texts])
    assert facts["size"] == reference.vocab_size()
    assert [answer["ids"] for answer in answers] == reference.encode(texts, num_threads=1)
    assert [answer["text"] for answer in answers[:2]] == reference.decode(reference.encode(texts[:2]))
    assert ask(tmp_path, [{"text": "a</s>"}])[0]["ids"] == [*reference.encode("a"), reference.eos_id()]
