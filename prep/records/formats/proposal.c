#include "prep/records/formats/chat.h"

#include "prep/records/formats/media.h"
#include "shared/data/listing.h"
#include "shared/data/task.h"
#include "shared/text/json_text.h"

#include <string.h>

static const char *const question_words[] = {"question", "problem", "query",   "prompt", "instruction",
                                             "input",    "ask",     "request", "user",   NULL};
static const char *const answer_words[] = {"answer", "solution", "response",    "caption", "target", "output",
                                           "reply",  "truth",    "description", "text",    "txt",    NULL};
static const char *const clip_words[] = {"video", "clip", NULL};

/* The fields so far, by their names, are `taken`. */
typedef struct {
    const vl_shaping *shaping;
    json_t *taken;
} proposal;

static bool is_free_text(const proposal *draft, const char *name, json_t *value)
{
    json_t *first = json_is_array(value) ? json_array_get(value, 0) : value;
    return json_string_length(first) && !vl_looks_like_media(value) && !json_object_get(draft->taken, name);
}

static void propose(proposal *draft, const char *theirs, const char *ours)
{
    json_object_set_new(draft->taken, theirs, json_string(ours));
}

static bool propose_by_name(proposal *draft, const char *const *words, const char *ours)
{
    const char *name;
    json_t *value;
    for (; *words; words++)
        json_object_foreach (draft->shaping->unread, name, value)
            if (strcasestr(name, *words) && is_free_text(draft, name, value)) {
                propose(draft, name, ours);
                return true;
            }
    return false;
}

/* Tables mostly hold the question before the answer. */
static bool propose_by_place(proposal *draft, bool last, const char *ours)
{
    const char *name, *chosen = NULL;
    json_t *value;
    json_object_foreach (draft->shaping->unread, name, value)
        if (is_free_text(draft, name, value) && (last || !chosen))
            chosen = name;
    if (chosen)
        propose(draft, chosen, ours);
    return chosen;
}

/* A caption answers no question, so the other texts beside it, such as its address, are none. */
static bool has_caption(const proposal *draft)
{
    const char *name;
    json_t *ours;
    json_object_foreach (draft->taken, name, ours)
        if (strcmp(json_string_value(ours), "answer") == 0 &&
            (strcasestr(name, "caption") || strcmp(name, "txt") == 0))
            return true;
    return false;
}

static bool propose_messages(proposal *draft)
{
    const char *name;
    json_t *value;
    json_object_foreach (draft->shaping->unread, name, value)
        if (vl_either_member(json_array_get(value, 0), "role", "from") ||
            vl_either_member(json_array_get(value, 0), "user", "human")) {
            propose(draft, name, "messages");
            return true;
        }
    return false;
}

static bool is_clip(const char *name, json_t *value)
{
    json_t *first = json_is_array(value) ? json_array_get(value, 0) : value;
    const char *path = json_string_value(json_is_string(first) ? first : vl_member(first, "path"));
    for (const char *const *word = clip_words; !path && *word; word++)
        if (strcasestr(name, *word))
            return true;
    return path && vl_names_a_clip(path);
}

/* Returns whether the record has media, or then would. */
static bool propose_media(proposal *draft)
{
    json_t *record = draft->shaping->conversation->record, *value;
    if (vl_media_queue_of(record, false).count || vl_media_queue_of(record, true).count)
        return true;
    size_t before = json_object_size(draft->taken);
    const char *name;
    json_object_foreach (draft->shaping->unread, name, value)
        if (vl_looks_like_media(value) && !json_object_get(draft->taken, name))
            propose(draft, name, is_clip(name, value) ? "videos" : "images");
    return json_object_size(draft->taken) > before;
}

