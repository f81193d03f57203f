/* Renders Jinja templates. Each line of standard input is {"template": TEXT, "variables": [OBJECT, ...]}. For
 * each object it prints {"text": ..., "foreign": [[first, end], ...]} or {"error": ...}, with the "seconds"
 * of CPU that it took. The foreign bytes are those that came from the variable "foreign". */
#include "shared/text/jinja/jinja.h"

#include "shared/text/json_text.h"

#include <stdio.h>
#include <stdlib.h>

static json_t *describe(const vl_rendering *rendering)
{
    json_t *foreign = json_array();
    for (size_t i = 0; i < rendering->origins.count; i++) {
        const vl_text_origin *span = &rendering->origins.items[i];
        if (span->origin != VL_OWN_TEXT)
            json_array_append_new(foreign,
                                  json_pack("[I, I]", (json_int_t)span->first, (json_int_t)span->end));
    }
    return json_pack("{s:s%, s:o}", "text", rendering->text.data, rendering->text.size, "foreign", foreign);
}

static void answer(const json_t *request)
{
    clock_t start = clock();
    const json_t *text = json_object_get(request, "template");
    vl_jinja *template;
    vl_error err;
    vl_jinja_parse(json_string_value(text), json_string_length(text), &template, &err);
    size_t i;
    json_t *variables;
    json_array_foreach (json_object_get(request, "variables"), i, variables) {
        time_t now = time(NULL);
        vl_jinja_source source = {json_object_get(variables, "foreign"), 1};
        vl_jinja_input input = {variables, {&source, 1}};
        localtime_r(&now, &input.now);
        vl_rendering rendering = {0};
        json_t *reply = template && vl_jinja_render(template, &input, &rendering, &err) == VL_OK
                            ? describe(&rendering)
                            : json_pack("{s:o}", "error", vl_json_text(err.message));
        VL_ASSERT(reply);
        json_object_set_new(reply, "seconds", json_real((double)(clock() - start) / CLOCKS_PER_SEC));
        json_dumpf(reply, stdout, JSON_ENSURE_ASCII);
        putchar('\n');
        json_decref(reply);
        vl_rendering_free(&rendering);
    }
    vl_jinja_free(template);
}

int main(void)
{
    char *line = NULL;
    size_t capacity = 0;
    for (ssize_t size; (size = getline(&line, &capacity, stdin)) > 0;) {
        json_t *request = json_loadb(line, (size_t)size, JSON_ALLOW_NUL, NULL);
        VL_ASSERT(request);
        answer(request);
        json_decref(request);
    }
    free(line);
    return 0;
}
