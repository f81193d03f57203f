/* Opens a chat writer: chooses its templates, and finds their framing tokens. */
#include "prep/chat/jinja/habits.h"
#include "prep/chat/jinja/tokens.h"
#include "prep/chat/writer.h"
#include "shared/files/files.h"
#include "shared/model/adapted.h"
#include "shared/model/family.h"
#include "shared/text/chat_files.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

/* A standard template is one that writes what the family's built-in template does. Runs, caches and indexes
 * that were made with the built-in one then stay valid. */

/* Whether it is, byte for byte, one of the texts that the family's models are published with. The built-in
 * template writes in its place, which takes less time. */
static bool is_published_standard(const vl_template *built_in, const char *text)
{
    uint64_t hash = XXH3_64bits(text, strlen(text));
    for (const uint64_t *known = built_in->jinja_hashes; known && *known; known++)
        if (*known == hash)
            return true;
    return false;
}

static void write_placeholder(const vl_writing *writing, vl_sequence *sequence, int32_t medium)
{
    const char *text =
        vl_placeholder(writing->media_form, writing->conversation->media.items[medium].is_video);
    vl_sequence_markup(sequence, text, strlen(text));
}

static bool agree_on(const vl_chat_writer *writer, const char *letters)
{
    vl_conversation chat = vl_probe_chat(letters);
    vl_media_form form = *writer->media_form;
    form.write = write_placeholder;
    vl_writing writing = vl_chat_writing(writer, &chat, NULL);
    writing.media_form = &form;
    writing.options = &(const vl_data_options){.answers_optional = true};

    vl_sequence built = {writer->tokenizer, &writer->framing}, rendered = built;
    vl_error err;
    bool agree =
        writer->template->write(&writing, &built, &err) == VL_OK &&
        vl_jinja_write(&writer->own, &writing, &rendered, &err) == VL_OK &&
        vl_sequence_break(&built) == vl_sequence_break(&rendered) &&
        memcmp(built.ids.items, rendered.ids.items, built.ids.count * sizeof *built.ids.items) == 0 &&
        memcmp(built.roles.data, rendered.roles.data, built.roles.size) == 0;
    vl_sequence_free(&built);
    vl_sequence_free(&rendered);
    vl_conversation_free(&chat);
    return agree;
}

/* Whether the writer's two templates give the same tokens and labels on a range of small chats. */
static bool writes_as_built_in(const vl_chat_writer *writer)
{
    static const char *const chats[] = {"u",       "ua",     "sua",      "suauaua", "suau",    "SwUwAw",
                                        "UwAwuar", "uAkuAk", "uaruarua", "UixaUia", "Uixvxia", "sUvauvia"};
    for (size_t i = 0; i < VL_COUNT(chats); i++)
        if (!agree_on(writer, chats[i]))
            return false;
    return true;
}

static bool is_given(const char *option)
{
    return option && *option;
}

static vl_status choose_built_in(vl_chat_writer *writer, vl_error *err)
{
    const vl_data_options *options = writer->options;
    const vl_family *family = writer->config->family;
    if (!options->template && !family->template)
        return vl_media_form_find(family->media_form, &writer->media_form, err);
    VL_TRY(
        vl_template_find(options->template ? options->template : family->template, &writer->template, err));
    writer->media_form = writer->template->media_form;
    if (is_given(options->system) && writer->template->has_fixed_system)
        return vl_fail(err, VL_USAGE, "the %s template has a system turn of its own, and takes no --system",
                       writer->template->name);
    return VL_OK;
}

/* Framing tokens */

static vl_status require_tokens(vl_chat_writer *writer, const char *const *tokens, const char *folder,
                                vl_error *err)
{
    for (; *tokens; tokens++)
        if (!vl_framing_add(&writer->framing, writer->tokenizer, *tokens))
            return vl_fail(err, VL_BAD_DATA, "%s: the tokenizer lacks %s, which the %s template needs",
                           folder, *tokens,
                           writer->template ? writer->template->name : writer->config->family->name);
    return VL_OK;
}

static vl_status find_framing(vl_chat_writer *writer, const char *folder, vl_error *err)
{
    if (writer->template)
        VL_TRY(require_tokens(writer, writer->template->framing, folder, err));
    writer->first_media_token = writer->framing.ids.count;
    VL_TRY(require_tokens(writer, writer->media_form->framing, folder, err));
    for (const char *const *token = writer->media_form->optional_framing; token && *token; token++)
        vl_framing_add(&writer->framing, writer->tokenizer, *token);
    const vl_token_ids *tokens = &writer->config->tokens;
    for (int32_t i = 0; i < tokens->end_count; i++) {
        char *end = vl_tokenizer_added_text(writer->tokenizer, tokens->ends[i]);
        if (end)
            vl_framing_add(&writer->framing, writer->tokenizer, end);
        free(end);
    }
    return VL_OK;
}

