"""Each score against an outside implementation, on seeded random text."""

import json
import random
import subprocess

import pytest
from support.installed import benchmark_script
from support.programs import tool

WORDS = [
    *["the", "The", "cat", "CAT", "sat", "a", "mat.", "it's", "42", "3.5%", "x_y", "(ok)", "\0"],
    *["кошка", "КОШКА", "Ёж", "οδός", "ΟΔΌΣ", "Σ", "ΑΣ'Α", "İstanbul", "Straße", "café", "cafe\u0301"],
    *["猫", "猫坐在垫子上", "ねこ。", "고양이", "قطة", "बिल्ली", "แมว", "𠮷", "😀", "\ufffd"],
]
GAPS = [" "] * 8 + ["", "  ", "\n", "\t", " \n", "\u3000", "\xa0", "\x1c", "\u2028", "\u200b"]


def scored(name, cases):
    """The score of each (answer, references), and of all."""
    done = subprocess.run(
        [tool("train/scores"), name], input=json.dumps(cases), capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    *each, overall = json.loads(done.stdout)
    return each, overall


def assert_means(name, cases, expected):
    each, overall = scored(name, cases)
    assert [
        case for case, a, b in zip(cases, each, expected, strict=True) if a != pytest.approx(b, abs=1e-12)
    ] == []
    assert overall == pytest.approx(sum(expected) / len(expected), abs=1e-12)
    assert 0.05 < overall < 0.95


def text_cases(words=WORDS, gaps=GAPS, count=600):
    """An answer and up to three references are variants of one sentence, which may be empty."""
    draw = random.Random(1)

    def piece():
        return draw.choice(gaps) + draw.choice(words)

    def variant(pieces):
        rate = draw.choice([0, 0, 0.2, 0.5])
        changed = [
            draw.choice(["", piece(), p + piece(), p.upper()]) if draw.random() < rate else p for p in pieces
        ]
        return "" if draw.random() < 0.05 else "".join(changed) + draw.choice(gaps)

    sentences = [[piece() for _ in range(draw.randrange(9))] for _ in range(count)]
    return [(variant(pieces), [variant(pieces) for _ in range(draw.randint(1, 3))]) for pieces in sentences]


def best(rule, cases):
    return [max(float(rule(answer, reference)) for reference in references) for answer, references in cases]


def test_exact_match():
    cases = text_cases()
    assert_means(
        "exact_match", cases, best(lambda answer, reference: answer.strip() == reference.strip(), cases)
    )


@pytest.mark.parametrize("name", ["cer", "wer"])
def test_error_rates_equal_jiwers(name):
    import jiwer

    rate, cases = getattr(jiwer, name), text_cases()
    answers = [answer for answer, _ in cases]
    nearest = [min(references, key=lambda reference: rate(reference, answer)) for answer, references in cases]
    each, overall = scored(name, cases)
    assert each == pytest.approx(list(map(rate, nearest, answers)), abs=1e-12)
    assert overall == pytest.approx(rate(nearest, answers), abs=1e-12)
    assert min(each) == 0 and max(each) > 1


def test_anls_equals_the_anls_star_package():
    from anls_star import anls_score

    cases = [*text_cases(count=300), ("ab", ["ax"])]
    assert_means("anls", cases, [anls_score(tuple(references), answer) for answer, references in cases])


@pytest.mark.reference
def test_rouge_l_equals_rouge_score():
    import regex
    from rouge_score.rouge_scorer import RougeScorer

    class AnyScript:
        def tokenize(self, text):
            unspaced = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}]"
            return regex.findall(rf"(?V1){unspaced}|[[\p{{L}}\p{{M}}\p{{N}}]--{unspaced}]+", text.lower())

    in_ascii = text_cases([word for word in WORDS if word.isascii()])
    for cases, tokenizer in [(in_ascii, None), (text_cases(), AnyScript())]:
        scorer = RougeScorer(["rougeL"], tokenizer=tokenizer)
        expected = [scorer.score_multi(references, answer)["rougeL"].fmeasure for answer, references in cases]
        assert_means("rouge_l", cases, expected)


