#include "shared/text/tokenizer.h"

#include "shared/files/files.h"
#include "shared/text/tokenizers/byte_level.h"
#include "shared/text/tokenizers/description.h"
#include "shared/text/tokenizers/sentencepiece.h"

#include <stdlib.h>
#include <string.h>
#include <utf8proc.h>
#include <xxhash.h>

typedef struct {
    int32_t id;
    bool special;
    bool normalised; /* is looked for after the text was normalised, and so after the others */
    bool strips_left, strips_right;
} added_token;

struct vl_tokenizer {
    vl_vocabulary vocabulary;
    vl_byte_level *byte_level; /* one of these two */
    vl_sentencepiece *sentencepiece;
    vl_buffer rules;
    VL_LIST(added_token) added; /* by id */
    bool starts_added[256];
};

static const added_token *find_added(const vl_tokenizer *self, int32_t id)
{
    for (size_t i = 0; i < self->added.count; i++)
        if (self->added.items[i].id == id)
            return &self->added.items[i];
    return NULL;
}

static void add_token(vl_tokenizer *self, added_token token, const char *text, size_t size)
{
    vl_vocabulary_spell(&self->vocabulary, token.id, text, size);
    self->starts_added[(uint8_t)text[0]] = true;
    if (find_added(self, token.id))
        return;
    VL_PUSH(&self->added, token);
    for (size_t i = self->added.count - 1; i > 0 && self->added.items[i - 1].id > token.id; i--) {
        self->added.items[i] = self->added.items[i - 1];
        self->added.items[i - 1] = token;
    }
}

static vl_status read_added_token(vl_tokenizer *self, const json_t *entry, long long id, vl_error *err)
{
    const char *text = json_string_value(json_object_get(entry, "content"));
    if (!text || !text[0] || id < 0 || id > VL_MAX_TOKEN_ID)
        return vl_fail(err, VL_BAD_DATA, "an added token has no content or no valid id");
    if (json_is_true(json_object_get(entry, "single_word")))
        return vl_fail(err, VL_BAD_DATA, "the added token %s is single_word, which is not supported", text);
    size_t size;
    const char *known = vl_vocabulary_bytes(&self->vocabulary, (int32_t)id, &size);
    if (size && (size != strlen(text) || memcmp(known, text, size) != 0))
        return vl_fail(err, VL_BAD_DATA, "the added token %s has the id %lld, which is another token's", text,
                       id);
    added_token token = {(int32_t)id, json_is_true(json_object_get(entry, "special")),
                         json_is_true(json_object_get(entry, "normalized")),
                         json_is_true(json_object_get(entry, "lstrip")),
                         json_is_true(json_object_get(entry, "rstrip"))};
    add_token(self, token, text, strlen(text));
    return VL_OK;
}

static vl_status read_byte_level(vl_tokenizer *self, const char *folder, const json_t *settings,
                                 vl_error *err)
{
    json_t *file, *entry;
    const char *source;
    VL_TRY(vl_tokenizer_describe(folder, settings, &file, &source, err));
    vl_status status = vl_byte_level_open(file, &self->vocabulary, &self->rules, &self->byte_level, err);
    size_t i;
    json_array_foreach (json_object_get(file, "added_tokens"), i, entry) {
        const json_t *id = json_object_get(entry, "id");
        if (status == VL_OK)
            status = read_added_token(self, entry, json_is_integer(id) ? json_integer_value(id) : -1, err);
    }
    json_decref(file);
    return status == VL_OK ? VL_OK : vl_error_locate(err, "%s/%s", folder, source);
}

static vl_status read_sentencepiece(vl_tokenizer *self, const char *path, vl_error *err)
{
    vl_buffer file = {0};
    vl_tokens special = {0};
    vl_status status = vl_file_read(path, VL_GIB, &file, err);
    if (status == VL_OK &&
        vl_sentencepiece_open(&file, &self->vocabulary, &special, &self->rules, &self->sentencepiece, err))
        status = vl_error_locate(err, "%s", path);
    for (size_t i = 0; i < special.count && status == VL_OK; i++) {
        size_t size;
        self->starts_added[(uint8_t)*vl_vocabulary_bytes(&self->vocabulary, special.items[i], &size)] = true;
        VL_PUSH(&self->added, (added_token){special.items[i], .special = true});
    }
    free(special.items);
    vl_buffer_free(&file);
    return status;
}

/* tokenizer_config.json may list added tokens that the tokenizer's own file lacks. */
static vl_status read_configured_tokens(vl_tokenizer *self, const json_t *settings, vl_error *err)
{
    const char *key;
    json_t *entry;
    json_object_foreach (json_object_get(settings, "added_tokens_decoder"), key, entry) {
        char *end;
        long long id = strtoll(key, &end, 10);
        VL_TRY(read_added_token(self, entry, *end || end == key ? -1 : id, err));
    }
    return VL_OK;
}

