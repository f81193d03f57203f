#include "shared/model/identity.h"

#include "shared/model/family.h"
#include "shared/model/folder.h"

#include <inttypes.h>
#include <stdlib.h>

void vl_model_describe(const vl_model_config *config, const vl_tokenizer *tokenizer,
                       vl_fingerprint *fingerprint)
{
    const vl_tower_config *tower = &config->tower;
    vl_fingerprint_set(fingerprint, "the model family", "%s", config->family->name);
    vl_fingerprint_set(fingerprint, "tokenizer", "%016" PRIx64, vl_tokenizer_hash(tokenizer));
    vl_fingerprint_set(fingerprint, "the patch", "%d pixels, %d frames, merged by %d", tower->patch_size,
                       tower->temporal_patch_size, tower->merge_size);
    if (tower->tokens_per_second > 0)
        vl_fingerprint_set(fingerprint, "tokens_per_second", "%g", tower->tokens_per_second);
}

static vl_status describe_folder(const char *folder, const vl_strings *added_tokens,
                                 vl_fingerprint *fingerprint, vl_error *err)
{
    vl_model_config config;
    vl_tokenizer *tokenizer;
    VL_TRY(vl_model_config_read(folder, &config, err));
    VL_TRY(vl_tokenizer_open(folder, &tokenizer, err));
    for (size_t i = 0; i < added_tokens->count; i++)
        if (added_tokens->items[i][0])
            vl_tokenizer_add(tokenizer, added_tokens->items[i]);
    vl_model_describe(&config, tokenizer, fingerprint);
    vl_tokenizer_close(tokenizer);
    return VL_OK;
}

vl_status vl_model_check_summary(const vl_model_options *options, const vl_summary *summary, vl_error *err)
{
    if (!options->model_name_or_path)
        return VL_OK;
    char *folder;
    VL_TRY(vl_model_folder(options, VL_WITHOUT_WEIGHTS, &folder, err));
    vl_fingerprint own = {0}, prepared = {0};
    vl_status status = describe_folder(folder, &summary->added_tokens, &own, err);
    for (size_t i = 0; i < own.count; i++) {
        const char *value = vl_fingerprint_get(&summary->fingerprint, own.items[i].name);
        if (value)
            vl_fingerprint_set(&prepared, own.items[i].name, "%s", value);
    }
    if (status == VL_OK)
        status =
            vl_fingerprint_compare(&prepared, "in the prepared data", &own, "for --model_name_or_path", err);
    vl_fingerprint_free(&prepared);
    vl_fingerprint_free(&own);
    free(folder);
    return status;
}
