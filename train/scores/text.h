/* Characters, words and distances between texts. White space and lower case are Python's, since published
 * scores come from there. */
#pragma once

#include "shared/text/tokenizers/spaces.h"

/* Borrowed UTF-8, which may hold NULs and need not end in one. */
typedef struct {
    const char *text;
    size_t size;
} vl_passage;

static inline vl_passage vl_passage_from(vl_passage whole, size_t first)
{
    return (vl_passage){whole.text + first, whole.size - first};
}

/* Code points, or a hash for each word. Start from {0}; free `items`. */
typedef VL_LIST(uint64_t) vl_symbols;

vl_symbols vl_characters(vl_passage passage);
vl_symbols vl_lower_characters(vl_passage passage);
/* Adds the characters from `first` to before `end` as one word, unless there are none. */
void vl_add_word(vl_symbols *words, const vl_symbols *characters, size_t first, size_t end);

/* The fewest insertions, deletions and replacements that turn one into the other. */
size_t vl_edit_distance(const vl_symbols *first, const vl_symbols *second);