def test_relaxed_accuracy_equals_lmms_evals_chartqa():
    rule = benchmark_script("chartqa/utils.py").relaxed_correctness
    draw = random.Random(2)
    forms = ["{:.2f}", "{:.0f}", "{:+.1f} ", "{:.1%}", "{:.2E}", "{:,.0f}", "${:.0f}", "{:.0f} %", "0x{:.0f}"]
    digits = [
        str.maketrans("0123456789", row)
        for row in ["0123456789"] * 4 + ["٠١٢٣٤٥٦٧٨٩", "０１２３４５６７８９"]
    ]

    def written(value):
        return draw.choice(forms).format(value * draw.uniform(0.95, 1.05)).translate(draw.choice(digits))

    values = [draw.choice([0, 1, -1, 1]) * 10 ** draw.uniform(-1, 4) for _ in range(600)]
    cases = [*text_cases(), *((written(value), [written(value), written(value)]) for value in values)]
    cases += [("105", ["100"]), ("105.01", ["100"]), ("0.0", ["0"]), ("%", ["%"]), (".", ["1"])]
    assert_means("relaxed_accuracy", cases, best(lambda *texts: rule(*map(str.strip, texts)), cases))


def test_json_match_equals_pythons_parser():
    draw = random.Random(3)

    def value(depth):
        leaves = [None, 2, 2.0, 2.5, "2", "", 2**60, 2**60 + 1, draw.choice(WORDS)]
        if depth == 0 or draw.random() < 0.2:
            return draw.choice(leaves)
        items = {key: value(depth - 1) for key in draw.sample(["a", "b", "名前"], draw.randrange(4))}
        return draw.choice([items, list(items.values())])

    def written(content):
        style = {option: draw.random() < 0.5 for option in ["sort_keys", "ensure_ascii"]}
        return json.dumps(content, indent=draw.choice([None, 2]), **style)

    def is_same(answer, reference):
        try:
            return json.loads(answer) == json.loads(reference)
        except ValueError:
            return False

    cases = []
    for content in (value(2) for _ in range(600)):
        answer = written(content)
        damaged = [answer[:-1], "", written(value(2)), answer.replace("2.0", "2"), answer.replace("77", "76")]
        cases.append((draw.choice([answer, answer, *damaged]), [written(value(2)), written(content)]))
    expected = best(is_same, cases)
    assert_means("json_match", cases, expected)
    fenced = [(f"Here it is:\n```json\n{answer}\n```", references) for answer, references in cases]
    assert_means("json_match", fenced, expected)
    assert scored("json_match", [("true", ["1"]), ("[" * 5000, ["[]"])])[0] == [0, 0]


BOX_FORMS = [
    "<|object_ref_start|>bus 66<|object_ref_end|><|box_start|>({},{}),({},{})<|box_end|>",
    '```json\n[\n\t{{"bbox_2d": [{}, {}, {}, {}], "label": "7"}}\n]\n```',
    '{{"label": "猫 3", "bbox_2d": [{}, {}, {}, {}]}}',
    "<loc_{}><loc_{}><loc_{}><loc_{}>",
    "Car 2 ({}, {}, {}, {}), 5 m away.",
    "[[{},{}],[{},{}]]",
    '{{"x1": {}, "y1": {}, "x2": {}, "y2": {}}}',
    "{} {} {} {}",
]
POINT_FORMS = [
    "pyautogui.click(x={}, y={})",
    '[{{"point_2d": [{}, {}], "label": "2nd tab"}}]',
    "<|box_start|>({},{})<|box_end|>",
    '<points x1="{}" y1="{}" alt="кнопка">кнопка</points>',
]


def random_boxes(draw, count):
    scale = draw.choice([1, 1, 1 / 64])
    corners = [[draw.randint(-2, 12), draw.randint(0, 12)] for _ in range(count)]
    return [[n * scale for n in (x, y, x + draw.randint(1, 20), y + draw.randint(1, 20))] for x, y in corners]


