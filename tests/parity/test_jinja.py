"""The Jinja engine against Jinja2, as transformers sets it up. VLTUNE_RANDOM_TEMPLATES sets how many."""

import os
import re

import pytest
from support.jinja import CHATS, published_templates, reference, rendered, trl_templates, variables_of
from support.random_templates import VARIABLES, random_template

SETTINGS = [{}, {"add_generation_prompt": True, "enable_thinking": False, "add_vision_id": True}]


def assert_same(templates, variables):
    """Both give the same text, or both fail. Returns the share that gave a text."""
    replies = iter(rendered((template, variables) for template in templates.values()))
    texts, differences = 0, []
    for name, template in templates.items():
        for number, each in enumerate(variables):
            expected, reply = reference(template, each), next(replies)
            texts += expected is not None
            if reply.get("text") != expected:
                differences.append(f"{name}, {number}: {template[-900:]!r}\n{reply}\nnot {expected!r}")
    assert not differences, f"{len(differences)} differ:\n" + "\n\n".join(sorted(differences, key=len)[:6])
    return texts / (len(templates) * len(variables))


@pytest.mark.reference
@pytest.mark.parametrize("source", [trl_templates, published_templates])
def test_published_templates_render_as_in_transformers(source):
    if not source():
        pytest.skip("VLTUNE_SAMPLE_DATA names no published folders")
    chats = [variables_of(chat, **setting) for chat in CHATS.values() for setting in SETTINGS]
    assert assert_same(source(), chats) > 0.7


def test_random_templates_render_as_in_jinja2():
    seeds = range(int(os.environ.get("VLTUNE_RANDOM_TEMPLATES", 400)))
    assert assert_same({seed: random_template(seed) for seed in seeds}, [VARIABLES]) > 0.7


def test_corners_render_as_in_jinja2():
    templates = [
        "{{ strftime_now('%d %B %Y') }}",
        "{{ 1 + 2 * 3 ** 2 - -4 // 3 }} {{ 2 * 3 ~ 4 }} {{ not 1 in [1] }}",
        "{{ -count|abs }} {{ 0x1f + 0b11 + 0o7 }}",
        "{{ 1 if false else 2 if false else 3 }} {{ 1, 2 }} {{ {'a': {'b': 1}}['a'] }} {{ '\\x41\\101' }}",
        "{{ {'items': 1}['items'] }} {{ {}['items'] is defined }} {{ {'items': 1}.items()|list }}",
        "{% for a in [1, 2] %}{{ b }}{% set b = a %}"
        "{% for c in 'x' %}{{ loop.index }}{% endfor %}{% endfor %}{{ b }}",
        "{% for a in [1] %}{% continue %}{% else %}else{% endfor %}",
        "{% for a, (b, c) in [(1, 'xy')] %}{{ a ~ b ~ c }}{% endfor %}",
        "{% macro m(a, b=a) %}{{ a, b, varargs, kwargs }}{% endmacro %}"
        "{{ m(1) }}{{ m(*[1, 2, 3], **{'c': 4}) }}",
        "{% macro m(n) %}{{ n }}{{ m(n - 1) if n }}{% endmacro %}{{ m(60) }}",
        "{% macro m(a) %}{% endmacro %}{{ m(1, 2) }}",
        "{% macro m(a) %}{% endmacro %}{{ m(b=2) }}",
        "{% set g = [1, 2, 3]|select %}{{ g|first }}{{ g|list }}{{ g|list }}",
        "{% if false %}{{ 1|no_such_filter }}{% endif %}ok",
        "  {%+ if true +%}\n  a\n  {% endif %}\n\n",
        "{{ [] + [1] }}{{ [].append(1) }}",
        "{{ missing.role }}",
        "{{ 'a' + 1 }}",
        "{{ 1 / 0 }}",
        "{% set count.a = 1 %}",
        "{% break %}",
        "{% if true %}",
        "{% endif %}",
        "{{ 'a }}",
        "{# a",
        "",
    ]
    assert_same(dict(enumerate(templates)), [VARIABLES])


