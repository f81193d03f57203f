#include "shared/text/tokenizers/vocabulary.h"

#include "shared/base/random.h"

#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

enum { SHORT_WORD = 64 }; /* needs no allocation */
static const uint32_t INDEX_MASK = (1 << 24) - 1;

static vl_hash_index make_index(size_t count)
{
    size_t size = 16;
    while (size < 2 * count)
        size *= 2;
    return (vl_hash_index){vl_allocate(size, sizeof(uint32_t)), size - 1};
}

void vl_vocabulary_spell(vl_vocabulary *vocabulary, int32_t id, const char *bytes, size_t size)
{
    while (vocabulary->spellings.count <= (size_t)id)
        VL_PUSH(&vocabulary->spellings, (vl_spelling){0});
    vocabulary->spellings.items[id] = (vl_spelling){vocabulary->bytes.size, size};
    vl_buffer_append(&vocabulary->bytes, bytes, size);
}

/* Most probes find another key. Its tag says so, which saves reading it from memory far away. */
typedef struct {
    uint32_t *slot; /* the key's, or the empty one where it belongs */
    uint32_t tag;
} probe;

static uint32_t tag_of(uint64_t hash)
{
    return (uint32_t)(hash >> 32) & ~INDEX_MASK;
}

static int32_t index_in(probe found)
{
    return (int32_t)(*found.slot & INDEX_MASK) - 1;
}

static void fill(probe found, size_t index)
{
    *found.slot = found.tag | ((uint32_t)index + 1);
}

static probe probe_token(const vl_vocabulary *vocabulary, const char *bytes, size_t size)
{
    const vl_hash_index *index = &vocabulary->by_bytes;
    uint64_t hash = XXH3_64bits(bytes, size);
    for (uint64_t at = hash;; at++) {
        probe found = {&index->slots[at & index->mask], tag_of(hash)};
        if (!*found.slot)
            return found;
        if ((*found.slot & ~INDEX_MASK) != found.tag)
            continue;
        size_t other_size;
        const char *other = vl_vocabulary_bytes(vocabulary, index_in(found), &other_size);
        if (other_size == size && memcmp(other, bytes, size) == 0)
            return found;
    }
}

void vl_vocabulary_index(vl_vocabulary *vocabulary, const vl_tokens *ids)
{
    vocabulary->by_bytes = make_index(ids->count);
    for (size_t i = 0; i < ids->count; i++) {
        size_t size;
        const char *bytes = vl_vocabulary_bytes(vocabulary, ids->items[i], &size);
        if (size)
            fill(probe_token(vocabulary, bytes, size), (size_t)ids->items[i]);
    }
}

int32_t vl_vocabulary_find(const vl_vocabulary *vocabulary, const char *bytes, size_t size)
{
    return index_in(probe_token(vocabulary, bytes, size));
}

static probe probe_pair(const vl_vocabulary *vocabulary, int32_t left, int32_t right)
{
    const vl_hash_index *index = &vocabulary->by_pair;
    uint64_t hash = vl_random((uint32_t)left, (uint32_t)right);
    for (uint64_t at = hash;; at++) {
        probe found = {&index->slots[at & index->mask], tag_of(hash)};
        if (!*found.slot)
            return found;
        if ((*found.slot & ~INDEX_MASK) != found.tag)
            continue;
        const vl_merge *merge = &vocabulary->merges.items[index_in(found)];
        if (merge->left == left && merge->right == right)
            return found;
    }
}

vl_status vl_vocabulary_index_merges(vl_vocabulary *vocabulary, vl_error *err)
{
    if (vocabulary->merges.count > INDEX_MASK)
        return vl_fail(err, VL_BAD_DATA, "%zu merges is over the limit of %u", vocabulary->merges.count,
                       INDEX_MASK);
    vocabulary->by_pair = make_index(vocabulary->merges.count);
    for (size_t i = 0; i < vocabulary->merges.count; i++) {
        const vl_merge *merge = &vocabulary->merges.items[i];
        fill(probe_pair(vocabulary, merge->left, merge->right), i);
    }
    return VL_OK;
}

/* A word is a linked list over its ids, and a heap of the merges that were once possible in it. */
typedef struct {
    size_t previous, next;
} neighbours;

typedef struct {
    vl_merge merge;
    size_t at;
} candidate;

typedef struct {
    const vl_vocabulary *vocabulary;
    int32_t *ids;
    size_t count, waiting;
    neighbours *links;
    candidate *heap; /* each merge takes one and adds at most two, so 2 * count is room enough */
} word;

static bool goes_first(const candidate *a, const candidate *b)
{
    return a->merge.rank != b->merge.rank ? a->merge.rank < b->merge.rank : a->at < b->at;
}

static void offer_merge(word *self, size_t at)
{
    if (at >= self->count || self->links[at].next >= self->count)
        return;
    int32_t found = index_in(probe_pair(self->vocabulary, self->ids[at], self->ids[self->links[at].next]));
    if (found < 0)
        return;
    candidate offer = {self->vocabulary->merges.items[found], at};
    size_t place = self->waiting++;
    for (; place > 0 && goes_first(&offer, &self->heap[(place - 1) / 2]); place = (place - 1) / 2)
        self->heap[place] = self->heap[(place - 1) / 2];
    self->heap[place] = offer;
}

static candidate take_best(word *self)
{
    candidate best = self->heap[0], last = self->heap[--self->waiting];
    size_t place = 0;
    for (size_t child = 1; child < self->waiting; place = child, child = 2 * child + 1) {
        child += child + 1 < self->waiting && goes_first(&self->heap[child + 1], &self->heap[child]);
        if (!goes_first(&self->heap[child], &last))
            break;
        self->heap[place] = self->heap[child];
    }
    self->heap[place] = last;
    return best;
}

static size_t merge_word(word *self)
{
    for (size_t i = 0; i < self->count; i++)
        self->links[i] = (neighbours){i - 1, i + 1};
    for (size_t i = 0; i < self->count; i++)
        offer_merge(self, i);
    while (self->waiting) {
        candidate best = take_best(self);
        neighbours *link = &self->links[best.at];
        if (self->ids[best.at] != best.merge.left || link->next >= self->count ||
            self->ids[link->next] != best.merge.right)
            continue;
        self->ids[best.at] = best.merge.merged;
        self->ids[link->next] = -1;
        link->next = self->links[link->next].next;
        if (link->next < self->count)
            self->links[link->next].previous = best.at;
        offer_merge(self, link->previous);
        offer_merge(self, best.at);
    }
    size_t kept = 0;
    for (size_t at = 0; at < self->count; at = self->links[at].next)
        self->ids[kept++] = self->ids[at];
    return kept;
}

size_t vl_vocabulary_merge(const vl_vocabulary *vocabulary, int32_t *ids, size_t count)
{
    if (count <= SHORT_WORD) {
        neighbours links[SHORT_WORD];
        candidate heap[2 * SHORT_WORD];
        return merge_word(&(word){vocabulary, ids, count, 0, links, heap});
    }
    word self = {vocabulary,
                 ids,
                 count,
                 0,
                 vl_allocate_raw(count, sizeof(neighbours)),
                 vl_allocate_raw(2 * count, sizeof(candidate))};
    size_t kept = merge_word(&self);
    free(self.links);
    free(self.heap);
    return kept;
}

void vl_vocabulary_free(vl_vocabulary *vocabulary)
{
    vl_buffer_free(&vocabulary->bytes);
    free(vocabulary->spellings.items);
    free(vocabulary->merges.items);
    free(vocabulary->by_bytes.slots);
    free(vocabulary->by_pair.slots);
}
