/* Text to token ids and back: byte-level BPE from tokenizer.json or from vocab.json and merges.txt, or
 * SentencePiece BPE from tokenizer.model. Calls that take a const tokenizer are safe from any thread. */
#pragma once

#include "shared/text/tokenizers/tokens.h"

typedef struct vl_tokenizer vl_tokenizer;

/* Which added tokens, such as <|im_end|>, count as tokens in a text. The others are spelled as plain text. */
typedef struct {
    bool none;             /* none at all */
    const int32_t *except; /* all but these ids */
    size_t except_count;
} vl_honoured;

#define VL_ALL_ADDED ((vl_honoured){0})
#define VL_NONE_ADDED ((vl_honoured){.none = true})

vl_status vl_tokenizer_open(const char *folder, vl_tokenizer **out, vl_error *err);
void vl_tokenizer_close(vl_tokenizer *tokenizer); /* NULL is fine */

/* Appends the text's ids, with no begin or end token. Text that is not UTF-8 gives VL_BAD_DATA. */
vl_status vl_tokenizer_encode(const vl_tokenizer *tokenizer, const char *text, size_t size,
                              vl_honoured honoured, vl_tokens *tokens, vl_error *err);

/* The text as the tokenizer takes it, which the caller frees, or NULL if that is the same. Updates `size`. */
char *vl_tokenizer_normalise(const vl_tokenizer *tokenizer, const char *text, size_t *size);

/* Appends the tokens as valid UTF-8, with U+FFFD for broken characters, and without special tokens unless
 * `special`. Ids without a token add nothing. */
void vl_tokenizer_decode_text(const vl_tokenizer *tokenizer, const int32_t *ids, size_t count, bool special,
                              vl_buffer *text);

int32_t vl_tokenizer_size(const vl_tokenizer *tokenizer);                   /* the largest id plus one */
int32_t vl_tokenizer_find(const vl_tokenizer *tokenizer, const char *text); /* that one token's id, or -1 */
/* A copy of the text of an added token, or NULL if the id is not one. */
char *vl_tokenizer_added_text(const vl_tokenizer *tokenizer, int32_t id);

/* Adds a special token, as transformers' add_special_tokens() does, and returns its id: the one it already
 * has, or else the next. `text` is UTF-8 and not empty. */
int32_t vl_tokenizer_add(vl_tokenizer *tokenizer, const char *text);

/* Of all that decides ids, added tokens too, and of nothing else: not of the file's formatting. */
uint64_t vl_tokenizer_hash(const vl_tokenizer *tokenizer);

size_t vl_utf8_prefix(const char *text, size_t size); /* how many of the first bytes are whole characters */