/* The Jinja template */

static vl_status read_variables(vl_chat_writer *writer, const char *folder, vl_summary *summary,
                                vl_error *err)
{
    const char *text = writer->options->chat_template_kwargs, *name;
    VL_TRY(vl_special_tokens_read(folder, &writer->own.variables, err));
    const char *end = json_string_value(json_object_get(writer->own.variables, "eos_token"));
    if (is_given(end))
        vl_framing_add(&writer->framing, writer->tokenizer, end);
    if (!is_given(text))
        return VL_OK;
    json_t *given = json_loads(text, 0, NULL), *value;
    bool is_usable = json_is_object(given) && !json_object_get(given, "messages") &&
                     !json_object_get(given, "add_generation_prompt");
    json_object_update(writer->own.variables, given);
    json_object_foreach (given, name, value)
        if (!strstr(writer->jinja, name))
            vl_strings_take(
                &summary->warnings,
                vl_format("--chat_template_kwargs gives %s, which the chat template does not use", name));
    json_decref(given);
    return is_usable
               ? VL_OK
               : vl_fail(
                     err, VL_USAGE,
                     "--chat_template_kwargs must be a JSON object, such as {\"enable_thinking\": false}, "
                     "without messages and add_generation_prompt");
}

/* A template's clock stands at the start of the day, so that a sample does not change under a run. */
static struct tm today(void)
{
    const char *fixed = vl_environment("SOURCE_DATE_EPOCH", NULL);
    time_t now = fixed ? (time_t)strtoll(fixed, NULL, 10) : time(NULL);
    struct tm day = {0};
    (fixed ? gmtime_r : localtime_r)(&now, &day);
    day.tm_hour = day.tm_min = day.tm_sec = 0;
    return day;
}

static void forget_jinja(vl_chat_writer *writer)
{
    vl_jinja_free(writer->own.jinja);
    free(writer->own.generation_prompt);
    free(writer->jinja);
    writer->own = (vl_chat_template){.variables = writer->own.variables};
    writer->jinja = NULL;
}

static vl_status study_jinja(vl_chat_writer *writer, vl_error *err)
{
    writer->own.today = today();
    writer->own.media_form = writer->media_form;
    VL_TRY(vl_jinja_parse(writer->jinja, strlen(writer->jinja), &writer->own.jinja, err));
    return vl_learn_habits(&writer->own, &writer->habits, err);
}

static void adopt_family_jinja(vl_chat_writer *writer, const char *fault, vl_summary *summary)
{
    const vl_family *family = writer->config->family;
    forget_jinja(writer);
    writer->jinja = vl_copy_text(family->chat_template);
    vl_strings_take(
        &summary->warnings,
        vl_format("the checkpoint's chat template %s; training uses the %s family's, which is saved "
                  "with the model",
                  fault, family->name));
}

static vl_status open_jinja(vl_chat_writer *writer, const char *folder, const char *adapter,
                            vl_summary *summary, vl_error *err)
{
    const char *file = writer->options->chat_template, *home = vl_template_folder(folder, adapter);
    VL_TRY(file ? vl_chat_template_file_read(file, &writer->jinja, err)
                : vl_chat_template_read(home, &writer->jinja, err));
    if (!file)
        vl_chat_templates_compare(home, &summary->warnings);
    if (!writer->jinja)
        adopt_family_jinja(writer, "is missing", summary);
    VL_TRY(read_variables(writer, vl_text_folder(folder, adapter), summary, err));
    if (study_jinja(writer, err) != VL_OK) {
        vl_error_locate(err, file ? "%s" : "%s: its chat template", file ? file : home);
        return file ? VL_BAD_DATA : vl_error_advise(err, "pass another as --chat_template");
    }
    if (!writer->habits.writes_chats && file)
        return vl_fail(err, VL_BAD_DATA, "%s: the template does not write the text of a chat's messages",
                       file);
    if (!writer->habits.writes_chats) {
        adopt_family_jinja(writer, "writes no chats, as a base model's", summary);
        VL_TRY(study_jinja(writer, err));
    }
    if (!vl_learn_framing(&writer->own, writer->tokenizer, &writer->framing))
        vl_strings_add(
            &summary->warnings,
            "the chat template writes no end token after a chat's last answer, so the model does not "
            "learn to stop; pass one that does as --chat_template");
    return VL_OK;
}