static void append_fields(vl_buffer *text, json_t *record)
{
    enum { LISTED = 20 };
    size_t count = 0;
    const char *name;
    json_t *value;
    json_object_foreach (record, name, value)
        if (!json_is_null(value) && count++ < LISTED)
            vl_buffer_printf(text, "%s\"%.40s\" (%s)", count > 1 ? ", " : "", name, vl_kind_of(value));
    if (count > LISTED)
        vl_buffer_printf(text, " and %zu more", count - LISTED);
    if (!count)
        vl_buffer_append_text(text, "none");
}

/* With the user's own renamings, and quoted for a shell. */
static void append_flag(vl_buffer *text, const proposal *draft)
{
    const char *given = draft->shaping->options->columns;
    json_t *all = given ? json_loads(given, 0, NULL) : json_object();
    json_object_update(all, draft->taken);
    vl_buffer columns = {0};
    vl_json_append(&columns, all);
    vl_buffer_append_text(text, " --columns '");
    for (size_t i = 0; i < columns.size; i++)
        if (columns.data[i] == '\'')
            vl_buffer_append_text(text, "'\\''");
        else
            vl_buffer_append(text, columns.data + i, 1);
    vl_buffer_append_text(text, "'");
    vl_buffer_free(&columns);
    json_decref(all);
}

static vl_status refuse(proposal *draft, const char *cause, bool needs_prompt, vl_error *err)
{
    vl_buffer text = {0};
    vl_buffer_printf(&text, "%s; its fields are ", cause);
    append_fields(&text, draft->shaping->conversation->record);
    if (json_object_size(draft->taken) || needs_prompt)
        vl_buffer_append_text(&text, "; try");
    else
        vl_buffer_append_text(&text, "; --columns gives fields other names");
    if (json_object_size(draft->taken))
        append_flag(&text, draft);
    if (needs_prompt)
        vl_buffer_append_text(&text, " --default_prompt 'Describe this.'");
    vl_error_set(err, VL_BAD_DATA, "%s", text.data);
    vl_buffer_free(&text);
    json_decref(draft->taken);
    return VL_BAD_DATA;
}

vl_status vl_propose_columns(const vl_shaping *shaping, const char *question, const char *answer,
                             vl_error *err)
{
    const vl_data_options *options = shaping->options;
    bool learns_answers = vl_tasks[options->task].learns_answers;
    bool lacks_answer = !answer && learns_answers && !shaping->is_pair && !vl_answers_are_optional(options);
    proposal draft = {shaping, json_object()};
    if (question)
        propose(&draft, question, "");
    if (answer)
        propose(&draft, answer, "");

    bool is_chat = !question && propose_messages(&draft);
    bool has_question = is_chat || question || propose_by_name(&draft, question_words, "question");
    if (lacks_answer && !is_chat && !propose_by_name(&draft, answer_words, "answer"))
        propose_by_place(&draft, true, "answer");
    bool has_media = propose_media(&draft);
    has_question = has_question || (has_media && options->default_prompt) ||
                   (!(has_media && has_caption(&draft)) && propose_by_place(&draft, false, "question"));
    json_object_del(draft.taken, question ? question : "");
    json_object_del(draft.taken, answer ? answer : "");

    refuse(&draft,
           lacks_answer ? "the record has no \"messages\", and no answer in a known field"
                        : "the record has no \"messages\", and no question in a known field",
           has_media && !has_question, err);
    if (lacks_answer && shaping->conversation->label)
        return vl_error_advise(err, "to learn its \"label\", pass --task %s", vl_task_with_targets());
    if (!lacks_answer && has_media && has_question && !options->default_prompt)
        return vl_error_advise(err, "if no field holds the question, pass --default_prompt, which may be ''");
    return VL_BAD_DATA;
}

vl_status vl_propose_media_columns(const vl_shaping *shaping, vl_error *err)
{
    proposal draft = {shaping, json_object()};
    propose_media(&draft);
    refuse(&draft, "the record has media, but in no known field", false, err);
    return vl_error_advise(err, "null in place of the new name drops a field");
}
