#include "shared/text/tokenizers/sentencepiece.h"

#include "shared/files/protobuf.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <utf8proc.h>

#define SPACE_MARK "\xe2\x96\x81"

/* Field numbers of sentencepiece_model.proto. */
enum { MODEL_PIECE = 1, MODEL_TRAINER = 2, MODEL_NORMALISER = 3 };
enum { PIECE_TEXT = 1, PIECE_SCORE = 2, PIECE_KIND = 3 };
enum { TRAINER_ALGORITHM = 3, TRAINER_SPACE_AS_SUFFIX = 24, TRAINER_BYTE_FALLBACK = 35, ALGORITHM_BPE = 2 };
enum { NORMALISER_MAP = 2, NORMALISER_ADDS_SPACE = 3, NORMALISER_SQUEEZES = 4, NORMALISER_MARKS_SPACE = 5 };
enum { MAX_PIECE_BYTES = 2048 };

struct vl_sentencepiece {
    const vl_vocabulary *vocabulary;
    bool adds_space, squeezes_spaces;
    int32_t byte_ids[256];
};

typedef struct {
    const uint8_t *at, *end;
    bool broken;
} message;

typedef struct {
    uint64_t number, value;
    message content;
} field;

static uint64_t read_varint(message *from)
{
    uint64_t value = 0;
    for (int shift = 0; shift < 64 && from->at < from->end; shift += 7) {
        uint8_t byte = *from->at++;
        value |= (uint64_t)(byte & 0x7f) << shift;
        if (byte < 0x80)
            return value;
    }
    from->broken = true;
    return 0;
}

/* Returns false at the message's end, or where it is broken. */
static bool next_field(message *from, field *out)
{
    if (from->at == from->end)
        return false;
    uint64_t key = read_varint(from), wire_type = key & 7;
    *out = (field){key >> 3,
                   wire_type == VL_FIELD_VARINT || wire_type == VL_FIELD_SIZED ? read_varint(from) : 0};
    uint64_t size = wire_type == VL_FIELD_VARINT     ? 0
                    : wire_type == VL_FIELD_SIZED    ? out->value
                    : wire_type == VL_FIELD_FIXED_64 ? 8
                                                     : 4;
    from->broken |= (wire_type > VL_FIELD_SIZED && wire_type != VL_FIELD_FIXED_32) ||
                    size > (uint64_t)(from->end - from->at);
    if (from->broken)
        return false;
    out->content = (message){from->at, from->at + size};
    from->at += size;
    return true;
}

/* A number, or the length of a text. */
static uint64_t value_of(message from, uint64_t number, uint64_t fallback)
{
    for (field entry; next_field(&from, &entry);)
        if (entry.number == number)
            fallback = entry.value;
    return fallback;
}

static message content_of(message from, uint64_t number)
{
    message content = {from.end, from.end};
    for (field entry; next_field(&from, &entry);)
        if (entry.number == number)
            content = entry.content;
    return content;
}

static void append_unmarked(vl_buffer *out, const char *text, size_t size)
{
    for (size_t at = 0; at < size;) {
        bool mark = size - at >= 3 && memcmp(text + at, SPACE_MARK, 3) == 0;
        vl_buffer_append(out, mark ? " " : text + at, 1);
        at += mark ? 3 : 1;
    }
}

typedef struct {
    vl_sentencepiece *self;
    vl_vocabulary *vocabulary;
    vl_tokens normal, *special;
    struct {
        float *items;
        size_t count, capacity;
    } scores; /* by id */
    vl_buffer text;
} reading;

