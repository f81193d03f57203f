#include "shared/text/tokenizers/byte_level.h"

#include "shared/text/tokenizers/pre_tokenizer.h"

#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <utf8proc.h>

struct vl_byte_level {
    const vl_vocabulary *vocabulary;
    bool composes;
    bool ignores_merges; /* for a word that is a token */
    vl_pre_tokenizer *pre_tokenizer;
    int32_t byte_ids[256]; /* -1 for a byte that the vocabulary's own training never met */
    bool lacks_bytes;
    /* By id: merging this token's bytes is known to give the token. Most words are such, and skip the work.
     */
    atomic_bool *whole;
};

/* The 68 bytes that are not printable in Latin-1 stand, in order, as the characters from U+0100 on. */
static int32_t character_of(uint8_t byte)
{
    if (byte <= ' ')
        return 0x100 + byte;
    if (byte >= 0x7f && byte <= 0xa0)
        return 0x121 + byte - 0x7f;
    return byte == 0xad ? 0x143 : byte;
}

static int byte_of(int32_t character)
{
    int byte = character < 0x100   ? character
               : character < 0x121 ? character - 0x100
               : character < 0x143 ? character - 0x121 + 0x7f
                                   : 0xad;
    return character_of((uint8_t)byte) == character ? byte : -1;
}

void vl_byte_level_spell(vl_buffer *out, const char *bytes, size_t size)
{
    for (size_t i = 0; i < size; i++) {
        uint8_t encoded[4];
        vl_buffer_append(out, encoded,
                         (size_t)utf8proc_encode_char(character_of((uint8_t)bytes[i]), encoded));
    }
}

/* The inverse. Returns false if a character stands for no byte. */
static bool append_bytes(vl_buffer *out, const char *text, size_t size)
{
    for (size_t at = 0; at < size;) {
        int32_t character;
        ssize_t length = utf8proc_iterate((const uint8_t *)text + at, (ssize_t)(size - at), &character);
        if (length < 0 || byte_of(character) < 0)
            return false;
        *vl_buffer_extend(out, 1) = (char)byte_of(character);
        at += (size_t)length;
    }
    return true;
}

static bool is_unset(const json_t *value)
{
    return !value || json_is_null(value) || json_is_false(value) ||
           (json_is_string(value) && json_string_length(value) == 0);
}

static vl_status read_tokens(vl_byte_level *self, json_t *table, vl_vocabulary *vocabulary, vl_error *err)
{
    vl_tokens ids = {0};
    vl_buffer bytes = {0};
    vl_status status = VL_OK;
    const char *token;
    json_t *value;
    json_object_foreach (table, token, value) {
        json_int_t id = json_is_integer(value) ? json_integer_value(value) : -1;
        if (id < 0 || id > VL_MAX_TOKEN_ID) {
            status = vl_fail(err, VL_BAD_DATA, "the token \"%s\" has no valid id", token);
            break;
        }
        vl_buffer_truncate(&bytes, 0);
        if (append_bytes(&bytes, token, strlen(token))) {
            vl_vocabulary_spell(vocabulary, (int32_t)id, bytes.data, bytes.size);
            VL_PUSH(&ids, (int32_t)id);
        } else {
            vl_vocabulary_spell(vocabulary, (int32_t)id, token, strlen(token));
        }
    }
    vl_vocabulary_index(vocabulary, &ids);
    for (int byte = 0; byte < 256; byte++) {
        self->byte_ids[byte] = vl_vocabulary_find(vocabulary, &(char){(char)byte}, 1);
        self->lacks_bytes |= self->byte_ids[byte] < 0;
    }
    vl_buffer_free(&bytes);
    free(ids.items);
    return status;
}

/* A merge is "left right", or in newer files a list of the two. */
static bool read_merge(const json_t *entry, const vl_vocabulary *vocabulary, vl_buffer *bytes,
                       vl_merge *merge)
{
    const char *left = json_string_value(json_is_array(entry) ? json_array_get(entry, 0) : entry);
    if (!left)
        return false;
    size_t left_size = strcspn(left, " ");
    const char *right = left[left_size] ? left + left_size + 1 : json_string_value(json_array_get(entry, 1));
    vl_buffer_truncate(bytes, 0);
    if (!right || !append_bytes(bytes, left, left_size) || !bytes->size)
        return false;
    size_t cut = bytes->size;
    if (!append_bytes(bytes, right, strlen(right)))
        return false;
    merge->left = vl_vocabulary_find(vocabulary, bytes->data, cut);
    merge->right = vl_vocabulary_find(vocabulary, bytes->data + cut, bytes->size - cut);
    merge->merged = vl_vocabulary_find(vocabulary, bytes->data, bytes->size);
    return merge->left >= 0 && merge->right >= 0 && merge->merged >= 0;
}

