/* ms-swift's format: the default one, with more names for a question and its answer, and with paths that are
 * tried as they stand. */
#include "prep/records/fields.h"
#include "prep/records/reader.h"

/* Gives the first of `others` that the record has the first of `usual`, unless it has one of those. */
static void rename_other(json_t *record, const char *const *usual, const char *const *others)
{
    for (const char *const *name = usual; *name; name++)
        if (vl_member(record, *name))
            return;
    while (*others && !vl_member(record, *others))
        others++;
    if (*others) {
        json_object_set(record, *usual, vl_member(record, *others));
        json_object_del(record, *others);
    }
}

static vl_status read_record(const vl_reading *reading, vl_conversation *conversation, vl_error *err)
{
    static const char *const questions[] = {"query", "question", "prompt", "instruction", NULL};
    static const char *const answers[] = {"response", "answer", "answers", "output", "completion", NULL};
    json_t *record = conversation->record;
    if (!vl_either_member(record, "messages", "conversations") && !vl_member(record, "conversation")) {
        rename_other(record, questions, (const char *const[]){"input", "problem", NULL});
        rename_other(
            record, answers,
            (const char *const[]){"targets", "target", "answer_key", "solution", "text", "content", NULL});
    }
    return vl_chat_reader.read(reading, conversation, err);
}

const vl_reader vl_ms_swift_reader = {.name = "ms-swift", .read = read_record, .tries_paths_as_given = true};