vl_status vl_tokenizer_open(const char *folder, vl_tokenizer **out, vl_error *err)
{
    vl_tokenizer *self = vl_allocate(1, sizeof *self);
    char *pieces = vl_path_join(folder, "tokenizer.model");
    char *settings_path = vl_path_join(folder, "tokenizer_config.json");
    json_t *settings = NULL;
    vl_status status = vl_is_file(settings_path) ? vl_json_read(settings_path, &settings, err) : VL_OK;
    if (status == VL_OK)
        status = vl_is_file(pieces) ? read_sentencepiece(self, pieces, err)
                                    : read_byte_level(self, folder, settings, err);
    if (status == VL_OK && read_configured_tokens(self, settings, err) != VL_OK)
        status = vl_error_locate(err, "%s", settings_path);
    json_decref(settings);
    free(pieces);
    free(settings_path);
    if (status != VL_OK) {
        vl_tokenizer_close(self);
        self = NULL;
    }
    *out = self;
    return status;
}

void vl_tokenizer_close(vl_tokenizer *tokenizer)
{
    if (!tokenizer)
        return;
    vl_byte_level_close(tokenizer->byte_level);
    vl_sentencepiece_close(tokenizer->sentencepiece);
    vl_vocabulary_free(&tokenizer->vocabulary);
    vl_buffer_free(&tokenizer->rules);
    free(tokenizer->added.items);
    free(tokenizer);
}

typedef struct {
    const vl_tokenizer *tokenizer;
    vl_honoured honoured;
    vl_tokens *tokens;
    vl_error *err;
} encoding;

typedef vl_status part_encoder(const encoding *job, const char *text, size_t size);

static bool is_honoured(const vl_honoured *honoured, int32_t id)
{
    for (size_t i = 0; i < honoured->except_count; i++)
        if (honoured->except[i] == id)
            return false;
    return !honoured->none;
}

/* The longest honoured token that the text starts with, or NULL. */
static const added_token *match_added(const encoding *job, bool normalised, const char *text, size_t size,
                                      size_t *length)
{
    const vl_tokenizer *self = job->tokenizer;
    const added_token *longest = NULL;
    *length = 0;
    for (size_t i = 0; i < self->added.count; i++) {
        const added_token *token = &self->added.items[i];
        size_t token_size;
        const char *bytes = vl_vocabulary_bytes(&self->vocabulary, token->id, &token_size);
        if (token->normalised == normalised && token_size > *length && token_size <= size &&
            memcmp(bytes, text, token_size) == 0 && is_honoured(&job->honoured, token->id)) {
            longest = token;
            *length = token_size;
        }
    }
    return longest;
}

/* The size of the white-space character that the text starts with, or 0. */
static size_t space_size(const char *text, size_t size)
{
    int32_t character;
    ssize_t length = utf8proc_iterate((const uint8_t *)text, (ssize_t)size, &character);
    if (length <= 0)
        return 0;
    utf8proc_category_t category = utf8proc_category(character);
    bool separator = category >= UTF8PROC_CATEGORY_ZS && category <= UTF8PROC_CATEGORY_ZP;
    return separator || (character >= '\t' && character <= '\r') || character == 0x85 ? (size_t)length : 0;
}

static size_t without_final_spaces(const char *text, size_t size)
{
    size_t kept = 0;
    for (size_t at = 0; at < size;) {
        size_t space = space_size(text + at, size - at);
        at += space ? space : 1;
        kept = space ? kept : at;
    }
    return kept;
}

/* Emits the added tokens in the text, and hands what lies between them to `encode_part`. */
static vl_status split_at_added(const encoding *job, bool normalised, const char *text, size_t size,
                                part_encoder *encode_part)
{
    size_t start = 0, length;
    for (size_t at = 0; at < size && !job->honoured.none;) {
        const added_token *token = job->tokenizer->starts_added[(uint8_t)text[at]]
                                       ? match_added(job, normalised, text + at, size - at, &length)
                                       : NULL;
        if (!token) {
            at++;
            continue;
        }
        size_t before = token->strips_left ? without_final_spaces(text + start, at - start) : at - start;
        VL_TRY(encode_part(job, text + start, before));
        VL_PUSH(job->tokens, token->id);
        at += length;
        while (token->strips_right && (length = space_size(text + at, size - at)))
            at += length;
        start = at;
    }
    return encode_part(job, text + start, size - start);
}

static vl_status encode_plain(const encoding *job, const char *text, size_t size)
{
    if (job->tokenizer->byte_level)
        return vl_byte_level_encode(job->tokenizer->byte_level, text, size, job->tokens, job->err);
    vl_sentencepiece_encode(job->tokenizer->sentencepiece, text, size, job->tokens);
    return VL_OK;
}

static vl_status encode_normalised(const encoding *job, const char *text, size_t size)
{
    const vl_byte_level *byte_level = job->tokenizer->byte_level;
    char *normal = byte_level ? vl_byte_level_normalise(byte_level, text, &size) : NULL;
    vl_status status = split_at_added(job, true, normal ? normal : text, size, encode_plain);
    free(normal);
    return status;
}

