/* LLaMA-Factory's format. --data_path is its dataset_info.json, whose entries say where each data set lies
 * and what its fields are called. A record gets the default format's names, and is read as that. */
#include "prep/records/fields.h"
#include "prep/records/reader.h"
#include "prep/records/remote.h"
#include "shared/files/files.h"
#include "shared/files/json.h"
#include "shared/options/catalog.h"

#include <stdlib.h>
#include <string.h>

/* An entry that lists any "columns" has only those. */
static const struct {
    const char *key, *usual, *ours;
    const char *formatting; /* NULL for all */
} columns[] = {
    {"prompt", "instruction", "instruction", "alpaca"},
    {"query", "input", "input", "alpaca"},
    {"response", "output", "output", "alpaca"},
    {"history", NULL, "history", "alpaca"},
    {"messages", "conversations", "messages", "sharegpt|openai"},
    {"system", NULL, "system"},
    {"tools", NULL, "tools"},
    {"images", NULL, "images"},
    {"videos", NULL, "videos"},
    {"audios", NULL, "audios"},
    {"chosen", NULL, "chosen"},
    {"rejected", NULL, "rejected"},
    {"kto_tag", NULL, "kto_tag"},
};

static const vl_pair role_tags[] = {{"user_tag", "user"},
                                    {"assistant_tag", "assistant"},
                                    {"observation_tag", "observation"},
                                    {"function_tag", "function_call"},
                                    {"system_tag", "system"}};

static const char *text_of(const json_t *object, const char *key, const char *otherwise)
{
    const char *text = json_string_value(json_object_get(object, key));
    return text ? text : otherwise;
}

/* The entries that the options name: those for training, and then those for evaluation. */
static vl_status read_entries(const vl_data_options *options, json_t **entries, vl_error *err)
{
    const vl_llama_factory_options *own = &options->llama_factory;
    *entries = json_array();
    if (options->data_path.count != 1 || !own->dataset_names.count || options->eval_path.count ||
        options->data_weights.count)
        return vl_fail(
            err, VL_USAGE,
            "this format takes one dataset_info.json as --data_path, and its entries as --dataset_names "
            "and --eval_dataset_names; it takes no --eval_path or --data_weights");
    const char *path = options->data_path.items[0];
    json_t *info;
    VL_TRY(vl_json_read(path, &info, err));
    vl_status status = VL_OK;
    for (size_t i = 0; status == VL_OK && i < own->dataset_names.count + own->eval_dataset_names.count; i++) {
        const char *name = i < own->dataset_names.count
                               ? own->dataset_names.items[i]
                               : own->eval_dataset_names.items[i - own->dataset_names.count];
        json_t *entry = json_object_get(info, name);
        if (!json_is_object(entry))
            status = vl_fail(err, VL_USAGE, "%s has no data set called %s", path, name);
        else if (vl_alternative_index("alpaca|sharegpt|openai", text_of(entry, "formatting", "alpaca")) < 0)
            status = vl_fail(err, VL_USAGE, "%s: %s: \"formatting\" must be alpaca, sharegpt or openai", path,
                             name);
        else if (!text_of(entry, "file_name", NULL) && !text_of(entry, "hf_hub_url", NULL) &&
                 !text_of(entry, "cloud_file_name", NULL))
            status =
                vl_fail(err, VL_USAGE,
                        "%s: %s has no \"file_name\", \"hf_hub_url\" or \"cloud_file_name\"; vltune runs no "
                        "script, and downloads from no other hub",
                        path, name);
        json_array_append(*entries, entry);
    }
    json_decref(info);
    return status;
}

static char *pattern_of(const json_t *entry, const char *folder)
{
    const char *hub = text_of(entry, "hf_hub_url", NULL), *cloud = text_of(entry, "cloud_file_name", NULL);
    if (!hub)
        return cloud ? vl_copy_text(cloud) : vl_path_join(folder, text_of(entry, "file_name", ""));
    const char *below = text_of(entry, "folder", text_of(entry, "subset", ""));
    const char *split = text_of(entry, "split", NULL);
    return vl_format("hf://datasets/%s%s%s%s%s%s", hub, *below ? "/" : "", below, split ? "/**/" : "",
                     split ? split : "", split ? "*" : "");
}

