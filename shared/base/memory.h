/* Host memory. Allocation never returns NULL: out of memory ends the process with a message, so check
 * sizes that come from input against a limit first. Release everything here with free(). */
#pragma once

#include "shared/base/error.h"

#include <stdarg.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define VL_COUNT(array) (sizeof(array) / sizeof((array)[0]))
#define VL_MIN(a, b) ((a) < (b) ? (a) : (b))
#define VL_MAX(a, b) ((a) > (b) ? (a) : (b))
#define VL_NEVER_NULL __attribute__((returns_nonnull))

enum { VL_KIB = 1 << 10, VL_MIB = 1 << 20, VL_GIB = 1 << 30 };

static inline int64_t vl_divide_up(int64_t value, int64_t divisor)
{
    return (value + divisor - 1) / divisor;
}

static inline int64_t vl_round_up(int64_t value, int64_t multiple)
{
    return vl_divide_up(value, multiple) * multiple;
}

VL_NEVER_NULL void *vl_allocate(size_t count, size_t size); /* zeroed */
VL_NEVER_NULL void *vl_allocate_raw(size_t count, size_t size);
VL_NEVER_NULL void *vl_reallocate(void *items, size_t count, size_t size);
VL_NEVER_NULL void *vl_duplicate(const void *bytes, size_t size); /* with a NUL after the copy */
VL_NEVER_NULL char *vl_copy_text(const char *text);
VL_NEVER_NULL char *vl_format(const char *format, ...) VL_PRINTF(1);

/* Zeroed, and starting on a cache line. */
VL_NEVER_NULL void *vl_allocate_aligned(size_t size);
enum { VL_CACHE_LINE_BYTES = 64 };

/* Call at the start. Makes malloc reuse freed pixel buffers: returning each to the kernel costs
 * a page fault per 4 KiB of the next picture, under a lock that all threads share. */
void vl_tune_allocator(void);
enum { VL_REUSED_MAX_BYTES = 32 * VL_MIB }; /* glibc reuses no larger block */

/* Returns `items` with room for `needed` of them, and updates `capacity`. New room is not zeroed. */
VL_NEVER_NULL void *vl_grow(void *items, size_t *capacity, size_t needed, size_t size);

/* A growing array. Start from {0}; free `items`. */
#define VL_LIST(type)           \
    struct {                    \
        type *items;            \
        size_t count, capacity; \
    }

/* Appends to a VL_LIST, or any other struct with `items`, `count` and `capacity`. */
#define VL_PUSH(list, ...)                                                                                   \
    do {                                                                                                     \
        (list)->items = vl_grow((list)->items, &(list)->capacity, (list)->count + 1, sizeof *(list)->items); \
        (list)->items[(list)->count] = (__VA_ARGS__);                                                        \
        (list)->count++;                                                                                     \
    } while (0)

/* Growing bytes, with a NUL after them once anything was appended. Start from {0}. */
typedef struct {
    char *data;
    size_t size, capacity;
} vl_buffer;

/* Makes the buffer `size` bytes longer and returns the new bytes for the caller to fill. */
VL_NEVER_NULL char *vl_buffer_extend(vl_buffer *buffer, size_t size);
void vl_buffer_append(vl_buffer *buffer, const void *bytes, size_t size);
void vl_buffer_append_text(vl_buffer *buffer, const char *text);
void vl_buffer_printf(vl_buffer *buffer, const char *format, ...) VL_PRINTF(2);
void vl_buffer_vprintf(vl_buffer *buffer, const char *format, va_list arguments) VL_VPRINTF(2);
void vl_buffer_truncate(vl_buffer *buffer, size_t size);
void vl_buffer_free(vl_buffer *buffer);

/* A list that owns its strings. Start from {0}. */
typedef VL_LIST(char *) vl_strings;

void vl_strings_add(vl_strings *list, const char *text);
void vl_strings_take(vl_strings *list, char *text);
int64_t vl_strings_find(const vl_strings *list, const char *text); /* -1 if absent */
void vl_strings_sort(vl_strings *list);
VL_NEVER_NULL char *vl_strings_join(const vl_strings *list, const char *separator);
/* Adds the pieces of `text` between any of `separators`, leaving out empty ones. */
void vl_strings_split(vl_strings *list, const char *text, const char *separators);
void vl_strings_free(vl_strings *list);

bool vl_starts_with(const char *text, const char *prefix);
bool vl_ends_with(const char *text, const char *suffix);
bool vl_is_one_of(const char *word, const char *const *words); /* which end with NULL */
