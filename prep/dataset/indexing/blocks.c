#include "prep/dataset/indexing/blocks.h"

#include "shared/base/log.h"

#include <inttypes.h>

void vl_record_runs_add(vl_record_runs *runs, int64_t record, uint32_t file, vl_block_place block)
{
    const vl_record_run *last = runs->count ? &runs->items[runs->count - 1] : NULL;
    bool goes_on = last && last->block.bytes == block.bytes &&
                   (!block.bytes || (last->file == file && last->block.number == block.number));
    if (!goes_on)
        VL_PUSH(runs, (vl_record_run){record, file, block});
}

/* Members ascend, but for the copies of a weighted file. So the search starts at the last one's run. */
static size_t run_of(const vl_record_runs *runs, size_t near, int64_t record)
{
    while (runs->items[near].first_record > record)
        near--;
    while (near + 1 < runs->count && runs->items[near + 1].first_record <= record)
        near++;
    return near;
}

/* The blocks, up to the last one of training, that hold a record for evaluation. */
static int64_t count_held_out(const vl_record_runs *runs, size_t last, const vl_index *index)
{
    int64_t count = 0;
    size_t run = 0;
    for (int64_t i = 0; i < index->summary.splits[VL_EVAL_SPLIT].samples; i++) {
        size_t own = run_of(runs, run, index->members[VL_EVAL_SPLIT][i]);
        count += (!i || own != run) && own <= last && runs->items[own].block.bytes;
        run = own;
    }
    return count;
}

static void describe(int64_t blocks, int64_t bytes, int64_t held_out, vl_index *index)
{
    enum { FEW = 4 };
    int64_t in_window = VL_MAX(blocks / vl_divide_up(bytes, index->window_bytes), 1);
    vl_strings_take(in_window < FEW ? &index->summary.warnings : &index->summary.notes,
                    vl_format("a shuffle mixes about %" PRId64 " of the %" PRId64
                              " row groups at a time; if the data is sorted, raise --shuffle_window_mib",
                              in_window, blocks));
    if (held_out)
        vl_strings_take(&index->summary.notes,
                        vl_format("--val_size makes each evaluation decode %" PRId64 " row group%s again; "
                                  "--eval_path or a cache avoids that",
                                  held_out, vl_plural(held_out)));
}

void vl_blocks_make(const vl_record_runs *runs, int64_t window_bytes, vl_index *index)
{
    int64_t blocks = 0, bytes = 0;
    size_t run = 0;
    for (int64_t i = 0; i < index->summary.splits[VL_TRAIN_SPLIT].samples; i++) {
        size_t own = run_of(runs, run, index->members[VL_TRAIN_SPLIT][i]);
        if (!i || own != run) {
            VL_PUSH(&index->blocks, (vl_member_block){0, runs->items[own].block.bytes});
            blocks += runs->items[own].block.bytes > 0;
            bytes += runs->items[own].block.bytes;
        }
        index->blocks.items[index->blocks.count - 1].count++;
        run = own;
    }
    if (blocks > 1 && bytes > 2 * window_bytes) {
        index->window_bytes = window_bytes;
        describe(blocks, bytes, count_held_out(runs, run, index), index);
    } else {
        index->blocks.count = 0;
    }
}
