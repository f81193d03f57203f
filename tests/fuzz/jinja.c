/* The Jinja engine: any text is parsed or refused, and what renders is UTF-8 that its origins cover. */
#include "shared/text/jinja/jinja.h"

#include "shared/text/tokenizer.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

static void check(const vl_rendering *rendering)
{
    size_t end = 0;
    for (size_t i = 0; i < rendering->origins.count; i++) {
        const vl_text_origin *span = &rendering->origins.items[i];
        VL_ASSERT(span->first == end && span->end > end && (!i || span[-1].origin != span->origin));
        end = span->end;
    }
    VL_ASSERT(end == rendering->text.size && vl_utf8_prefix(rendering->text.data, end) == end);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    vl_jinja *template;
    vl_error err;
    if (vl_jinja_parse((const char *)data, size, &template, &err) != VL_OK)
        return 0;
    json_t *variables =
        json_loads("{\"foreign\": {\"word\": \"Ab cd,\\u00e9\\n\", \"list\": [\"x\", \"\"], "
                   "\"map\": {\"k\": \"<v>\"}}, \"count\": 3, "
                   "\"turns\": [{\"role\": \"user\", \"n\": 2}, {\"role\": \"a\", \"n\": -1}]}",
                   0, NULL);
    vl_jinja_source source = {json_object_get(variables, "foreign"), 1};
    vl_rendering rendering = {0};
    if (vl_jinja_render(template, &(vl_jinja_input){variables, {&source, 1}}, &rendering, &err) == VL_OK)
        check(&rendering);
    vl_rendering_free(&rendering);
    json_decref(variables);
    vl_jinja_free(template);
    return 0;
}
