#include "shared/options/unknown.h"

#include "shared/options/catalog.h"

#include <string.h>

enum { MOST_TYPOS = 2, LISTED_BYTES = 1700 };

/* Other tools' names, which no likeness of spelling would find. */
static const vl_pair synonyms[] = {
    {"model|model_id|model_name|model_path|base_model", "model_name_or_path"},
    {"data|dataset|dataset_name|train_file", "data_path"},
    {"val_dataset|eval_dataset|validation_file", "eval_path"},
    {"lr", "learning_rate"},
    {"batch_size|train_batch_size|micro_batch_size", "per_device_train_batch_size"},
    {"epochs|num_epochs", "num_train_epochs"},
    {"cutoff_len|max_seq_length", "model_max_length"},
    {"lora|use_lora|use_peft", "lora_enable"},
    {"load_in_4bit|load_in_8bit|quantization_bit|quant_bits", "bits"},
    {"freeze_vit|freeze_visual_encoder", "freeze_vision_tower"},
    {"freeze_aligner|freeze_multi_modal_projector", "freeze_merger"},
    {"predict_with_generate", "metrics"},
    {"preprocessing_num_workers|dataset_num_proc", "threads"},
    {"stage", "task"},
};

static const char turning_words[] = "freeze|unfreeze|ignore|drop|disable|exclude|min|max|only|no";

bool vl_is_known(const vl_assignment *assignment)
{
    const char *name = assignment->name;
    bool is_negated = vl_starts_with(name, "no_") && assignment->words.count == 0;
    const vl_option *negated = is_negated ? vl_catalog_find(name + strlen("no_")).row : NULL;
    return vl_catalog_find(name).row ||
           (negated && (negated->type == VL_SWITCH || negated->type == VL_UNUSED));
}

/* One letter is missing, added or swapped with the next, or in a longer word replaced. */
static bool is_typo(const char *typed, const char *word)
{
    size_t size = strlen(word);
    for (; *word && *typed == *word; word++)
        typed++;
    return size >= 3 &&
           ((*word && strcmp(typed, word + 1) == 0) || (*typed && strcmp(typed + 1, word) == 0) ||
            (*typed && *word && size > 3 && strcmp(typed + 1, word + 1) == 0) ||
            (*typed && *word && typed[0] == word[1] && typed[1] == word[0] &&
             strcmp(typed + 2, word + 2) == 0));
}

static bool is_misspelt(const vl_strings *typed, const vl_strings *name)
{
    int typos = 0;
    for (size_t i = 0; typed->count == name->count && i < typed->count; i++)
        if (strcmp(typed->items[i], name->items[i]) != 0)
            typos += is_typo(typed->items[i], name->items[i]) ? 1 : MOST_TYPOS + 1;
    return typed->count == name->count && typos <= MOST_TYPOS;
}

static bool is_part(const vl_strings *typed, const vl_strings *name)
{
    size_t found = 0;
    for (size_t i = 0; i < name->count && found < typed->count; i++)
        found += strcmp(typed->items[found], name->items[i]) == 0;
    return found == typed->count;
}

/* As --decay is of --weight_decay. */
static bool is_shortened(const vl_strings *typed, const vl_strings *name)
{
    for (size_t i = 0; i < name->count; i++)
        if (vl_alternative_index(turning_words, name->items[i]) >= 0 &&
            vl_strings_find(typed, name->items[i]) < 0)
            return false;
    return is_part(typed, name);
}

static bool is_run_together(const vl_strings *typed, const vl_strings *name)
{
    vl_strings both = {0};
    vl_strings_take(&both, vl_strings_join(typed, ""));
    vl_strings_take(&both, vl_strings_join(name, ""));
    bool is_same = strcmp(both.items[0], both.items[1]) == 0;
    vl_strings_free(&both);
    return is_same;
}

/* NULL unless exactly one option with an effect is like it. */
static const char *only_one(const vl_strings *typed, bool (*is_like)(const vl_strings *, const vl_strings *))
{
    const char *found = NULL;
    int count = 0;
    vl_catalog_entry entry;
    for (size_t i = 0; (entry = vl_catalog_at(i)).row; i++) {
        vl_strings words = {0};
        vl_strings_split(&words, entry.row->name, "_");
        if (entry.row->type != VL_UNUSED && is_like(typed, &words)) {
            found = entry.row->name;
            count++;
        }
        vl_strings_free(&words);
    }
    return count == 1 ? found : NULL;
}

/* The option that was probably meant, or NULL. It never differs from `name` in a word that turns the sense.
 */
static const char *nearest_option(const char *name)
{
    for (size_t i = 0; i < VL_COUNT(synonyms); i++)
        if (vl_alternative_index(synonyms[i].from, name) >= 0)
            return synonyms[i].to;
    vl_strings typed = {0};
    vl_strings_split(&typed, name, "_");
    const char *nearest = only_one(&typed, is_run_together);
    nearest = nearest ? nearest : only_one(&typed, is_misspelt);
    if (!nearest && only_one(&typed, is_part))
        nearest = only_one(&typed, is_shortened);
    vl_strings_free(&typed);
    return nearest;
}

/* The place of a file's key, without the file's name where the key before it has shown that. */
static const char *short_place(const vl_assignment *at, const vl_assignment *before)
{
    size_t prefix = at->place[0] == '-' ? 0 : strlen(at->place) - strlen(at->name);
    return before && strncmp(before->place, at->place, prefix) == 0 ? at->place + prefix : at->place;
}

vl_status vl_refuse_unknown(const vl_assignments *unknown, vl_error *err)
{
    const vl_assignment *first = unknown->items;
    if (unknown->count == 1) {
        const char *nearest = nearest_option(first->name);
        return vl_fail(err, VL_USAGE, "%s: unknown option%s%s", first->place,
                       nearest ? "; the nearest is --" : "", nearest ? nearest : "");
    }
    vl_buffer list = {0};
    size_t listed = 0;
    for (; listed < unknown->count && list.size < LISTED_BYTES; listed++) {
        const vl_assignment *at = first + listed;
        const char *nearest = nearest_option(at->name);
        vl_buffer_printf(&list, "%s%s", listed ? ", " : "", short_place(at, listed ? at - 1 : NULL));
        if (nearest)
            vl_buffer_printf(&list, " (the nearest is --%s)", nearest);
    }
    vl_error_set(err, VL_USAGE, "%zu unknown options: %s%s", unknown->count, list.data,
                 listed < unknown->count ? ", and more" : "");
    vl_buffer_free(&list);
    return VL_USAGE;
}
