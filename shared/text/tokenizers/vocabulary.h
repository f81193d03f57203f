/* What both kinds of tokenizer share: the tokens' bytes, the merges, and byte-pair encoding by them. */
#pragma once

#include "shared/text/tokenizers/tokens.h"

enum { VL_MAX_TOKEN_ID = (1 << 22) - 1 };

typedef struct {
    size_t offset, size; /* in `bytes`; an id without a token has no size */
} vl_spelling;

typedef struct {
    int32_t left, right, merged;
    float rank; /* the lowest merges first, and the leftmost among equals */
} vl_merge;

/* Open addressing. A slot holds an index plus one, below some bits of its key's hash. */
typedef struct {
    uint32_t *slots;
    size_t mask;
} vl_hash_index;

/* Start from {0}. */
typedef struct {
    vl_buffer bytes;
    VL_LIST(vl_spelling) spellings;
    VL_LIST(vl_merge) merges;
    vl_hash_index by_bytes, by_pair;
} vl_vocabulary;

/* Sets how a token decodes. */
void vl_vocabulary_spell(vl_vocabulary *vocabulary, int32_t id, const char *bytes, size_t size);
/* Lets vl_vocabulary_find() find these spelled tokens, and no others. */
void vl_vocabulary_index(vl_vocabulary *vocabulary, const vl_tokens *ids);
int32_t vl_vocabulary_find(const vl_vocabulary *vocabulary, const char *bytes, size_t size); /* or -1 */

/* Call it once `merges` is complete. Of two merges of one pair, the later counts. */
vl_status vl_vocabulary_index_merges(vl_vocabulary *vocabulary, vl_error *err);
/* Merges `ids` in place, and returns how many are left. A negative id merges with nothing. */
size_t vl_vocabulary_merge(const vl_vocabulary *vocabulary, int32_t *ids, size_t count);

void vl_vocabulary_free(vl_vocabulary *vocabulary);

static inline const char *vl_vocabulary_bytes(const vl_vocabulary *vocabulary, int32_t id, size_t *size)
{
    *size = id >= 0 && (size_t)id < vocabulary->spellings.count ? vocabulary->spellings.items[id].size : 0;
    return *size ? vocabulary->bytes.data + vocabulary->spellings.items[id].offset : "";
}
