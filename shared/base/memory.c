#include "shared/base/memory.h"

#include <malloc.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static void *checked(void *memory, size_t count, size_t size)
{
    if (!memory) {
        fprintf(stderr, "vltune: out of host memory while asking for %.0f bytes\n",
                (double)count * (double)size);
        _exit(1);
    }
    return memory;
}

void *vl_allocate(size_t count, size_t size)
{
    return checked(calloc(VL_MAX(count, 1), VL_MAX(size, 1)), count, size);
}

void *vl_allocate_raw(size_t count, size_t size)
{
    return vl_reallocate(NULL, count, size);
}

void *vl_allocate_aligned(size_t size)
{
    size_t whole = (size / VL_CACHE_LINE_BYTES + 1) * VL_CACHE_LINE_BYTES;
    return memset(checked(aligned_alloc(VL_CACHE_LINE_BYTES, whole), 1, whole), 0, whole);
}

void *vl_reallocate(void *items, size_t count, size_t size)
{
    return checked(reallocarray(items, VL_MAX(count, 1), VL_MAX(size, 1)), count, size);
}

void *vl_duplicate(const void *bytes, size_t size)
{
    char *copy = vl_allocate_raw(size + 1, 1);
    if (size)
        memcpy(copy, bytes, size);
    copy[size] = '\0';
    return copy;
}

char *vl_copy_text(const char *text)
{
    return vl_duplicate(text, strlen(text));
}

char *vl_format(const char *format, ...)
{
    vl_buffer text = {0};
    va_list arguments;
    va_start(arguments, format);
    vl_buffer_vprintf(&text, format, arguments);
    va_end(arguments);
    return text.data;
}

void *vl_grow(void *items, size_t *capacity, size_t needed, size_t size)
{
    if (items && needed <= *capacity)
        return items;
    *capacity = VL_MAX(needed, *capacity + *capacity / 2 + 8);
    return vl_reallocate(items, *capacity, size);
}

char *vl_buffer_extend(vl_buffer *buffer, size_t size)
{
    buffer->data = vl_grow(buffer->data, &buffer->capacity, buffer->size + size + 1, 1);
    buffer->size += size;
    buffer->data[buffer->size] = '\0';
    return buffer->data + buffer->size - size;
}

void vl_buffer_append(vl_buffer *buffer, const void *bytes, size_t size)
{
    char *room = vl_buffer_extend(buffer, size);
    if (size)
        memcpy(room, bytes, size);
}

void vl_buffer_append_text(vl_buffer *buffer, const char *text)
{
    vl_buffer_append(buffer, text, strlen(text));
}

void vl_buffer_printf(vl_buffer *buffer, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    vl_buffer_vprintf(buffer, format, arguments);
    va_end(arguments);
}

void vl_buffer_vprintf(vl_buffer *buffer, const char *format, va_list arguments)
{
    VL_ASSERT(format);
    va_list again;
    va_copy(again, arguments);
    int size = vsnprintf(NULL, 0, format, again);
    va_end(again);
    VL_ASSERT(size >= 0);
    vsnprintf(vl_buffer_extend(buffer, (size_t)size), (size_t)size + 1, format, arguments);
}

void vl_buffer_truncate(vl_buffer *buffer, size_t size)
{
    VL_ASSERT(size <= buffer->size);
    buffer->size = size;
    if (buffer->data)
        buffer->data[size] = '\0';
}

void vl_buffer_free(vl_buffer *buffer)
{
    free(buffer->data);
    *buffer = (vl_buffer){0};
}

void vl_strings_add(vl_strings *list, const char *text)
{
    vl_strings_take(list, vl_copy_text(text));
}

void vl_strings_take(vl_strings *list, char *text)
{
    VL_PUSH(list, text);
}

int64_t vl_strings_find(const vl_strings *list, const char *text)
{
    for (size_t i = 0; i < list->count; i++)
        if (strcmp(list->items[i], text) == 0)
            return (int64_t)i;
    return -1;
}

static int compare_texts(const void *a, const void *b)
{
    return strcmp(*(char *const *)a, *(char *const *)b);
}

void vl_strings_sort(vl_strings *list)
{
    if (list->count)
        qsort(list->items, list->count, sizeof *list->items, compare_texts);
}

char *vl_strings_join(const vl_strings *list, const char *separator)
{
    vl_buffer text = {0};
    vl_buffer_extend(&text, 0);
    for (size_t i = 0; i < list->count; i++)
        vl_buffer_printf(&text, "%s%s", i ? separator : "", list->items[i]);
    return text.data;
}

void vl_strings_split(vl_strings *list, const char *text, const char *separators)
{
    while (*(text += strspn(text, separators))) {
        size_t size = strcspn(text, separators);
        vl_strings_take(list, vl_duplicate(text, size));
        text += size;
    }
}

void vl_strings_free(vl_strings *list)
{
    for (size_t i = 0; i < list->count; i++)
        free(list->items[i]);
    free(list->items);
    *list = (vl_strings){0};
}

bool vl_starts_with(const char *text, const char *prefix)
{
    return strncmp(text, prefix, strlen(prefix)) == 0;
}

bool vl_ends_with(const char *text, const char *suffix)
{
    size_t size = strlen(text), suffix_size = strlen(suffix);
    return size >= suffix_size && strcmp(text + size - suffix_size, suffix) == 0;
}

bool vl_is_one_of(const char *word, const char *const *words)
{
    while (*words && strcmp(*words, word) != 0)
        words++;
    return *words;
}

void vl_tune_allocator(void)
{
#ifdef __GLIBC__
    mallopt(M_MMAP_THRESHOLD, VL_REUSED_MAX_BYTES);
    mallopt(M_TRIM_THRESHOLD, 128 * VL_MIB);
    mallopt(M_TOP_PAD, 16 * VL_MIB);
#endif
}
