"""Chat templates and chats, rendered by transformers and by vltune's engine."""

import functools
import json
import os
import subprocess
from pathlib import Path

from support.installed import installed_file
from support.programs import tool

IMAGE, VIDEO = {"type": "image"}, {"type": "video"}
SPECIAL_TOKENS = {"eos_token": "<|im_end|>", "pad_token": "<|endoftext|>"}
PLACE = {"type": "string", "description": 'A "città" <b>', "enum": ["Oslo", "Ærø"]}
DAYS = {"type": "array", "items": {"type": "number"}, "description": "When."}
PARAMETERS = {"type": "object", "properties": {"place": PLACE, "days": DAYS}, "required": ["place"]}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "Looks it up.", "parameters": PARAMETERS}}
    for name in ("weather", "tides")
]


def text(words):
    return {"type": "text", "text": words}


def turn(role, content, **more):
    return {"role": role, "content": content, **more}


def call(name, **arguments):
    return {"id": name.ljust(9, "0"), "type": "function", "function": {"name": name, "arguments": arguments}}


CALLS = [call("weather", place="Ærø", days=[1, 2.5], exact=True, note=None), call("tides", place="Oslo")]
QUESTION, ANSWER = turn("user", "Two and two?"), turn("assistant", "Four.")
THOUGHT = turn("assistant", "Four.", reasoning_content="\nA sum.\n")
CHATS = {
    "plain": {"messages": [QUESTION, ANSWER]},
    "system": {
        "messages": [turn("system", " Be brief.\n"), QUESTION, ANSWER, turn("user", "Sure? "), ANSWER]
    },
    "parts": {
        "messages": [turn(role, [text(f"The {role}'s é\n")]) for role in ("system", "user", "assistant")],
    },
    "pictures": {
        "messages": [
            turn("user", [IMAGE, text("This"), IMAGE, text(" or that?")]),
            turn("assistant", [text("That.")]),
            turn("user", [IMAGE]),
            turn("assistant", [text("Neither.")]),
        ]
    },
    "video": {"messages": [turn("user", [text("See"), VIDEO, IMAGE]), turn("assistant", [text("Seen.")])]},
    "reasoning": {"messages": [QUESTION, THOUGHT, turn("user", "Again?"), THOUGHT]},
    "think tags": {"messages": [QUESTION, turn("assistant", "<think>\nA sum.\n</think>\n\nFour.")] * 2},
    "tools": {
        "tools": TOOLS,
        "messages": [
            turn("system", "Be brief."),
            QUESTION,
            turn("assistant", "", tool_calls=CALLS),
            turn("tool", "Rain.", name="weather", tool_call_id=CALLS[0]["id"]),
            turn("tool", '{"high": 6}', name="tides", tool_call_id=CALLS[1]["id"]),
            ANSWER,
        ],
    },
    "one call": {
        "tools": TOOLS[:1],
        "messages": [QUESTION, turn("assistant", "I look.", tool_calls=CALLS[:1], reasoning_content="Ask.")],
    },
}


@functools.cache
def trl_templates():
    """By name. Those that place pictures, or with VLTUNE_ALL_TEMPLATES all of them."""
    folder = installed_file("trl", "trl/chat_templates")
    found = {path.stem: path.read_text() for path in sorted(folder.glob("*.jinja"))}
    return {name: it for name, it in found.items() if "image" in it or "VLTUNE_ALL_TEMPLATES" in os.environ}


def published_templates():
    """Each different one in the folders under VLTUNE_SAMPLE_DATA/published."""
    found = {}
    for path in sorted(Path(os.environ.get("VLTUNE_SAMPLE_DATA", "/nonexistent")).glob("published/*/*")):
        if path.name in ("chat_template.json", "tokenizer_config.json"):
            found.setdefault(json.loads(path.read_text()).get("chat_template"), path)
        elif path.suffix == ".jinja":
            found.setdefault(path.read_text(), path)
    return {f"{path.parent.name}/{path.name}": template for template, path in found.items() if template}


@functools.cache
def compiled(template):
    from transformers.utils.chat_template_utils import _compile_jinja_template

    return _compile_jinja_template(template)


def variables_of(chat, **more):
    return {
        "tools": None,
        "documents": None,
        "add_generation_prompt": False,
        **SPECIAL_TOKENS,
        **chat,
        **more,
    }


def reference(template, variables):
    """The text that transformers renders, or None if it fails."""
    try:
        return compiled(template).render(**variables)
    except Exception:
        return None


def rendered(requests):
    """The engine's replies to pairs of a template and a list of variables, as one list."""
    lines = "".join(json.dumps({"template": it, "variables": each}) + "\n" for it, each in requests)
    done = subprocess.run(tool("shared/jinja"), input=lines, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return [json.loads(line) for line in done.stdout.splitlines()]
