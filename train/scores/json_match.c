/* Whether two texts hold the same JSON value, whatever their spacing and the order of their keys. */
#include "train/scores/score.h"

#include <string.h>
#include <strings.h>

/* What lies between the outermost fences of a Markdown code block, or nothing. */
static vl_passage fenced(vl_passage text)
{
    const char *start = memmem(text.text, text.size, "```", 3);
    text = vl_passage_from(text, start ? (size_t)(start - text.text) + 3 : text.size);
    if (text.size >= 4 && strncasecmp(text.text, "json", 4) == 0)
        text = vl_passage_from(text, 4);
    size_t end = text.size;
    while (end >= 3 && memcmp(text.text + end - 3, "```", 3) != 0)
        end--;
    return (vl_passage){text.text, end >= 3 ? end - 3 : 0};
}

/* Integers keep all their digits, unless one is too large for that. */
static json_t *parse_plain(vl_passage text)
{
    enum { FLAGS = JSON_DECODE_ANY | JSON_ALLOW_NUL };
    json_t *value = json_loadb(text.text, text.size, FLAGS, NULL);
    return value ? value : json_loadb(text.text, text.size, FLAGS | JSON_DECODE_INT_AS_REAL, NULL);
}

static json_t *parse(vl_passage text)
{
    json_t *value = parse_plain(text);
    return value ? value : parse_plain(fenced(text));
}

/* json_equal(), but 1 equals 1.0. */
static bool same(json_t *given, json_t *wanted)
{
    if (json_is_number(given) && json_is_number(wanted) && json_typeof(given) != json_typeof(wanted))
        return json_number_value(given) == json_number_value(wanted);
    if (json_is_array(given) && json_is_array(wanted)) {
        bool equal = json_array_size(given) == json_array_size(wanted);
        for (size_t i = 0; equal && i < json_array_size(given); i++)
            equal = same(json_array_get(given, i), json_array_get(wanted, i));
        return equal;
    }
    if (json_is_object(given) && json_is_object(wanted)) {
        bool equal = json_object_size(given) == json_object_size(wanted);
        for (void *at = json_object_iter(given); equal && at; at = json_object_iter_next(given, at))
            equal = same(json_object_iter_value(at), json_object_get(wanted, json_object_iter_key(at)));
        return equal;
    }
    return json_equal(given, wanted);
}

static vl_grade compare(vl_passage answer, vl_passage reference)
{
    json_t *given = parse(answer), *wanted = parse(reference);
    vl_grade grade = wanted ? vl_graded(same(given, wanted)) : (vl_grade){0};
    json_decref(given);
    json_decref(wanted);
    return grade;
}

const vl_score vl_json_match_score = {"json_match", compare, .needs = "JSON"};
