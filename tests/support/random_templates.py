"""Random Jinja templates. Expressions are made by type, so that most of them run."""

import random
import re

VARIABLES = {
    "foreign": {"word": "Ab cd,é\n", "list": ["x", "Y", " z"], "map": {"k": "<v>", "j": "it's"}},
    "count": 3,
    "turns": [{"role": "user", "n": 2}, {"role": "Tool", "n": -1, "more": None}, {"role": "user", "n": 0.5}],
}

# <s> is a string, <i> an integer, <b> a boolean, <l> a list of strings, <d> a dict, and <a> anything.
LEAVES = {
    "s": r"""foreign.word ¦ foreign['map'].k ¦ word ¦ ns.s ¦ '' ¦ 'a' ¦ ' ' ¦ "a,b" ¦ ' A ß\t'
        ¦ 'x\n\ny' 'z'
        ¦ "'\"\\" ¦ '\u00a0中ΑΣ' ¦ '12' ¦ '-3.5' ¦ turns.0.role ¦ '}}%}'""",
    "i": "0 ¦ 1 ¦ 2 ¦ -1 ¦ 7 ¦ 1_0 ¦ count ¦ number ¦ ns.i ¦ turns[1].n",
    "b": "true ¦ False ¦ missing is defined ¦ count is odd ¦ not turns",
    "l": "foreign.list ¦ [] ¦ ['b', 'A', 'b',]",
    "d": "foreign.map ¦ {} ¦ {'z': 'Q', 'a': 'p'}",
    "a": "none ¦ missing ¦ turns ¦ 1e-5 ¦ 2.5 ¦ 1e16 ¦ turns[9] ¦ turns[0].more ¦ (1,) ¦ () ¦ 'a' if false",
}
BRANCHES = {
    "s": r"""<s> + <s> ¦ <a> ~ <a> ¦ <s> * <i> ¦ <s>[<i>:] ¦ <s>[:<i>] ¦ <s>[<i>:<i>:-1] ¦ <s>[::2]
        ¦ <s>|trim
        ¦ <s>|upper ¦ <s>|lower ¦ <s>|title ¦ <s>|capitalize ¦ <s>.title() ¦ <s>.strip(<s>) ¦ <s>.lstrip()
        ¦ <s>.rstrip('\n') ¦ <s>.replace(<s>, <s>) ¦ <s>|replace('a', <a>, <i>) ¦ <l>|join(<s>)
        ¦ <s>.join(<l>)
        ¦ <a>|string ¦ <a>|tojson ¦ <a>|tojson(indent=<i>, sort_keys=<b>) ¦ <a>|tojson(ensure_ascii=true)
        ¦ <a>|tojson(separators=(',', ':')) ¦ <s> if <a> else <s> ¦ <s> or <s> ¦ <s>|indent(<i>, <b>, <b>)
        ¦ <d>.get('k', <s>) ¦ missing|default(<s>) ¦ <s>|d('no', true) ¦ '%s:%3d|%-4r' % (<a>, <i>, <s>)
        ¦ '%05.1f%%'|format(<i>) ¦ '{}{k:>4}{{{:03d}'.format(<a>, <i>, k=<s>) ¦ <s>|reverse
        ¦ <s>|center(<i>)
        ¦ <s>.zfill(<i>) ¦ <s>.ljust(<i>, '.') ¦ <s>.removeprefix(<s>) ¦ <s>.removesuffix(<s>)
        ¦ <s>|truncate(7, <b>, '.', 0)
        ¦ show(<a>) ¦ show(<s>, y=<i>) ¦ turns|map(attribute='role')|unique|join
        ¦ (<s>|safe + <s>) ~ '' ¦ <s>|e ~ ''""",
    "i": """<i> + <i> ¦ <i> - <i> * <i> ¦ <i> // 3 ¦ <i> % -4 ¦ count ** 2 ¦ -<i> ¦ <s>|length
        ¦ <l>|count ¦ <d>|length
        ¦ <s>|int ¦ <s>|int(5) ¦ <i>|abs ¦ <s>.find(<s>) ¦ <s>.rfind(<s>) ¦ <s>.count(<s>) ¦ <l>.count('b')
        ¦ range(<i>, <i>)|sum ¦ [<i>, <i>]|max ¦ <s>|wordcount ¦ <b> + 1""",
    "b": """<a> == <a> ¦ <a> != <a> ¦ <i> < <i> <= <i> ¦ <s> >= <s> ¦ <l> > <l> ¦ <s> in <s>
        ¦ <a> not in <l> ¦ <s> in <d>
        ¦ not <a> ¦ <b> and <b> or <b> ¦ <a> is string ¦ <a> is not mapping ¦ <a> is sequence
        ¦ <a> is iterable
        ¦ <a> is none ¦ <a> is number ¦ <a> is integer ¦ <a> is float ¦ <a> is boolean ¦ <a> is true
        ¦ <a> is undefined
        ¦ <i> is divisibleby 2 ¦ <s> is in <l> ¦ <s> is lower ¦ <s>.startswith(<s>)
        ¦ <s>.endswith(('a', <s>))
        ¦ <s>.isdigit() ¦ <s>.isalpha() ¦ <s>.isspace() ¦ <s>.isupper() ¦ not <l>|select""",
    "l": """<l> + <l> ¦ [<s>, <s>] ¦ <l>[<i>:] ¦ <l>[::-1] ¦ <l>[<i>:<i>:2] ¦ <s>.split()
        ¦ <s>.split(',') ¦ <s>.split(none, <i>)
        ¦ <s>.rsplit('a', <i>) ¦ <s>.rsplit(maxsplit=1) ¦ <s>.splitlines(<b>) ¦ <s>.partition(',')|list
        ¦ <s>.rpartition('a')|list ¦ <s>|list ¦ <l>|sort ¦ <l>|sort(<b>, <b>) ¦ <l>|unique|list
        ¦ <l>|reverse|list
        ¦ <l>|map('upper')|list ¦ <l>|map('replace', 'b', <s>)|list ¦ <l>|reject('eq', <s>)|list
        ¦ <l>|select|list
        ¦ <d>|list ¦ <d>.values()|list ¦ <l> * <i>""",
    "d": "{<s>: <s>, 'k': <s>} ¦ dict(<d>, b=<s>) ¦ dict(<d>.items())",
    "a": """<s> ¦ <i> ¦ <b> ¦ <l> ¦ <d> ¦ <l>[<i>] ¦ <s>[<i>] ¦ <d>[<s>] ¦ <l>|first ¦ <s>|last
        ¦ <l>|min ¦ <d>|dictsort
        ¦ <d>|dictsort(by='value', reverse=true) ¦ <d>|items|list ¦ <i> / 4 ¦ <s>|float
        ¦ (<i> / 3)|round(2) ¦ 7.5 // <i>
        ¦ <i> % 2.5 ¦ (<a>, <a>) ¦ {'a': <a>, 1: [<a>]} ¦ <a> and <a> ¦ <a> + <a> ¦ <a>|length
        ¦ <a>.role ¦ <l>|batch(2)|list
        ¦ turns|selectattr('n', '>', <i>)|list ¦ turns|rejectattr('more', 'defined')|list
        ¦ turns|sort(attribute='n')
        ¦ turns|groupby('role') ¦ turns|sum('n') ¦ turns|map(attribute='more', default=<i>)|list""",
}
# A statement's tags stand between ⟨ and ⟩, and <B> is a body. <L> is one within a loop.
STATEMENTS = """⟨if <a>⟩<B>⟨endif⟩ ¦ ⟨if <b>⟩<B>⟨elif <b>⟩<B>⟨else⟩<B>⟨endif⟩ ¦ ⟨for word in <l>⟩<L>⟨endfor⟩
    ¦ ⟨for word in <s> if <b>⟩<L>⟨else⟩none⟨endfor⟩ ¦ ⟨for key, word in <d>.items()⟩{{ key }}<L>⟨endfor⟩
    ¦ ⟨for number in range(<i> % 4)⟩<L>⟨endfor⟩ ¦ ⟨set word = <s>⟩ ¦ ⟨set number, word = <i>, <s>⟩
        ¦ ⟨set ns.s = <s>⟩
    ¦ ⟨set ns.i = ns.i + 1⟩ ¦ ⟨set word | trim⟩<C>⟨endset⟩ ¦ ⟨filter upper⟩<C>⟨endfilter⟩
        ¦ ⟨with word = <s>⟩<B>⟨endwith⟩
    ¦ ⟨generation⟩<C>⟨endgeneration⟩ ¦ ⟨call(number) twice()⟩<C>⟨endcall⟩ ¦ ⟨raw⟩ {{ a }}\n ⟨endraw⟩
        ¦ {# a #} ¦ {#- a -#}"""