static vl_status read_piece(reading *state, message piece, vl_error *err)
{
    int32_t id = (int32_t)state->scores.count;
    message name = content_of(piece, PIECE_TEXT), score_bytes = content_of(piece, PIECE_SCORE);
    float score = 0;
    if (score_bytes.end - score_bytes.at == sizeof score)
        memcpy(&score, score_bytes.at, sizeof score);
    if (name.at == name.end || name.end - name.at > MAX_PIECE_BYTES || isnan(score) || id > VL_MAX_TOKEN_ID)
        return vl_fail(err, VL_BAD_DATA, "piece %d is malformed", id);
    VL_PUSH(&state->scores, score);
    vl_buffer *text = &state->text;
    vl_buffer_truncate(text, 0);
    append_unmarked(text, (const char *)name.at, (size_t)(name.end - name.at));

    uint64_t kind = value_of(piece, PIECE_KIND, VL_PIECE_NORMAL);
    if (kind == VL_PIECE_NORMAL) {
        VL_PUSH(&state->normal, id);
    } else if (kind == VL_PIECE_UNKNOWN || kind == VL_PIECE_CONTROL) {
        VL_PUSH(state->special, id);
    } else if (kind == VL_PIECE_BYTE && text->size == strlen("<0x00>")) {
        uint8_t byte = (uint8_t)strtoul(text->data + 1, NULL, 16);
        state->self->byte_ids[byte] = id;
        vl_buffer_truncate(text, 0);
        vl_buffer_append(text, &byte, 1);
    } else {
        return vl_fail(err, VL_BAD_DATA, "piece %d is user-defined or unused, which is not supported", id);
    }
    vl_vocabulary_spell(state->vocabulary, id, text->data, text->size);
    return VL_OK;
}

/* Any two neighbours that spell a piece may merge, and the piece's score says when. */
static vl_status derive_merges(reading *state, vl_error *err)
{
    vl_vocabulary *vocabulary = state->vocabulary;
    vl_vocabulary_index(vocabulary, &state->normal);
    for (size_t i = 0; i < state->normal.count; i++) {
        int32_t id = state->normal.items[i];
        size_t size;
        const char *bytes = vl_vocabulary_bytes(vocabulary, id, &size);
        for (size_t cut = 1; cut < size; cut++) {
            vl_merge merge = {vl_vocabulary_find(vocabulary, bytes, cut),
                              vl_vocabulary_find(vocabulary, bytes + cut, size - cut), id,
                              -state->scores.items[id]};
            if (merge.left >= 0 && merge.right >= 0)
                VL_PUSH(&vocabulary->merges, merge);
        }
    }
    return vl_vocabulary_index_merges(vocabulary, err);
}

static vl_status read_model(reading *state, const message model, vl_error *err)
{
    message rest = model;
    for (field entry; next_field(&rest, &entry);)
        if (entry.number == MODEL_PIECE)
            VL_TRY(read_piece(state, entry.content, err));
    if (rest.broken || state->normal.count == 0)
        return vl_fail(err, VL_BAD_DATA, "not a SentencePiece model, or cut off");

    message trainer = content_of(model, MODEL_TRAINER), normaliser = content_of(model, MODEL_NORMALISER);
    if (value_of(trainer, TRAINER_ALGORITHM, 0) != ALGORITHM_BPE ||
        !value_of(trainer, TRAINER_BYTE_FALLBACK, 0) || value_of(trainer, TRAINER_SPACE_AS_SUFFIX, 0) ||
        value_of(normaliser, NORMALISER_MAP, 0) || !value_of(normaliser, NORMALISER_MARKS_SPACE, 1))
        return vl_fail(err, VL_BAD_DATA,
                       "this SentencePiece model is not supported: it must be BPE with byte "
                       "fallback and identity normalisation, as LLaMA's is");
    state->self->adds_space = value_of(normaliser, NORMALISER_ADDS_SPACE, 1);
    state->self->squeezes_spaces = value_of(normaliser, NORMALISER_SQUEEZES, 1);
    for (int byte = 0; byte < 256; byte++)
        if (state->self->byte_ids[byte] < 0)
            return vl_fail(err, VL_BAD_DATA, "there is no piece for the byte 0x%02x", byte);
    return derive_merges(state, err);
}

