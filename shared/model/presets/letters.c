#include "shared/model/presets/presets.h"

#include "shared/files/files.h"
#include "shared/text/tokenizers/byte_level.h"
#include "shared/text/tokenizers/sentencepiece.h"

#include <stdio.h>

enum { LETTERS = 26, STARTS = LETTERS + 1, LONGEST_RUN = 8 };

/* Runs 0 to 26 are a space and each letter. Every later one is an earlier one and a letter. */
static size_t spell_run(int32_t number, char text[LONGEST_RUN])
{
    if (number < STARTS) {
        text[0] = (char)(number ? 'a' + number - 1 : ' ');
        return 1;
    }
    size_t size = spell_run((number - STARTS) / LETTERS, text);
    text[size] = (char)('a' + (number - STARTS) % LETTERS);
    return size + 1;
}

static json_t *byte_level_model(int32_t size)
{
    json_t *vocabulary = json_object(), *merges = json_array();
    vl_buffer token = {0};
    for (int32_t id = 0; id < size; id++) {
        char run[LONGEST_RUN] = {(char)id};
        size_t length = id < 256 ? 1 : spell_run(id - 256 + STARTS, run);
        vl_buffer_truncate(&token, 0);
        vl_byte_level_spell(&token, run, length);
        json_object_set_new(vocabulary, token.data, json_integer(id));
        if (id >= 256)
            json_array_append_new(merges,
                                  json_sprintf("%.*s %c", (int)token.size - 1, token.data, run[length - 1]));
    }
    vl_buffer_free(&token);
    return json_pack("{s:s, s:o, s:o}", "type", "BPE", "vocab", vocabulary, "merges", merges);
}

json_t *vl_letters_byte_level(const char *const *special, int count, int32_t first, json_t *normalizer,
                              json_t *pre_tokenizer)
{
    json_t *added = json_array();
    for (int i = 0; i < count; i++) {
        json_t *entry = vl_special_token_entry(special[i]);
        json_object_set_new(entry, "id", json_integer(first + i));
        json_array_append_new(added, entry);
    }
    return json_pack("{s:s, s:o, s:o?, s:o, s:o, s:o, s:o}", "version", "1.0", "added_tokens", added,
                     "normalizer", normalizer, "pre_tokenizer", pre_tokenizer, "post_processor",
                     vl_byte_level_step(false), "decoder", vl_byte_level_step(false), "model",
                     byte_level_model(first));
}

vl_status vl_tokenizer_file_write(const char *folder, const char *name, json_t *content, vl_error *err)
{
    vl_status status = vl_json_write_in(folder, name, content, err);
    json_decref(content);
    return status;
}

vl_status vl_letters_sentencepiece_write(int32_t vocabulary, const char *folder, vl_error *err)
{
    static const char *const control[] = {"<unk>", "<s>", "</s>"};
    const int32_t first_byte = VL_COUNT(control), first_run = first_byte + 256;
    vl_buffer file = {0};
    for (int32_t id = 0; id < vocabulary; id++) {
        char text[LONGEST_RUN] = "";
        if (id < first_byte) {
            vl_sentencepiece_append(&file, control[id], 0, id ? VL_PIECE_CONTROL : VL_PIECE_UNKNOWN);
        } else if (id < first_run) {
            snprintf(text, sizeof text, "<0x%02X>", (uint8_t)(id - first_byte));
            vl_sentencepiece_append(&file, text, 0, VL_PIECE_BYTE);
        } else {
            spell_run(id - first_run, text);
            vl_sentencepiece_append(&file, text, (float)-id, VL_PIECE_NORMAL);
        }
    }
    vl_sentencepiece_append_settings(&file);
    vl_status status = vl_file_write_in(folder, "tokenizer.model", file.data, file.size, err);
    vl_buffer_free(&file);
    VL_TRY(status);
    return vl_tokenizer_file_write(folder, "tokenizer_config.json",
                                   json_pack("{s:s, s:s, s:s, s:s}", "tokenizer_class", "LlamaTokenizer",
                                             "unk_token", control[0], "bos_token", control[1], "eos_token",
                                             control[2]),
                                   err);
}