IN_LOOPS = """⟨if <b>⟩⟨break⟩⟨endif⟩ ¦ ⟨if loop.first⟩⟨continue⟩⟨endif⟩
        ¦ {{ loop.index, loop.revindex0, loop.last }}
    ¦ {{ loop.previtem }}{{ loop.nextitem }}{{ loop.length }}
        ¦ {{ loop.cycle('p', 'q') }}{{ loop.changed(<b>) }}"""
OPENING = """{% set word, number, ns = 'w', 4, namespace(s='n', i=0) %}
{% macro show(x, y=count + 1) %}({{ x }}{{ y }}{{ word }}){% set word = 1 %}{% endmacro %}
{% macro twice() %}{{ caller(1) }}{{ caller(2) }}{% endmacro %}"""
TEXTS = ["", "", " ", "\n", "\n  ", " \n\t", "a", " é ", "\r\n", "\n\n", "{ }"]


def choices(table):
    return [choice.strip() for choice in table.split("¦")]


def random_template(seed):
    rng = random.Random(seed)

    def expression(kind, depth):
        is_leaf = depth <= 0 or rng.random() < 0.2
        form = rng.choice(
            choices(BRANCHES[kind] if not is_leaf or kind == "a" and depth > -1 else LEAVES[kind])
        )
        made = re.sub("<([sibdla])>", lambda found: expression(found[1], depth - 1), form)
        return made if re.fullmatch(r"[\w.]+", made) else f"({made})"

    def fill(found, depth, in_loop):
        if found[0] in "⟨⟩":
            sign = rng.choice(["", "", "", "-", "+"])
            return f"{{%{sign} " if found[0] == "⟨" else f" {sign.replace('+', '')}%}}"
        if found[1].isupper():
            return body(depth - 1, {"L": True, "B": in_loop, "C": False}[found[1]])
        return expression(found[1], rng.randint(0, 2))

    def body(depth, in_loop):
        made = ""
        for _ in range(rng.randint(1, 3)):
            prints = ["{{ <a> }}", "{{- <s> }}", "{{ <s> -}}", "{{ <l> }}", "{{ <b> }}{{ <i> }}"]
            forms = prints * 2 + choices(STATEMENTS) * (depth > 0) + choices(IN_LOOPS) * in_loop
            form = re.sub(
                "<([sibdlaBLC])>|[⟨⟩]", lambda found: fill(found, depth, in_loop), rng.choice(forms)
            )
            made += rng.choice(TEXTS) + form
        return made + rng.choice(TEXTS)

    return OPENING + body(2, False) + "{{ word }}{{ ns.s }}{{ ns.i }}" + rng.choice(TEXTS)
