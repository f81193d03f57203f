#include "train/scores/text.h"

#include <stdlib.h>
#include <utf8proc.h>
#include <xxhash.h>

/* Moves `at` past the character. */
static int32_t next_character(vl_passage passage, size_t *at)
{
    int32_t character;
    utf8proc_ssize_t size = utf8proc_iterate((const uint8_t *)passage.text + *at,
                                             (utf8proc_ssize_t)(passage.size - *at), &character);
    VL_ASSERT(size > 0);
    *at += (size_t)size;
    return character;
}

vl_symbols vl_characters(vl_passage passage)
{
    vl_symbols characters = {0};
    for (size_t at = 0; at < passage.size;)
        VL_PUSH(&characters, (uint64_t)next_character(passage, &at));
    return characters;
}

/* Whether the nearest character on that side of `at`, marks and apostrophes aside, is a letter with a case.
 */
static bool has_cased_neighbour(const vl_symbols *text, size_t at, int side)
{
    for (at += (size_t)side; at < text->count; at += (size_t)side) {
        int32_t character = (int32_t)text->items[at];
        switch (utf8proc_category(character)) {
        case UTF8PROC_CATEGORY_LU:
        case UTF8PROC_CATEGORY_LL:
        case UTF8PROC_CATEGORY_LT:
            return true;
        case UTF8PROC_CATEGORY_LM:
        case UTF8PROC_CATEGORY_MN:
        case UTF8PROC_CATEGORY_ME:
        case UTF8PROC_CATEGORY_CF:
        case UTF8PROC_CATEGORY_SK:
            continue;
        default:
            if (character != '\'' && character != '.' && character != ':' && character != 0x2019)
                return false;
        }
    }
    return false;
}

vl_symbols vl_lower_characters(vl_passage passage)
{
    enum { DOTTED_I = 0x130, DOT_ABOVE = 0x307, SIGMA = 0x3a3, FINAL_SIGMA = 0x3c2 };
    vl_symbols text = vl_characters(passage), lower = {0};
    for (size_t i = 0; i < text.count; i++) {
        int32_t character = (int32_t)text.items[i];
        bool is_final =
            character == SIGMA && has_cased_neighbour(&text, i, -1) && !has_cased_neighbour(&text, i, 1);
        VL_PUSH(&lower, (uint64_t)(is_final ? FINAL_SIGMA : utf8proc_tolower(character)));
        if (character == DOTTED_I)
            VL_PUSH(&lower, DOT_ABOVE);
    }
    free(text.items);
    return lower;
}

void vl_add_word(vl_symbols *words, const vl_symbols *characters, size_t first, size_t end)
{
    if (end > first)
        VL_PUSH(words, XXH3_64bits(characters->items + first, (end - first) * sizeof *characters->items));
}

size_t vl_edit_distance(const vl_symbols *first, const vl_symbols *second)
{
    size_t *row = vl_allocate_raw(second->count + 1, sizeof *row);
    for (size_t j = 0; j <= second->count; j++)
        row[j] = j;
    for (size_t i = 0; i < first->count; i++) {
        size_t diagonal = row[0]++;
        for (size_t j = 0; j < second->count; j++) {
            size_t replacing = diagonal + (first->items[i] != second->items[j]);
            diagonal = row[j + 1];
            row[j + 1] = VL_MIN(replacing, VL_MIN(diagonal, row[j]) + 1);
        }
    }
    size_t distance = row[second->count];
    free(row);
    return distance;
}