vl_status vl_sentencepiece_open(const vl_buffer *file, vl_vocabulary *vocabulary, vl_tokens *special,
                                vl_buffer *rules, vl_sentencepiece **out, vl_error *err)
{
    vl_sentencepiece *self = vl_allocate(1, sizeof *self);
    self->vocabulary = vocabulary;
    memset(self->byte_ids, -1, sizeof self->byte_ids);
    reading state = {self, vocabulary, .special = special};
    const uint8_t *bytes = (const uint8_t *)file->data;
    vl_status status = read_model(&state, (message){bytes, bytes + file->size}, err);
    vl_buffer_printf(rules, "sentencepiece %d %d", self->adds_space, self->squeezes_spaces);
    free(state.normal.items);
    free(state.scores.items);
    vl_buffer_free(&state.text);
    if (status == VL_OK)
        *out = self;
    else
        vl_sentencepiece_close(self);
    return status;
}

void vl_sentencepiece_close(vl_sentencepiece *self)
{
    free(self);
}

bool vl_sentencepiece_adds_space(const vl_sentencepiece *self)
{
    return self->adds_space;
}

static void normalise(const vl_sentencepiece *self, const char *text, size_t size, vl_buffer *out)
{
    if (self->adds_space && size)
        vl_buffer_append_text(out, " ");
    for (size_t at = 0; at < size;) {
        size_t end = at + 1;
        while (text[at] != ' ' && end < size && text[end] != ' ')
            end++;
        if (!self->squeezes_spaces || text[at] != ' ' || (at > 0 && text[at - 1] != ' '))
            append_unmarked(out, text + at, end - at);
        at = end;
    }
    while (self->squeezes_spaces && out->size && out->data[out->size - 1] == ' ')
        vl_buffer_truncate(out, out->size - 1);
}

void vl_sentencepiece_encode(const vl_sentencepiece *self, const char *text, size_t size, vl_tokens *tokens)
{
    vl_buffer normal = {0};
    normalise(self, text, size, &normal);
    size_t first = tokens->count;
    for (size_t at = 0, length; at < normal.size; at += length) {
        length = (size_t)utf8proc_utf8class[(uint8_t)normal.data[at]];
        int32_t id = vl_vocabulary_find(self->vocabulary, normal.data + at, length);
        if (id >= 0)
            VL_PUSH(tokens, id);
        for (size_t i = 0; id < 0 && i < length; i++)
            VL_PUSH(tokens, self->byte_ids[(uint8_t)normal.data[at + i]]);
    }
    if (tokens->count > first)
        tokens->count =
            first + vl_vocabulary_merge(self->vocabulary, tokens->items + first, tokens->count - first);
    vl_buffer_free(&normal);
}

/* Frees `content`. */
static void append_content(vl_buffer *out, int number, vl_buffer *content)
{
    vl_protobuf_append(out, number, VL_FIELD_SIZED, content->data, content->size);
    vl_buffer_free(content);
}

void vl_sentencepiece_append(vl_buffer *file, const char *piece, float score, vl_sentencepiece_kind kind)
{
    vl_buffer entry = {0}, text = {0};
    vl_buffer_printf(&text, "%s%s", piece[0] == ' ' ? SPACE_MARK : "", piece + (piece[0] == ' '));
    append_content(&entry, PIECE_TEXT, &text);
    vl_protobuf_append(&entry, PIECE_SCORE, VL_FIELD_FIXED_32, &score, sizeof score);
    vl_protobuf_append_whole(&entry, PIECE_KIND, kind);
    append_content(file, MODEL_PIECE, &entry);
}

void vl_sentencepiece_append_settings(vl_buffer *file)
{
    vl_buffer trainer = {0}, normaliser = {0};
    vl_protobuf_append_whole(&trainer, TRAINER_ALGORITHM, ALGORITHM_BPE);
    vl_protobuf_append_whole(&trainer, TRAINER_BYTE_FALLBACK, true);
    append_content(file, MODEL_TRAINER, &trainer);
    vl_protobuf_append_whole(&normaliser, NORMALISER_SQUEEZES, false);
    append_content(file, MODEL_NORMALISER, &normaliser);
}
