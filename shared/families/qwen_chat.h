/* Qwen's chat format: the words that its models were trained with, and a Jinja template that writes them. */
#pragma once

#define VL_QWEN_SYSTEM "You are a helpful assistant."
#define VL_QWEN_TOOLS_OPENING                                                                                \
    "# Tools\n\nYou may call one or more functions to assist with the user query.\n\nYou are provided with " \
    "function signatures within <tools></tools> XML tags:\n<tools>\n"
#define VL_QWEN_TOOLS_CLOSING                                                                           \
    "</tools>\n\nFor each function call, return a json object with function name and arguments within " \
    "<tool_call></tool_call> XML tags:\n<tool_call>\n{\"name\": <function-name>, \"arguments\": "       \
    "<args-json-object>}\n</tool_call>"

/* Defines parts(turn), which writes a turn's content. */
#define VL_QWEN_JINJA_PARTS                                                                     \
    "{% macro parts(turn) %}{% if turn.content is string %}{{ turn.content }}"                  \
    "{% else %}{% for part in turn.content or [] %}{% if part.type == 'text' %}{{ part.text }}" \
    "{% elif part.type == 'video' %}<|vision_start|><|video_pad|><|vision_end|>"                \
    "{% else %}<|vision_start|><|image_pad|><|vision_end|>{% endif %}{% endfor %}{% endif %}{% endmacro %}"

/* `default_system` may be "". */
#define VL_QWEN_JINJA(default_system)                                                                       \
    VL_QWEN_JINJA_PARTS                                                                                     \
    "{% set usual = '" default_system "' %}{% set own = messages[0].role == 'system' %}"                    \
    "{% if own or usual or tools %}<|im_start|>system\n{{ parts(messages[0]) if own else usual }}"          \
    "{% if tools %}{{ '\\n\\n' if own or usual else '' }}" VL_QWEN_TOOLS_OPENING                            \
    "{% for tool in tools %}{{ tool | tojson }}\n{% endfor %}" VL_QWEN_TOOLS_CLOSING "{% endif %}"          \
    "<|im_end|>\n{% endif %}"                                                                               \
    "{% for turn in messages[1 if own else 0:] %}{% if turn.role == 'tool' %}"                              \
    "{{ '<|im_start|>user' if loop.first or loop.previtem.role != 'tool' else '' }}\n"                      \
    "<tool_response>\n{{ parts(turn) }}\n</tool_response>"                                                  \
    "{% if loop.last or loop.nextitem.role != 'tool' %}<|im_end|>\n{% endif %}"                             \
    "{% else %}<|im_start|>{{ turn.role }}\n{{ parts(turn) }}"                                              \
    "{% for entry in turn.tool_calls or [] %}{% set called = entry.function or entry %}"                    \
    "{{ '\\n' if parts(turn) or not loop.first else '' }}<tool_call>\n{\"name\": \"{{ called.name }}\", "   \
    "\"arguments\": {{ called.arguments if called.arguments is string else called.arguments | tojson }}}\n" \
    "</tool_call>{% endfor %}<|im_end|>\n{% endif %}{% endfor %}"                                           \
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
