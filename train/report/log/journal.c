#include "train/report/log/journal.h"

#include "shared/base/log.h"
#include "shared/files/files.h"
#include "train/page/answers.h"
#include "train/report/log/tensorboard.h"

#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

typedef struct {
    char *path;
    int fd;
    int64_t size;
} growing_file;

struct vl_journal {
    growing_file metrics, events;
    char *skipped_path, *review_path, *examples_path;
    bool warned;
};

static vl_status start_file(growing_file *file, const char *folder, const char *name,
                            const vl_buffer *content, vl_error *err)
{
    file->path = vl_path_join(folder, name);
    VL_TRY(vl_folder_make(folder, err));
    file->fd = open(file->path, O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0666);
    if (file->fd < 0)
        return vl_fail_errno(err, "create", file->path);
    file->size = (int64_t)content->size;
    return vl_write_at(file->fd, file->path, content->data, content->size, 0, err);
}

static void warn_once(vl_journal *journal, const vl_error *err)
{
    if (!journal->warned)
        vl_warn("%s; training goes on", err->message);
    journal->warned = true;
}

static void append(vl_journal *journal, growing_file *file, const vl_buffer *content)
{
    vl_error err;
    if (vl_write_at(file->fd, file->path, content->data, content->size, file->size, &err) == VL_OK)
        file->size += (int64_t)content->size;
    else
        warn_once(journal, &err);
}

static void append_line(vl_buffer *out, const json_t *entry)
{
    char *line = json_dumps(entry, 0);
    vl_buffer_printf(out, "%s\n", line ? line : "{}");
    free(line);
}

static vl_status start_events(vl_journal *journal, const vl_training_options *options, int64_t step,
                              vl_error *err)
{
    char *folder =
        options->logging_dir ? vl_copy_text(options->logging_dir) : vl_path_join(options->output_dir, "runs");
    char *name = vl_events_file_name();
    vl_buffer start = {0};
    vl_events_append_start(&start, step ? step + 1 : 0);
    vl_status status = start_file(&journal->events, folder, name, &start, err);
    vl_buffer_free(&start);
    free(name);
    free(folder);
    return status;
}

vl_status vl_journal_open(const vl_training_options *options, const vl_run_record *record, vl_journal **out,
                          vl_error *err)
{
    vl_journal *journal = vl_allocate(1, sizeof *journal);
    journal->metrics.fd = journal->events.fd = -1;
    journal->skipped_path = vl_path_join(options->output_dir, "skipped.jsonl");
    journal->review_path = vl_path_join(options->output_dir, VL_REVIEW_FILE);
    journal->examples_path = vl_path_join(options->output_dir, VL_TRAINED_ANSWERS_FILE);
    if (record->step == 0)
        unlink(journal->examples_path);
    if (record->evaluated_step < 0)
        unlink(journal->review_path); /* an earlier run's */
    vl_buffer lines = {0};
    for (size_t i = 0; i < json_array_size(record->history); i++)
        append_line(&lines, json_array_get(record->history, i));
    vl_status status = start_file(&journal->metrics, options->output_dir, "metrics.jsonl", &lines, err);
    vl_buffer_free(&lines);
    if (status == VL_OK && (vl_strings_find(&options->report_to, "tensorboard") >= 0 ||
                            vl_strings_find(&options->report_to, "all") >= 0))
        status = start_events(journal, options, record->step, err);
    if (status == VL_OK)
        *out = journal;
    else
        vl_journal_close(journal);
    return status;
}

static void close_file(growing_file *file)
{
    if (file->fd >= 0)
        close(file->fd);
    free(file->path);
}

void vl_journal_close(vl_journal *journal)
{
    if (!journal)
        return;
    close_file(&journal->metrics);
    close_file(&journal->events);
    free(journal->skipped_path);
    free(journal->review_path);
    free(journal->examples_path);
    free(journal);
}

/* With transformers' tags: train/loss, eval/loss. */
static void append_scalars(vl_buffer *out, json_t *entry)
{
    int64_t step = json_integer_value(json_object_get(entry, "step"));
    for (void *at = json_object_iter(entry); at; at = json_object_iter_next(entry, at)) {
        const char *key = json_object_iter_key(at);
        if (strcmp(key, "step") == 0 || !json_is_number(json_object_iter_value(at)))
            continue;
        char *tag = vl_starts_with(key, "eval_") ? vl_format("eval/%s", key + strlen("eval_"))
                                                 : vl_format("train/%s", key);
        vl_events_append_scalar(out, tag, step, json_number_value(json_object_iter_value(at)));
        free(tag);
    }
}

void vl_journal_add(vl_journal *journal, json_t *entry)
{
    if (!journal)
        return;
    vl_buffer content = {0};
    append_line(&content, entry);
    append(journal, &journal->metrics, &content);
    if (journal->events.fd >= 0) {
        vl_buffer_truncate(&content, 0);
        append_scalars(&content, entry);
        append(journal, &journal->events, &content);
    }
    vl_buffer_free(&content);
}

void vl_journal_keep_review(vl_journal *journal, int64_t step, json_t *review)
{
    if (!journal || !review)
        return;
    json_object_set_new(review, "step", json_integer(step));
    vl_error err;
    if (vl_json_write(journal->review_path, review, &err) != VL_OK)
        warn_once(journal, &err);
}

void vl_journal_keep_examples(vl_journal *journal, int64_t step, json_t *examples)
{
    if (!journal)
        return;
    json_t *review = json_pack("{s:I, s:O}", "step", (json_int_t)step, "examples", examples);
    vl_error err;
    if (vl_json_write(journal->examples_path, review, &err) != VL_OK)
        warn_once(journal, &err);
    json_decref(review);
}

void vl_journal_list_skipped(vl_journal *journal, const vl_summary *summary, const vl_run_record *record)
{
    if (!journal)
        return;
    vl_buffer lines = {0};
    for (size_t i = 0; i < summary->skipped.count; i++)
        vl_skipped_append_line(&summary->skipped.items[i], &lines);
    for (size_t i = 0; i < json_array_size(record->skipped); i++)
        append_line(&lines, json_array_get(record->skipped, i));
    vl_error err;
    if (!lines.size)
        unlink(journal->skipped_path);
    else if (vl_file_write(journal->skipped_path, lines.data, lines.size, &err) != VL_OK)
        warn_once(journal, &err);
    vl_buffer_free(&lines);
}
