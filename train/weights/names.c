#include "train/weights/names.h"

#include <stdlib.h>
#include <string.h>

static const char *after(const char *text, const char *prefix)
{
    return vl_starts_with(text, prefix) ? text + strlen(prefix) : NULL;
}

static char *without_peft_parts(const char *stored_name)
{
    const char *unwrapped = after(stored_name, VL_PEFT_PREFIX);
    vl_strings parts = {0}, kept = {0};
    vl_strings_split(&parts, unwrapped ? unwrapped : stored_name, ".");
    for (size_t i = 0; i < parts.count; i++) {
        const char *part = parts.items[i];
        /* An adapter in a base layer is the inner of two, and the word tells them apart. */
        bool wraps = strcmp(part, "base_layer") == 0 &&
                     !(i + 1 < parts.count && vl_starts_with(parts.items[i + 1], "lora_"));
        if (!wraps && strcmp(part, "default") != 0 && strcmp(part, "modules_to_save") != 0)
            vl_strings_add(&kept, part);
    }
    char *name = vl_strings_join(&kept, ".");
    vl_strings_free(&parts);
    vl_strings_free(&kept);
    return name;
}

/* The rename of which the name already has the form in memory, or NULL. */
static const vl_rename *rename_to(const vl_family *family, const char *name)
{
    for (const vl_rename *rename = family->renames; rename && rename->stored; rename++)
        if (vl_starts_with(name, rename->in_memory))
            return rename;
    return NULL;
}

char *vl_memory_name(const vl_family *family, const char *stored_name)
{
    char *name = without_peft_parts(stored_name);
    if (rename_to(family, name))
        return name;
    for (const vl_rename *rename = family->renames; rename && rename->stored; rename++)
        if (vl_starts_with(name, rename->stored)) {
            char *renamed = vl_format("%s%s", rename->in_memory, name + strlen(rename->stored));
            free(name);
            return renamed;
        }
    return name;
}

char *vl_published_name(const vl_family *family, const char *memory_name)
{
    const vl_rename *rename = family->publishes_stored_names ? rename_to(family, memory_name) : NULL;
    return rename ? vl_format("%s%s", rename->stored, memory_name + strlen(rename->in_memory))
                  : vl_copy_text(memory_name);
}

char *vl_adapted_module(const char *memory_name)
{
    const char *end = strstr(memory_name, ".lora_");
    return end ? vl_duplicate(memory_name, (size_t)(end - memory_name)) : NULL;
}

char *vl_module_of(const char *memory_name)
{
    const char *end = strrchr(memory_name, '.');
    return vl_duplicate(memory_name, end ? (size_t)(end - memory_name) : 0);
}

bool vl_is_embedding_name(const char *memory_name)
{
    return vl_ends_with(memory_name, "embed_tokens.weight");
}

bool vl_is_head_name(const char *memory_name)
{
    return vl_ends_with(memory_name, "lm_head.weight");
}

bool vl_is_redundant_name(const char *stored_name)
{
    return vl_ends_with(stored_name, ".inv_freq") || vl_ends_with(stored_name, ".position_ids") ||
           strstr(stored_name, "loss_fn.") || strstr(stored_name, ".original_module.");
}