size_t vl_utf8_prefix(const char *text, size_t size)
{
    size_t at = 0;
    for (ssize_t length = 0; at < size; at += (size_t)length) {
        int32_t character;
        const uint8_t *bytes = (const uint8_t *)text + at;
        length = *bytes < 0x80 ? 1 : utf8proc_iterate(bytes, (ssize_t)(size - at), &character);
        if (length < 0)
            break;
    }
    return at;
}

vl_status vl_tokenizer_encode(const vl_tokenizer *tokenizer, const char *text, size_t size,
                              vl_honoured honoured, vl_tokens *tokens, vl_error *err)
{
    size_t valid = vl_utf8_prefix(text, size);
    if (valid < size)
        return vl_fail(err, VL_BAD_DATA, "the text is not UTF-8 at byte %zu", valid);
    encoding job = {tokenizer, honoured, tokens, err};
    return size ? split_at_added(&job, false, text, size, encode_normalised) : VL_OK;
}

/* How many bytes one U+FFFD replaces: the longest start of a character, and at least one. */
static size_t broken_size(const char *text, size_t size)
{
    size_t length = 1;
    for (; length < VL_MIN(size, 3); length++) {
        char completed[4] = "\x80\x80\x80\x80";
        memcpy(completed, text, length + 1);
        if (vl_utf8_prefix(completed, sizeof completed) <= length)
            break;
    }
    return length;
}

char *vl_tokenizer_normalise(const vl_tokenizer *tokenizer, const char *text, size_t *size)
{
    return tokenizer->byte_level ? vl_byte_level_normalise(tokenizer->byte_level, text, size) : NULL;
}

void vl_tokenizer_decode_text(const vl_tokenizer *tokenizer, const int32_t *ids, size_t count, bool special,
                              vl_buffer *text)
{
    vl_buffer bytes = {0};
    for (size_t i = 0; i < count; i++) {
        const added_token *added = find_added(tokenizer, ids[i]);
        size_t size;
        const char *spelling = vl_vocabulary_bytes(&tokenizer->vocabulary, ids[i], &size);
        if (special || !added || !added->special)
            vl_buffer_append(&bytes, spelling, size);
    }
    bool adds_space = tokenizer->sentencepiece && vl_sentencepiece_adds_space(tokenizer->sentencepiece);
    vl_buffer_append_text(text, "");
    for (size_t at = adds_space && bytes.size && bytes.data[0] == ' '; at < bytes.size;) {
        size_t valid = vl_utf8_prefix(bytes.data + at, bytes.size - at);
        vl_buffer_append(text, valid ? bytes.data + at : "\xef\xbf\xbd", valid ? valid : 3);
        at += valid ? valid : broken_size(bytes.data + at, bytes.size - at);
    }
    vl_buffer_free(&bytes);
}

int32_t vl_tokenizer_size(const vl_tokenizer *tokenizer)
{
    return (int32_t)tokenizer->vocabulary.spellings.count;
}

int32_t vl_tokenizer_find(const vl_tokenizer *tokenizer, const char *text)
{
    size_t size = strlen(text), other_size;
    for (size_t i = 0; i < tokenizer->added.count; i++) {
        const char *other =
            vl_vocabulary_bytes(&tokenizer->vocabulary, tokenizer->added.items[i].id, &other_size);
        if (other_size == size && memcmp(other, text, size) == 0)
            return tokenizer->added.items[i].id;
    }
    return vl_vocabulary_find(&tokenizer->vocabulary, text, size);
}

char *vl_tokenizer_added_text(const vl_tokenizer *tokenizer, int32_t id)
{
    if (!find_added(tokenizer, id))
        return NULL;
    size_t size;
    const char *bytes = vl_vocabulary_bytes(&tokenizer->vocabulary, id, &size);
    return vl_duplicate(bytes, size);
}

int32_t vl_tokenizer_add(vl_tokenizer *tokenizer, const char *text)
{
    VL_ASSERT(text[0]);
    int32_t id = vl_tokenizer_find(tokenizer, text);
    if (id < 0)
        id = vl_tokenizer_size(tokenizer);
    add_token(tokenizer, (added_token){id, .special = true}, text, strlen(text));
    return id;
}

uint64_t vl_tokenizer_hash(const vl_tokenizer *tokenizer)
{
    const vl_vocabulary *vocabulary = &tokenizer->vocabulary;
    uint64_t hash = XXH3_64bits(tokenizer->rules.data, tokenizer->rules.size);
    for (int32_t id = 0; id < vl_tokenizer_size(tokenizer); id++) {
        size_t size;
        const char *bytes = vl_vocabulary_bytes(vocabulary, id, &size);
        hash = XXH3_64bits_withSeed(bytes, size, hash);
    }
    hash = XXH3_64bits_withSeed(vocabulary->merges.items, vocabulary->merges.count * sizeof(vl_merge), hash);
    for (size_t i = 0; i < tokenizer->added.count; i++) {
        const added_token *token = &tokenizer->added.items[i];
        int32_t facts[] = {token->id, token->normalised, token->strips_left, token->strips_right};
        hash = XXH3_64bits_withSeed(facts, sizeof facts, hash);
    }
    return hash;
}
