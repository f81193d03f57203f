#include "shared/text/tokenizers/nfc.h"

#include "shared/base/memory.h"

#include <stdlib.h>
#include <utf8proc.h>

enum { LONGEST_DECOMPOSITION = 4, LONGEST_UTF8 = 4, JUNGSEONG_O_YAE = 0x11a7 };
static const utf8proc_option_t options = UTF8PROC_STABLE | UTF8PROC_COMPOSE;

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
    VL_LIST(mark) run = {0};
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

/* Returns the size of the UTF-8. utf8proc would swallow U+11A7 after a Hangul syllable. Nothing composes with
 * that character, so the text is composed in parts that start there. */
static size_t compose(int32_t *characters, size_t count, uint8_t *text)
{
    size_t size = 0;
    for (size_t start = 0, end = 0; start < count; start = end) {
        for (end++; end < count && characters[end] != JUNGSEONG_O_YAE;)
            end++;
        ssize_t composed = utf8proc_normalize_utf32(characters + start, (ssize_t)(end - start), options);
        for (ssize_t i = 0; i < composed; i++)
            size += (size_t)utf8proc_encode_char(characters[start + (size_t)i], text + size);
    }
    return size;
}

char *vl_nfc(const char *text, size_t *size)
{
    size_t count = 0, capacity = 0;
    int32_t *characters = vl_grow(NULL, &capacity, *size + 1, sizeof *characters);
    for (size_t at = 0; at < *size;) {
        int32_t character;
        at += (size_t)utf8proc_iterate((const uint8_t *)text + at, (ssize_t)(*size - at), &character);
        characters = vl_grow(characters, &capacity, count + LONGEST_DECOMPOSITION, sizeof *characters);
        ssize_t parts =
            utf8proc_decompose_char(character, characters + count, LONGEST_DECOMPOSITION, options, NULL);
        VL_ASSERT(parts >= 0 && parts <= LONGEST_DECOMPOSITION);
        count += (size_t)parts;
    }
    order_marks(characters, count);
    uint8_t *normal = vl_allocate_raw(count + 1, LONGEST_UTF8);
    *size = compose(characters, count, normal);
    free(characters);
    return (char *)normal;
}
