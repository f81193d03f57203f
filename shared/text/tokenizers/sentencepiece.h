/* SentencePiece BPE with byte fallback, as LLaMA's tokenizer.model has it. */
#pragma once

#include "shared/text/tokenizers/vocabulary.h"

typedef struct vl_sentencepiece vl_sentencepiece;

/* The kinds of piece, numbered as in the file. */
typedef enum {
    VL_PIECE_NORMAL = 1,
    VL_PIECE_UNKNOWN,
    VL_PIECE_CONTROL,
    VL_PIECE_USER_DEFINED,
    VL_PIECE_UNUSED,
    VL_PIECE_BYTE,
} vl_sentencepiece_kind;

/* Fills `vocabulary`, which must outlive the result, and spells U+2581 there as the space that it stands for.
 * Appends the ids of <unk> and the control pieces to `special`, and to `rules` whatever else decides ids. */
vl_status vl_sentencepiece_open(const vl_buffer *file, vl_vocabulary *vocabulary, vl_tokens *special,
                                vl_buffer *rules, vl_sentencepiece **out, vl_error *err);
void vl_sentencepiece_close(vl_sentencepiece *self);

/* Takes valid UTF-8. */
void vl_sentencepiece_encode(const vl_sentencepiece *self, const char *text, size_t size, vl_tokens *tokens);
bool vl_sentencepiece_adds_space(const vl_sentencepiece *self); /* before every text */

/* Writing a file: each piece in the order of ids, then LLaMA's settings. Only a piece's start may be a space.
 */
void vl_sentencepiece_append(vl_buffer *file, const char *piece, float score, vl_sentencepiece_kind kind);
void vl_sentencepiece_append_settings(vl_buffer *file);