static void compare_with_built_in(vl_chat_writer *writer)
{
    const char *family_text = writer->config->family->chat_template;
    if (!writer->template)
        return;
    writer->uses_built_in = !writer->options->chat_template &&
                            !is_given(writer->options->chat_template_kwargs) &&
                            (is_published_standard(writer->template, writer->jinja) ||
                             (family_text && strcmp(writer->jinja, family_text) == 0));
    writer->is_standard = writer->uses_built_in || writes_as_built_in(writer);
}

/* With the special tokens that it may write. */
static uint64_t jinja_hash(const vl_chat_writer *writer)
{
    uint64_t hash = XXH3_64bits(writer->jinja, strlen(writer->jinja));
    const char *name;
    json_t *value;
    json_object_foreach (writer->own.variables, name, value)
        if (json_is_string(value) && strstr(writer->jinja, name))
            hash += XXH3_64bits_withSeed(json_string_value(value), json_string_length(value),
                                         XXH3_64bits(name, strlen(name)));
    return hash;
}

static void describe(const vl_chat_writer *writer, vl_summary *summary)
{
    vl_fingerprint *fingerprint = &summary->fingerprint;
    if (!writer->jinja || writer->is_standard)
        vl_fingerprint_set(fingerprint, "template", "%s", writer->template->name);
    else
        vl_fingerprint_set(fingerprint, "template", "the chat template with hash %016" PRIx64,
                           jinja_hash(writer));
    if (!writer->habits.writes_date)
        return;
    const struct tm *day = &writer->own.today;
    vl_fingerprint_set(fingerprint, "the chat template's date", "%d-%02d-%02d", day->tm_year + 1900,
                       day->tm_mon + 1, day->tm_mday);
    if (!vl_environment("SOURCE_DATE_EPOCH", NULL))
        vl_strings_add(&summary->warnings,
                       "the chat template writes today's date, so the samples will be others "
                       "tomorrow; set SOURCE_DATE_EPOCH to resume on another day");
}

/* A chat without text holds nothing else. */
static void learn_phrases(vl_chat_writer *writer)
{
    vl_conversation chat = vl_probe_chat("UA");
    vl_sequence sequence = {.new_phrases = &writer->phrases};
    vl_chat_write(writer, &chat, NULL, &sequence, &(vl_error){0});
    vl_sequence_free(&sequence);
    vl_conversation_free(&chat);
}

vl_status vl_chat_writer_open(vl_chat_writer *writer, const char *folder, const char *adapter,
                              vl_summary *summary, vl_error *err)
{
    const vl_data_options *options = writer->options;
    if (options->system && vl_utf8_prefix(options->system, strlen(options->system)) < strlen(options->system))
        return vl_fail(err, VL_USAGE, "--system is not UTF-8");
    VL_TRY(choose_built_in(writer, err));
    VL_TRY(find_framing(writer, vl_text_folder(folder, adapter), err));
    if (!options->template && (options->chat_template || writer->config->family->chat_template)) {
        VL_TRY(open_jinja(writer, folder, adapter, summary, err));
        compare_with_built_in(writer);
    } else if (options->chat_template || is_given(options->chat_template_kwargs)) {
        return vl_fail(err, VL_USAGE,
                       "the built-in template %s is in force, which takes no --chat_template%s",
                       writer->template->name, options->chat_template ? "" : "_kwargs");
    }
    describe(writer, summary);
    learn_phrases(writer);
    return VL_OK;
}

void vl_chat_append_key(const vl_chat_writer *writer, vl_buffer *key)
{
    if (writer->is_standard && !is_published_standard(writer->template, writer->jinja))
        vl_buffer_printf(key, "\n%016" PRIx64, jinja_hash(writer));
}

void vl_chat_report(const vl_chat_writer *writer, vl_notice notice, int64_t records, const char *place,
                    vl_summary *summary)
{
    vl_strings_take(&summary->warnings, records == 1 ? vl_format("%s: %s", place, vl_notice_text(notice))
                                                     : vl_format("%s and %" PRId64 " more: %s", place,
                                                                 records - 1, vl_notice_text(notice)));
    if (notice == VL_NOTICE_TOOLS)
        summary->chat_template = vl_copy_text(writer->config->family->chat_template);
}

void vl_chat_complete_summary(const vl_chat_writer *writer, vl_summary *summary)
{
    if (writer->jinja && !summary->chat_template)
        summary->chat_template = vl_copy_text(writer->jinja);
    if (is_given(writer->options->chat_template_kwargs))
        summary->chat_template_kwargs = vl_copy_text(writer->options->chat_template_kwargs);
}

void vl_chat_writer_close(vl_chat_writer *writer)
{
    forget_jinja(writer);
    json_decref(writer->own.variables);
    vl_phrases_free(&writer->phrases);
    vl_framing_free(&writer->framing);
}
