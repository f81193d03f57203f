#include "shared/text/nfc.h"

#include "shared/base/memory.h"

#include <stdlib.h>
#include <utf8proc.h>

enum { LONGEST_DECOMPOSITION = 4 };

typedef struct {
    int32_t character, combining_class;
    size_t place;
} mark;

static int by_class(const void *a, const void *b)
{
    const mark *left = a, *right = b;
    if (left->combining_class != right->combining_class)
        return left->combining_class - right->combining_class;
    return (left->place > right->place) - (left->place < right->place);
}

/* utf8proc's own ordering takes time with the square of a run, so that one record could stall a host. */
static void order_marks(int32_t *characters, size_t count)
{
    struct {
        mark *items;
        size_t count, capacity;
    } run = {0};
    for (size_t at = 0; at <= count; at++) {
        int32_t combining_class = at < count ? utf8proc_get_property(characters[at])->combining_class : 0;
        if (combining_class) {
            VL_PUSH(&run, (mark){characters[at], combining_class, at});
            continue;
        }
        if (run.count > 1)
            qsort(run.items, run.count, sizeof(mark), by_class);
        for (size_t i = 0; i < run.count; i++)
            characters[at - run.count + i] = run.items[i].character;
        run.count = 0;
    }
    free(run.items);
}

char *vl_nfc(const char *text, size_t *size)
{
    const utf8proc_option_t options = UTF8PROC_STABLE | UTF8PROC_COMPOSE;
    size_t count = 0, capacity = 0;
    int32_t *characters = vl_grow(NULL, &capacity, *size + 1, sizeof *characters);
    for (size_t at = 0; at < *size;) {
        int32_t character;
        at += (size_t)utf8proc_iterate((const uint8_t *)text + at, (ssize_t)(*size - at), &character);
        characters = vl_grow(characters, &capacity, count + LONGEST_DECOMPOSITION + 1, sizeof *characters);
        ssize_t parts =
            utf8proc_decompose_char(character, characters + count, LONGEST_DECOMPOSITION, options, NULL);
        VL_ASSERT(parts >= 0 && parts <= LONGEST_DECOMPOSITION);
        count += (size_t)parts;
    }
    order_marks(characters, count);
    *size = (size_t)utf8proc_reencode(characters, (ssize_t)count, options);
    return (char *)characters;
}
