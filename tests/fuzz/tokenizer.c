/* The tokenizers. The input is tried as a text, as tokenizer.json, and as the end of a tokenizer.model. */
#include "shared/text/tokenizer.h"
#include "shared/files/files.h"
#include "shared/model/presets/presets.h"
#include "shared/text/tokenizers/byte_level.h"
#include "shared/text/tokenizers/sentencepiece.h"

#include <stdlib.h>
#include <string.h>

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

static const char sample[] = "It's <|im_end|> e\xcc\x81 \xe4\xb8\xad  12\n";

static vl_tokenizer *bytes_tokenizer, *pieces_tokenizer;
static vl_buffer pieces_file;

static vl_tokenizer *make_tokenizer(const char *preset, const char *folder)
{
    vl_model_config config;
    vl_tokenizer *tokenizer;
    vl_error err;
    VL_ASSERT(vl_preset_config(preset, &config, &err) == VL_OK);
    config.decoder.vocabulary = 320;
    VL_ASSERT(config.family->write_preset_tokenizer(&config, folder, &err) == VL_OK);
    VL_ASSERT(vl_tokenizer_open(folder, &tokenizer, &err) == VL_OK);
    return tokenizer;
}

static void set_up(void)
{
    char folder[] = "/tmp/vltune-fuzz-XXXXXX";
    vl_error err;
    VL_ASSERT(mkdtemp(folder));
    bytes_tokenizer = make_tokenizer("qwen2-vl-tiny", folder);
    pieces_tokenizer = make_tokenizer("mplug-owl-tiny", folder);
    char *path = vl_path_join(folder, "tokenizer.model");
    VL_ASSERT(vl_file_read(path, VL_MIB, &pieces_file, &err) == VL_OK);
    free(path);
    vl_remove_tree(folder, &err);
}

/* ASCII comes back as it went in, and any run of ids decodes to UTF-8. */
static void encode_and_decode(const vl_tokenizer *tokenizer, vl_honoured honoured, const char *text,
                              size_t size)
{
    vl_tokens tokens = {0};
    vl_buffer decoded = {0};
    vl_error err;
    vl_status status = vl_tokenizer_encode(tokenizer, text, size, honoured, &tokens, &err);
    VL_ASSERT((status == VL_OK) == (vl_utf8_prefix(text, size) == size));
    vl_tokenizer_decode_text(tokenizer, tokens.items, tokens.count, true, &decoded);
    bool ascii = true;
    for (size_t i = 0; i < size; i++) {
        ascii &= (uint8_t)text[i] < 0x80;
        VL_PUSH(&tokens, (uint8_t)text[i]);
    }
    VL_ASSERT(!ascii || (decoded.size == size && memcmp(decoded.data, text, size) == 0));
    vl_tokenizer_decode_text(tokenizer, tokens.items, tokens.count, false, &decoded);
    VL_ASSERT(vl_utf8_prefix(decoded.data, decoded.size) == decoded.size);
    vl_buffer_free(&decoded);
    free(tokens.items);
}

static void open_files(const char *text, size_t size)
{
    vl_vocabulary for_bytes = {0}, for_pieces = {0};
    vl_buffer rules = {0}, model = {0};
    vl_tokens tokens = {0};
    vl_error err;
    json_t *file = json_loadb(text, size, JSON_ALLOW_NUL, NULL);
    vl_byte_level *bytes = NULL;
    if (vl_byte_level_open(file, &for_bytes, &rules, &bytes, &err) == VL_OK)
        vl_byte_level_encode(bytes, sample, strlen(sample), &tokens, &err);

    vl_buffer_append(&model, pieces_file.data, pieces_file.size);
    vl_buffer_append(&model, text, size);
    vl_sentencepiece *pieces = NULL;
    if (vl_sentencepiece_open(&model, &for_pieces, &tokens, &rules, &pieces, &err) == VL_OK)
        vl_sentencepiece_encode(pieces, sample, strlen(sample), &tokens);
    vl_byte_level_close(bytes);
    vl_sentencepiece_close(pieces);
    vl_vocabulary_free(&for_bytes);
    vl_vocabulary_free(&for_pieces);
    vl_buffer_free(&rules);
    vl_buffer_free(&model);
    json_decref(file);
    free(tokens.items);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    if (!bytes_tokenizer)
        set_up();
    encode_and_decode(bytes_tokenizer, VL_ALL_ADDED, (const char *)data, size);
    encode_and_decode(pieces_tokenizer, VL_NONE_ADDED, (const char *)data, size);
    open_files((const char *)data, size);
    return 0;
}