static vl_status read_merges(const json_t *list, vl_vocabulary *vocabulary, vl_error *err)
{
    vl_buffer bytes = {0};
    vl_status status = json_is_array(list) ? VL_OK : vl_fail(err, VL_BAD_DATA, "there is no list of merges");
    for (size_t i = 0; i < json_array_size(list) && status == VL_OK; i++) {
        vl_merge merge = {.rank = (float)i};
        if (read_merge(json_array_get(list, i), vocabulary, &bytes, &merge))
            VL_PUSH(&vocabulary->merges, merge);
        else
            status = vl_fail(err, VL_BAD_DATA, "merge %zu does not join two tokens into a third", i);
    }
    vl_buffer_free(&bytes);
    return status == VL_OK ? vl_vocabulary_index_merges(vocabulary, err) : status;
}

static vl_status read_file(vl_byte_level *self, const json_t *file, vl_vocabulary *vocabulary,
                           vl_buffer *rules, vl_error *err)
{
    const json_t *model = json_object_get(file, "model"), *normaliser = json_object_get(file, "normalizer");
    if (!vl_json_has_text(model, "type", "BPE"))
        return vl_fail(err, VL_BAD_DATA, "the model is not supported: it must be BPE");
    static const char *const refused[] = {"byte_fallback", "continuing_subword_prefix", "end_of_word_suffix",
                                          "dropout"};
    for (size_t i = 0; i < VL_COUNT(refused); i++)
        if (!is_unset(json_object_get(model, refused[i])))
            return vl_fail(err, VL_BAD_DATA, "BPE with %s is not supported", refused[i]);
    self->composes = vl_json_has_text(normaliser, "type", "NFC");
    if (!self->composes && !is_unset(normaliser))
        return vl_fail(err, VL_BAD_DATA, "the normalizer is not supported: it must be NFC or none");
    self->ignores_merges = json_is_true(json_object_get(model, "ignore_merges"));
    vl_buffer_printf(rules, "byte-level %d%s ", self->composes, self->ignores_merges ? "+ignore_merges" : "");
    VL_TRY(vl_pre_tokenizer_open(json_object_get(file, "pre_tokenizer"), rules, &self->pre_tokenizer, err));
    VL_TRY(read_tokens(self, json_object_get(model, "vocab"), vocabulary, err));
    self->whole = vl_allocate(vocabulary->spellings.count, sizeof *self->whole);
    return read_merges(json_object_get(model, "merges"), vocabulary, err);
}

vl_status vl_byte_level_open(const json_t *file, vl_vocabulary *vocabulary, vl_buffer *rules,
                             vl_byte_level **out, vl_error *err)
{
    vl_byte_level *self = vl_allocate(1, sizeof *self);
    self->vocabulary = vocabulary;
    vl_status status = read_file(self, file, vocabulary, rules, err);
    if (status == VL_OK)
        *out = self;
    else
        vl_byte_level_close(self);
    return status;
}

void vl_byte_level_close(vl_byte_level *self)
{
    if (!self)
        return;
    vl_pre_tokenizer_close(self->pre_tokenizer);
    free(self->whole);
    free(self);
}

char *vl_byte_level_normalise(const vl_byte_level *self, const char *text, size_t *size)
{
    /* NFC changes nothing below U+0300, whose first byte is 0xcc. */
    size_t plain = 0;
    while (plain < *size && (uint8_t)text[plain] < 0xcc)
        plain++;
    if (!self->composes || plain == *size)
        return NULL;
    return vl_nfc(text, size);
}

typedef struct {
    const vl_byte_level *encoder;
    vl_tokens *tokens;
} word_target;

static void encode_word(void *context, const char *text, size_t size)
{
    const word_target *target = context;
    const vl_byte_level *self = target->encoder;
    vl_tokens *tokens = target->tokens;
    int32_t id = vl_vocabulary_find(self->vocabulary, text, size);
    if (id >= 0 && (self->ignores_merges || atomic_load_explicit(&self->whole[id], memory_order_relaxed))) {
        VL_PUSH(tokens, id);
        return;
    }
    tokens->items = vl_grow(tokens->items, &tokens->capacity, tokens->count + size, sizeof(int32_t));
    int32_t *ids = tokens->items + tokens->count;
    for (size_t i = 0; i < size; i++)
        ids[i] = self->byte_ids[(uint8_t)text[i]];
    size_t count = vl_vocabulary_merge(self->vocabulary, ids, size);
    if (id >= 0 && count == 1)
        atomic_store_explicit(&self->whole[id], true, memory_order_relaxed);
    tokens->count += count;
}

vl_status vl_byte_level_encode(const vl_byte_level *self, const char *text, size_t size, vl_tokens *tokens,
                               vl_error *err)
{
    /* The tokenizers library would drop such a byte without a word. */
    for (size_t at = 0; self->lacks_bytes && at < size; at++)
        if (self->byte_ids[(uint8_t)text[at]] < 0)
            return vl_fail(err, VL_BAD_DATA, "tokenizer.json has no token for the byte 0x%02x",
                           (uint8_t)text[at]);
    return vl_pre_tokenize(self->pre_tokenizer, text, size, encode_word, &(word_target){self, tokens}, err);
}

json_t *vl_special_token_entry(const char *text)
{
    return json_pack("{s:s, s:b, s:b, s:b, s:b, s:b}", "content", text, "single_word", false, "lstrip", false,
                     "rstrip", false, "normalized", false, "special", true);
}
