#include "shared/text/tokenizers/sentencepiece.h"

#include "proto/sentencepiece.pb-c.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <utf8proc.h>

#define SPACE_MARK "\xe2\x96\x81"

enum { ALGORITHM_BPE = 2, MAX_PIECE_BYTES = 2048 };

struct vl_sentencepiece {
    const vl_vocabulary *vocabulary;
    bool adds_space, squeezes_spaces;
    int32_t byte_ids[256];
};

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
    Spm__Model *model;
    vl_buffer text;
} reading;

static vl_status read_piece(reading *state, int32_t id, vl_error *err)
{
    const Spm__Piece *piece = state->model->pieces[id];
    if (!piece->text.len || piece->text.len > MAX_PIECE_BYTES || isnan(piece->score) || id > VL_MAX_TOKEN_ID)
        return vl_fail(err, VL_BAD_DATA, "piece %d is malformed", id);
    vl_buffer *text = &state->text;
    vl_buffer_truncate(text, 0);
    append_unmarked(text, (const char *)piece->text.data, piece->text.len);

    uint32_t kind = piece->kind;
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
                              -state->model->pieces[id]->score};
            if (merge.left >= 0 && merge.right >= 0)
                VL_PUSH(&vocabulary->merges, merge);
        }
    }
    return vl_vocabulary_index_merges(vocabulary, err);
}

static vl_status read_model(reading *state, vl_error *err)
{
    static const Spm__Normalising usual = SPM__NORMALISING__INIT;
    const Spm__Model *model = state->model;
    for (size_t id = 0; model && id < model->n_pieces; id++)
        VL_TRY(read_piece(state, (int32_t)id, err));
    if (!model || state->normal.count == 0)
        return vl_fail(err, VL_BAD_DATA, "not a SentencePiece model, or cut off");

    const Spm__Training *training = model->training;
    const Spm__Normalising *normalising = model->normalising ? model->normalising : &usual;
    if (!training || training->algorithm != ALGORITHM_BPE || !training->byte_fallback ||
        training->space_is_suffix || normalising->character_map.len || !normalising->marks_spaces)
        return vl_fail(err, VL_BAD_DATA,
                       "this SentencePiece model is not supported: it must be BPE with byte "
                       "fallback and identity normalisation, as LLaMA's is");
    state->self->adds_space = normalising->adds_space;
    state->self->squeezes_spaces = normalising->squeezes_spaces;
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
    state.model = spm__model__unpack(NULL, file->size, (const uint8_t *)file->data);
    vl_status status = read_model(&state, err);
    vl_buffer_printf(rules, "sentencepiece %d %d", self->adds_space, self->squeezes_spaces);
    free(state.normal.items);
    spm__model__free_unpacked(state.model, NULL);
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

/* Messages that follow each other read as one. */
static void append_part(vl_buffer *file, const Spm__Model *part)
{
    spm__model__pack(part, (uint8_t *)vl_buffer_extend(file, spm__model__get_packed_size(part)));
}

void vl_sentencepiece_append(vl_buffer *file, const char *piece, float score, vl_sentencepiece_kind kind)
{
    char *text = vl_format("%s%s", piece[0] == ' ' ? SPACE_MARK : "", piece + (piece[0] == ' '));
    Spm__Piece entry = SPM__PIECE__INIT, *entries = &entry;
    entry.has_text = entry.has_score = entry.has_kind = true;
    entry.text = (ProtobufCBinaryData){strlen(text), (uint8_t *)text};
    entry.score = score;
    entry.kind = kind;
    append_part(file, &(Spm__Model){PROTOBUF_C_MESSAGE_INIT(&spm__model__descriptor), 1, &entries});
    free(text);
}

void vl_sentencepiece_append_settings(vl_buffer *file)
{
    Spm__Training training = SPM__TRAINING__INIT;
    training.has_algorithm = training.has_byte_fallback = training.byte_fallback = true;
    training.algorithm = ALGORITHM_BPE;
    Spm__Normalising normalising = SPM__NORMALISING__INIT;
    normalising.has_squeezes_spaces = true;
    normalising.squeezes_spaces = false;
    append_part(file, &(Spm__Model){PROTOBUF_C_MESSAGE_INIT(&spm__model__descriptor), .training = &training,
                                    .normalising = &normalising});
}