@pytest.mark.reference
def test_iou_equals_torchvisions():
    import torch
    from torchvision.ops import box_iou

    draw, cases, expected = random.Random(4), [("", ["[0, 0, 5, 5]"]), ("не знаю", ["[0, 0, 5, 5]"])], [0, 0]
    for _ in range(400):
        boxes = random_boxes(draw, draw.randint(2, 4))
        answer, *references = (draw.choice(BOX_FORMS).format(*box) for box in boxes)
        cases.append((answer, references))
        corners = torch.tensor(boxes, dtype=torch.float64)
        expected.append(box_iou(corners[:1], corners[1:]).max().item())
    assert_means("iou", cases, expected)


def test_several_boxes_are_paired_off():
    two = "[[0, 0, 10, 10], [20, 20, 30, 30]]"
    answers = [
        "[20,20,30,25] and [0,0,10,10]",
        "[0,0,10,10]",
        "[0,0,10,10], [0,0,10,10], [0,0,10,10]",
        "[10,10,0,0]",
    ]
    assert scored("iou", [(answer, [two]) for answer in answers])[0] == pytest.approx([0.75, 0.5, 1 / 3, 0])


def test_point_in_box_equals_lmms_evals_screenspot_in_every_form():
    rule = benchmark_script("screenspot/utils_rec.py").compute_center_accuracy
    draw, cases, expected = random.Random(5), [], []
    for _ in range(400):
        given, *boxes = random_boxes(draw, draw.randint(2, 3))
        x, y = (given[0] + given[2]) / 2, (given[1] + given[3]) / 2
        answer = draw.choice([draw.choice(POINT_FORMS).format(x, y), draw.choice(BOX_FORMS).format(*given)])
        cases.append((answer, [draw.choice(BOX_FORMS).format(*box) for box in boxes]))
        expected.append(float(any(rule(box, given) for box in boxes)))
    assert_means("point_in_box", cases, expected)


def test_point_in_box_equals_lmms_evals_screenspot_pro_from_the_answers_text():
    grade = benchmark_script("screenspot_pro/utils.py").screenspot_pro_process_results
    forms = ["[{}, {}]", "({},{})", "click(x={}, y={})", '{{"x": {}, "y": {}}}', "按钮在 ({}, {})。", "{} {}"]
    draw, cases = random.Random(6), []
    for _ in range(400):
        x, y, left, top = (draw.randint(0, 10) / 20 for _ in range(4))
        answer = draw.choice([*forms, "", "не знаю"]).format(x, y)
        cases.append((answer, [str([left, top, round(left + 0.3, 2), round(top + 0.3, 2)])]))

    def rule(answer, reference):
        return grade({"bbox": reference}, [answer])["screenspot_pro_action_acc"]["correct"]

    assert_means("point_in_box", cases, best(rule, cases))


def test_numbers_in_labels_prose_and_a_cut_box_are_no_coordinates():
    box = ["[10, 20, 50, 60]"]
    points = {
        '{"label": "12:30", "point_2d": [300, 400]}': 0,
        '{"label": "10:05", "point_2d": [30, 40]}': 1,
        "Open March 3, 2024. pyautogui.click(x=30, y=40)": 1,
        "At 9:41, click x=30 y=40": 1,
        "<|object_ref_start|>price 1,299<|object_ref_end|><|box_start|>(30,40)<|box_end|>": 1,
    }
    assert scored("point_in_box", [(answer, box) for answer in points])[0] == list(points.values())
    boxes = [
        '[{"bbox_2d": [10, 20, 50, 60], "text_content": "4111 1111 1111 1111"}]',
        "Seats 1, 2, 3, 4: <loc_10><loc_20><loc_50><loc_60>",
        "[[10, 20, 50, 60], [1, 2, 3",
        "[10,20,50,60],[1,2",
    ]
    assert scored("iou", [(answer, box) for answer in boxes])[0] == [1] * len(boxes)


@pytest.mark.parametrize("name", ["iou", "point_in_box", "json_match"])
def test_a_reference_that_a_score_cannot_read_is_left_out(name):
    box = "[1, 2, 3, 4]"
    assert scored(name, [(box, ["A cat."]), (box, ["A cat.", box]), (box, [])]) == ([None, 1, None], 1)


def test_reasoning_is_not_scored():
    assert scored("exact_match", [("<think>\nA dog?\n</think>\n\nA cat.", ["<think></think>A cat."])])[1] == 1
