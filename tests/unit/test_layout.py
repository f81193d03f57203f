"""The rules of docs/architecture.md that a program can check, and faults that each rule must find."""

import functools
import graphlib
import re
from collections import defaultdict
from os.path import dirname

import pytest
from support.programs import ROOT

MAY_INCLUDE = {
    "shared": {"shared", "proto"},
    "prep": {"prep", "shared", "proto"},
    "kernels": {"kernels", "shared"},
    "train": {"train", "kernels", "shared", "proto"},
}
SOURCES = {
    str(path.relative_to(ROOT)): path.read_text()
    for folder in MAY_INCLUDE
    for path in sorted((ROOT / folder).rglob("*"))
    if path.suffix in (".c", ".h", ".cu", ".cuh")
}

# For each thing that varies: the types of its table's rows, the fields that select a row, and its home.
VARYING = {
    "family": ("vl_family", "family|model_type", ("shared/families/",)),
    "task": ("vl_task|vl_objective", "task|objective", ("shared/data/task.c", "train/objectives/")),
    "format": ("vl_reader|vl_container", "data_format|reader|container", ("prep/records/",)),
    "optimizer": ("vl_optimizer_kind", "optim|optimizer", ("train/state/optimizers/",)),
}
TEXT_COMPARISON = r"(?:cmp|str(?:case)?str|_starts_with|_ends_with)\("


@functools.cache
def code(text):
    """Without comments."""
    literal = r""""(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])'"""
    return re.sub(rf"({literal})|/\*.*?\*/|//[^\n]*", lambda found: found[1] or "", text, flags=re.S)


@functools.cache
def matches(patterns, text):
    return [match for pattern in patterns for match in re.findall(pattern, code(text), re.M)]


def includes(sources):
    return [(path, name) for path, text in sources.items() for name in re.findall(r'#include "(.+)"', text)]


def wrong_includes(sources):
    return [
        pair for pair in includes(sources) if pair[1].split("/")[0] not in MAY_INCLUDE[pair[0].split("/")[0]]
    ]


def stray_cuda(sources):
    using = [path for path, text in sources.items() if re.search("#include <cu[db]", text)]
    return [path for path in using if not path.startswith("kernels/cuda/")]


def folder_cycle(sources):
    """The includes along one cycle. A folder and its subfolder are two folders."""
    graph = defaultdict(dict)
    for path, name in includes(sources):
        including, included = dirname(path), dirname(name)
        if including != included:
            graph[including][included] = f"{path} includes {name}"
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        folders = error.args[1]
        return [graph[including][included] for included, including in zip(folders, folders[1:], strict=False)]
    return []


def comparisons(sources):
    """Outside its home, no code names a row or its name, or compares the selecting field with a constant."""
    found = []
    for types, fields, home in VARYING.values():
        inside = "".join(code(text) for path, text in sources.items() if path.startswith(home))
        rows = re.findall(rf"^const (?:{types}) (\w+)(\[\w*\])? = (\{{.*?\}});", inside, re.M | re.S)
        assert rows, f"no {types} in {home}"
        names = [
            name for *_, row in rows for name in re.findall(r'(?:\.name = |\.model_type = |\{)("[^"]+")', row)
        ]
        field = rf"(?:->|\.)(?:{fields})\b"
        patterns = [
            *(rf"{symbol}\[\d" if is_table else rf"{symbol}\b" for symbol, is_table, _ in rows),
            rf"{TEXT_COMPARISON}[^;\"]*(?:{'|'.join(map(re.escape, names))})",
            rf"{TEXT_COMPARISON}[^;\"()]*{field}(?:->name|->model_type)?, *\"",
            rf"{field} *[!=]= *(?:\d|VL_|&|vl_\w+\[)",
            rf"(?:\d|\bVL_\w+) *[!=]= *[\w.>-]*{field}(?!->|\.)",
            rf"switch \([^)]*{field}\)",
        ]
        for path, text in sources.items():
            if not path.startswith(home):
                found += [(path, match) for match in matches(tuple(patterns), text)]
    return found


def ambiguous_types(sources):
    """Of those that other files can see. The two back ends each define the kernels' opaque types."""
    places = defaultdict(set)
    definition = (
        r"^(?:typedef )?(?:struct|union|enum) (\w+) \{|^\} (\w+);|^typedef [^;{(]*\{.*\} (\w+);"
        r"|^typedef VL_LIST\(.*\) (\w+);|^typedef (?!struct|union|enum|VL_LIST)[^;{(]*?\(?\*?(\w+)\)?[;(\[]"
    )
    for path, text in sources.items():
        for name in map("".join, matches((definition,), text)):
            if name.startswith("vl_") or path.endswith(".h"):
                places[name].add(path)
    back_ends = {"kernels/cpu", "kernels/cuda"}
    return {
        name: sorted(paths)
        for name, paths in places.items()
        if len(paths) > 1 and sorted("/".join(path.split("/")[:2]) for path in paths) != sorted(back_ends)
    }


def spread_of_classification(sources):
    naming = [path for path, text in sources.items() if "classif" in text.lower()]
    outside = [path for path in naming if not path.startswith("train/objectives/")]
    return outside if len(outside) > 5 else []


FAULTS = [
    (wrong_includes, {"shared/base/a.c": '#include "prep/main.h"'}),
    (stray_cuda, {"train/a.c": "#include <cuda_runtime.h>"}),
    (folder_cycle, {"train/state/a.c": '#include "train/model/model.h"'}),
    (folder_cycle, {"train/state/optimizers/a.c": '#include "train/state/store.h"'}),
    (folder_cycle, {f"train/{a}/x.c": f'#include "train/{b}/x.h"' for a, b in ["ab", "bc", "cd", "da"]}),
    (comparisons, {"prep/a.c": "if (config->family == &vl_qwen3_vl_family)"}),
    (comparisons, {"prep/a.c": "if (config->family != vl_families[0])"}),
    (comparisons, {"prep/a.c": 'if (strcmp(name, "qwen3-vl") == 0)'}),
    (comparisons, {"prep/a.c": 'if (vl_starts_with(config->family->name, "qwen"))'}),
    (comparisons, {"train/a.c": "if (summary->task == 1)"}),
    (comparisons, {"train/a.c": "switch (summary->task) {"}),
    (comparisons, {"train/a.c": 'if (!strcmp(vl_tasks[task].name, "sft"))'}),
    (comparisons, {"prep/a.c": 'if (strcmp(options->data_format, "aguvis") == 0)'}),
    (comparisons, {"prep/a.c": "if (file->container == &vl_json_lines_container)"}),
    (ambiguous_types, {"prep/a.c": "typedef struct {\n    int a;\n} vl_tensor;"}),
    (ambiguous_types, {"prep/a.h": "typedef enum { A } vl_session;"}),
    (ambiguous_types, {"prep/a.c": "typedef VL_LIST(int *) vl_strings;"}),
    (ambiguous_types, {"prep/a.h": "struct vl_store {\n};"}),
    (ambiguous_types, {"prep/a.h": "typedef void vl_model(int a);"}),
    (spread_of_classification, {f"train/{n}.c": "/* A classifier. */" for n in range(6)}),
]


@pytest.mark.parametrize("rule", dict.fromkeys(rule for rule, _ in FAULTS))
def test_the_sources_keep_the_rule(rule):
    assert not rule(SOURCES)


@pytest.mark.parametrize(("rule", "fault"), FAULTS)
def test_a_planted_fault_is_found(rule, fault):
    assert any(path in str(rule({**SOURCES, **fault})) for path in fault)