def test_text_keeps_its_origin_through_every_operation():
    """The foreign letters are Cyrillic, and the template's own are not."""
    foreign = {"word": "Бж дл,я\n", "list": ["ж", "Д", " я"], "map": {"k": "ФЫ", "ю": "щ"}}
    requests = [(random_template(seed), [{**VARIABLES, "foreign": foreign}]) for seed in range(1500)]
    seen = 0
    for (template, _), reply in zip(requests, rendered(requests), strict=True):
        own = bytearray(reply.get("text", "").encode())
        for first, end in reply.get("foreign", []):
            assert not re.search("[中QWw]", own[first:end].decode()), template
            seen += 1
            own[first:end] = b" " * (end - first)
        assert not re.search(r"[А-я]|\\[uU]04", own.decode()), template
    assert seen > 1000


LOOPS = "{% for a in range(100000) %}" * 3 + "BODY" + "{% endfor %}" * 3
GROWING = "{% set n = namespace(v=START) %}{% for a in range(TIMES) %}{% set n.v = STEP %}{% endfor %}"
LONG = "{% set s = 'a ' * 300000 %}"


def growing(start, step, times):
    return GROWING.replace("START", start).replace("STEP", step).replace("TIMES", str(times))


REFUSED = {
    "too many steps|too much text": [
        *(
            LOOPS.replace("BODY", body)
            for body in ("", "x", "{{ 0.1 + a }}", "{{ range(99999)|sort|first }}")
        ),
        "{% macro m(n) %}{{ m(n - 1) ~ m(n - 1) if n }}{% endmacro %}{{ m(50) }}",
        "{{ 'a' * 10 ** 12 }}",
        "{{ [1] * 10 ** 12 }}",
        "{{ 'a'|center(10 ** 12) }}",
        "{{ [[1]]|tojson(indent=10 ** 12) }}",
        "{{ range(100000)|unique|list }}",
        growing("'ab'", "n.v + n.v", 99),
        *(
            growing("[]", "[n.v, n.v]", 99) + use
            for use in ("{{ n.v }}", "{{ n.v == n.v }}", "{{ n.v|tojson }}")
        ),
        *(
            LONG + LOOPS.replace("BODY", f"{{% set b = {use} %}}")
            for use in (
                "s|length",
                "s|title",
                "'b' in s",
                "s.rfind('b')",
                "s.split()",
                "s[-1]",
                "s < s",
                "s|tojson",
            )
        ),
    ],
    "nests too deeply": [
        "{% macro m() %}{{ m() }}{% endmacro %}{{ m() }}",
        "{{ " + "(" * 50000 + "1" + ")" * 50000 + " }}",
        "{{ " + "not " * 50000 + "1 }}",
        "{{ " + "-" * 50000 + "1 }}",
        "{{ 1" + " + 1" * 50000 + " }}",
        "{% if 1 %}" * 50000,
        growing("[]", "[n.v]", 50000) + "{{ n.v }}",
    ],
    "at most 100000 items": ["{{ range(10 ** 12)|length }}"],
    "beyond 64 bits": ["{{ 9 ** 9 ** 9 }}"],
    "line 2: the tag 'include' is not supported": ["\n{% include 'other.jinja' %}"],
    "the tag '(import|from|extends|do)' is not supported": [
        f"{{% {t} a %}}" for t in ("import", "from", "extends", "do")
    ],
    "a recursive loop is not supported": ["{% for a in b recursive %}{% endfor %}"],
    "the filter 'random' is not supported": ["{{ [1]|random }}", "{{ [1]|map('random')|list }}"],
    "the test 'escaped' is not supported": ["{{ 1 is escaped }}"],
    "the method 'swapcase' is not supported": ["{{ 'a'.swapcase() }}"],
    "the function 'lipsum' is not supported": ["{{ lipsum() }}"],
    "it refuses the chat: No 1": ["{{ raise_exception('No ' ~ 1) }}"],
}


def test_what_runs_away_or_is_lacking_is_named_within_a_second():
    cases = [(cause, template) for cause, templates in REFUSED.items() for template in templates]
    for (cause, template), reply in zip(cases, rendered((it, [{}]) for _, it in cases), strict=True):
        assert re.search(cause, reply.get("error", "")), (template[:200], str(reply)[:200])
        assert reply["seconds"] < 1, template[:200]