static vl_status add_files(const vl_data_options *options, const json_t *entry, uint32_t number,
                           vl_data_files *files, vl_error *err)
{
    vl_split split = number < options->llama_factory.dataset_names.count ? VL_TRAIN_SPLIT : VL_EVAL_SPLIT;
    char *folder = vl_path_folder(options->data_path.items[0]), *pattern = pattern_of(entry, folder);
    const char *media = options->image_folder            ? options->image_folder
                        : vl_member(entry, "hf_hub_url") ? NULL
                                                         : folder;
    int64_t count = json_integer_value(json_object_get(entry, "num_samples"));
    vl_strings paths = {0};
    vl_status status = vl_data_paths(options, pattern, split, &paths, err);
    for (size_t i = 0; i < paths.count; i++) {
        vl_data_file *file = vl_data_files_add(files, paths.items[i], media, split);
        file->data_set = number;
        if (count > 0)
            file->selection = vl_select_exactly(count, i, paths.count);
    }
    vl_strings_free(&paths);
    free(pattern);
    free(folder);
    return status;
}

static vl_status list_files(const vl_data_options *options, vl_data_files *files, vl_error *err)
{
    json_t *entries;
    vl_status status = read_entries(options, &entries, err);
    if (status == VL_OK)
        vl_data_files_add(files, options->data_path.items[0], NULL, VL_TRAIN_SPLIT)->is_companion = true;
    for (uint32_t i = 0; status == VL_OK && i < json_array_size(entries); i++)
        status = add_files(options, json_array_get(entries, i), i, files, err);
    json_decref(entries);
    return status;
}

static vl_status open_entries(const vl_data_options *options, vl_data_files *files, void **state,
                              vl_error *err)
{
    (void)files;
    json_t *entries;
    vl_status status = read_entries(options, &entries, err);
    *state = entries;
    return status;
}

static void close_entries(void *state)
{
    json_decref(state);
}

static void rename_key(json_t *object, const char *from, const char *to)
{
    if (strcmp(from, to) != 0 && json_object_get(object, from)) {
        json_object_set(object, to, json_object_get(object, from));
        json_object_del(object, from);
    }
}

static void untag(const json_t *tags, json_t *message)
{
    rename_key(message, text_of(tags, "role_tag", "from"), "role");
    rename_key(message, text_of(tags, "content_tag", "value"), "content");
    const char *role = text_of(message, "role", NULL);
    for (size_t i = 0; role && i < VL_COUNT(role_tags); i++)
        if (strcmp(role, text_of(tags, role_tags[i].from, role_tags[i].to)) == 0) {
            json_object_set_new(message, "role", json_string(role_tags[i].to));
            return;
        }
}

static vl_status read_record(const vl_reading *reading, vl_conversation *conversation, vl_error *err)
{
    json_t *record = conversation->record;
    if (!json_is_object(record))
        return vl_chat_reader.read(reading, conversation, err);
    const json_t *entry = json_array_get(reading->state, reading->file->data_set);
    const json_t *listed = vl_member(entry, "columns"), *tags = vl_member(entry, "tags");
    json_t *renamed = json_object();
    for (size_t i = 0; i < VL_COUNT(columns); i++) {
        const char *theirs = listed ? text_of(listed, columns[i].key, NULL) : columns[i].usual;
        const char *formatting = columns[i].formatting;
        if (!theirs ||
            (formatting && vl_alternative_index(formatting, text_of(entry, "formatting", "alpaca")) < 0))
            continue;
        json_object_set(renamed, columns[i].ours, vl_member(record, theirs));
        json_object_del(record, theirs);
    }
    json_object_set(renamed, "id", vl_member(record, "id"));
    vl_add_other_keys(record, (const char *const[]){"id", NULL}, "", &conversation->unused);
    json_decref(record);
    conversation->record = renamed;

    json_t *messages = vl_member(renamed, "messages");
    for (size_t i = 0; i < json_array_size(messages); i++)
        untag(tags, json_array_get(messages, i));
    untag(tags, vl_member(renamed, "chosen"));
    untag(tags, vl_member(renamed, "rejected"));
    if (vl_chat_reader.read(reading, conversation, err) == VL_OK)
        return VL_OK;
    if (conversation->unused.count)
        vl_error_advise(err, "its entry in dataset_info.json names no column \"%.80s\"",
                        conversation->unused.items[0]);
    return err->status;
}

const vl_reader vl_llama_factory_reader = {
    .name = "llama-factory",
    .read = read_record,
    .list_files = list_files,
    .open = open_entries,
    .close = close_entries,
    .tries_paths_as_given = true,
};
