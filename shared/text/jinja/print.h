/* Values as text: Python's str(), repr(), json.dumps(), the % operator and str.format(). */
#pragma once

#include "shared/text/jinja/text.h"

jinja_value jinja_str(jinja_run *run, jinja_value value);
jinja_value jinja_repr(jinja_run *run, jinja_value value);

typedef struct {
    bool ascii_only, sorts_keys;
    jinja_value indent; /* a string, or none */
    jinja_value after_item, after_key;
} jinja_json_style;

jinja_value jinja_json(jinja_run *run, jinja_value value, const jinja_json_style *style);

jinja_value jinja_percent(jinja_run *run, jinja_value pattern, jinja_value values);
jinja_value jinja_format(jinja_run *run, jinja_value pattern, jinja_list values, jinja_value named);
