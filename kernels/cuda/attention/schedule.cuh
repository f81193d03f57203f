/* Numbers the work of a launch. An item is one tile of one span's queries or keys, for one head.
 *
 * Items go by span, then by a section of heads that is at most what stays in L2, then by tile, the costliest
 * under a causal mask first. No list is built: each span owns a run of slots that follows from its own first
 * row, and a slot that it does not fill gives empty items. */
#pragma once

#include "kernels/cuda/attention/paths.cuh"

namespace attention
{

enum class side { queries, keys };

struct work {
    vl_attention_span span;
    int span_index, head;
    int row; /* the tile's first, counted from the start of the span; negative if the item is empty */
};

__host__ __device__ inline int first_row(const vl_attention_span &span, side of)
{
    return of == side::queries ? span.first_query : span.first_key;
}

__host__ __device__ inline int row_count(const vl_attention_span &span, side of)
{
    return of == side::queries ? span.queries : span.keys;
}

/* Leaves room for every span's tiles, though its last one is not full. */
__host__ __device__ inline int first_slot(int first_row, int span_index, int tile_rows)
{
    return first_row / tile_rows + span_index;
}

inline int longest_span(const vl_attention &a, side of)
{
    int longest = 0;
    for (int i = 0; i < a.span_count; i++)
        longest = VL_MAX(longest, row_count(a.host_spans[i], of));
    return longest;
}

struct schedule {
    const vl_attention_span *spans;
    int span_count;
    side tiled;
    bool last_first; /* the order of a head's tiles */
    int tile_rows, heads, section_heads;
    int slots_each; /* if not 0, every span has this many slots, and none is searched for */
    int items;

    schedule(const vl_attention &a, side tiled, int tile_rows, int heads)
        : spans(a.spans), span_count(a.span_count), tiled(tiled), last_first(tiled == side::queries),
          tile_rows(tile_rows), heads(heads)
    {
        const vl_attention_span &last = a.host_spans[span_count - 1];
        int slots = first_slot(first_row(last, tiled) + row_count(last, tiled), span_count, tile_rows);
        int64_t most_tiles = vl_divide_up(longest_span(a, tiled), tile_rows);
        slots_each = most_tiles * span_count <= slots ? (int)most_tiles : 0;
        items = heads * (int)VL_MIN(most_tiles * span_count, slots);

        /* A tile of queries passes over keys and values, which heads may share. A tile of keys passes over
         * queries, the output's gradient and a float32 sum. */
        const int64_t cached_bytes = 20 * VL_MIB;
        bool by_queries = tiled == side::queries;
        int64_t rows = VL_MAX(longest_span(a, by_queries ? side::keys : side::queries), 1);
        int64_t fitting = VL_MAX(cached_bytes / (rows * a.head_size * (by_queries ? 4 : 8)), 1);
        section_heads = (int)VL_MIN(fitting * (by_queries ? a.heads / a.key_heads : 1), heads);
    }

    /* For blocks that draw their items. Without a mask, a head's tiles cost the same, and if they run
     * together, memory is read only once. */
    void go_head_by_head(const vl_attention &a)
    {
        if (!a.causal)
            section_heads = 1;
    }

    __device__ int first_slot_of(int span_index) const
    {
        if (slots_each)
            return span_index * slots_each;
        return first_slot(first_row(spans[span_index], tiled), span_index, tile_rows);
    }

    __device__ int span_at(int slot) const
    {
        if (slots_each)
            return slot / slots_each;
        int low = 0;
        for (int high = span_count; high - low > 1;) {
            int middle = (low + high) / 2;
            (first_slot_of(middle) <= slot ? low : high) = middle;
        }
        return low;
    }

    __device__ work find(int item) const
    {
        int span_index = span_at(item / heads);
        vl_attention_span span = spans[span_index];
        int tiles = (row_count(span, tiled) + tile_rows - 1) / tile_rows;
        int place = item - first_slot_of(span_index) * heads;
        if (place < 0 || place >= tiles * heads)
            return {span, span_index, 0, -1};
        /* Counted from the end, so that the last section is a whole one: its cheap tiles keep the other
         * blocks busy until its costly ones are done. */
        int later = tiles * heads - 1 - place;
        int first_head = later / (tiles * section_heads) * section_heads;
        int section = min(section_heads, heads - first_head);
        later -= first_head * tiles;
        int tile = last_first ? later / section : tiles - 1 - later / section;
        return {span, span_index, first_head + later % section, tile * tile_rows};
    }
};

/* How many of its span's keys a query sees. */
__device__ inline int keys_seen(const vl_attention_span &span, bool causal, int query)
{
    return causal ? max(min(query + 1 + span.keys - span.queries, span.keys), 0) : span.keys;
}

/* The first of its span's queries that sees a key. None sees one beyond the span's end. */
__device__ inline int first_query_seeing(const vl_attention_span &span, bool causal, int key)
{
    if (key >= span.keys)
        return INT32_MAX;
    return causal ? max(key + span.queries - span.keys, 0) : 0;
}

__device__ inline int key_head_of(const vl_attention &a, int head)
{
    return head / (a.heads / a.key_heads);
}

/* A query's place in an array of heads x query rows, such as the log sums. */
__device__ inline int64_t statistic_index(const vl_attention &a, const vl_attention_span &span, int head,
                                          int query)
{
    return head * a.queries.rows + span.first_query + query;
}

} // namespace attention
