#include "prep/index/order.h"
#include "shared/files/files.h"

#include <setjmp.h>
#include <stdlib.h>
#include <string.h>

#include <cmocka.h>

enum { MB = 1000 * 1000 };

static vl_index make_index(const vl_member_block *blocks, size_t count, int64_t window_bytes)
{
    vl_index index = {.window_bytes = window_bytes};
    for (size_t i = 0; i < count; i++) {
        VL_PUSH(&index.blocks, blocks[i]);
        index.summary.records += blocks[i].count;
    }
    size_t records = (size_t)index.summary.records;
    index.summary.splits[VL_TRAIN_SPLIT].samples = index.summary.records;
    index.sizes = vl_allocate(records, sizeof *index.sizes);
    index.members[VL_TRAIN_SPLIT] = vl_allocate(records, sizeof(uint32_t));
    for (uint32_t i = 0; i < records; i++) {
        index.members[VL_TRAIN_SPLIT][i] = i;
        index.sizes[i] = (vl_record_size){.tokens = 1, .length = (int32_t)(i * 7 % 31)};
    }
    return index;
}

static vl_index equal_blocks(int64_t blocks, int64_t members, int64_t bytes, int64_t window_bytes)
{
    vl_member_block *all = vl_allocate((size_t)blocks, sizeof *all);
    for (int64_t i = 0; i < blocks; i++)
        all[i] = (vl_member_block){members, bytes};
    vl_index index = make_index(all, (size_t)blocks, window_bytes);
    free(all);
    return index;
}

static uint32_t *epoch_of(const vl_index *index, vl_ordering ordering, int64_t epoch, int64_t count)
{
    uint32_t *records = vl_allocate((size_t)count, sizeof *records);
    vl_order_records(index, &(vl_address){VL_TRAIN_SPLIT, ordering, 42, epoch, 0, 2, 1, 1}, count, records);
    return records;
}

static const vl_member_block mixed[] = {{40, 0}, {1, 5},  {30, 9},  {7, 100},
                                        {60, 0}, {12, 3}, {25, 10}, {25, 8}};

static void an_epoch_holds_each_member_once(void **state)
{
    (void)state;
    vl_index index = make_index(mixed, VL_COUNT(mixed), 20);
    for (int64_t epoch = 0; epoch < 8; epoch++) {
        bool met[200] = {0};
        uint32_t *records = epoch_of(&index, epoch % 2 ? VL_SHUFFLED : VL_GROUPED_BY_LENGTH, epoch, 200);
        vl_member_shuffle *shuffle = vl_member_shuffle_create(&index, VL_TRAIN_SPLIT, (uint64_t)epoch);
        int loose_in_first_half = 0;
        for (int64_t place = 0; place < 200; place++) {
            assert_false(met[records[place]]);
            met[records[place]] = true;
            assert_int_equal(vl_member_place_of(shuffle, vl_member_at(shuffle, place)), place);
            loose_in_first_half +=
                place < 100 && (records[place] < 40 || (records[place] >= 78 && records[place] < 138));
        }
        assert_in_range(loose_in_first_half, 38, 62);
        vl_member_shuffle_destroy(shuffle);
        free(records);
    }
    vl_index_free(&index);
}

static void a_window_holds_its_bytes_and_other_blocks_each_epoch(void **state)
{
    (void)state;
    vl_index index = equal_blocks(40, 50, 100, 1000);
    uint64_t first_windows[2] = {0};
    for (int64_t epoch = 0; epoch < 2; epoch++) {
        uint32_t *records = epoch_of(&index, VL_SHUFFLED, epoch, 2000);
        for (int window = 0; window < 4; window++) {
            uint64_t blocks = 0;
            for (int place = 0; place < 500; place++)
                blocks |= (uint64_t)1 << records[window * 500 + place] / 50;
            assert_int_equal(__builtin_popcountll(blocks), 10);
            first_windows[epoch] = window ? first_windows[epoch] : blocks;
        }
        free(records);
    }
    assert_int_not_equal(first_windows[0], first_windows[1]);
    vl_index_free(&index);
}

/* Resumed runs rely on the order. */
static void stored_blocks_give_the_same_order(void **state)
{
    (void)state;
    static const uint32_t expected[] = {167, 92, 52, 6, 107, 63};
    vl_index index = make_index(mixed, VL_COUNT(mixed), 20), copy;
    vl_buffer bytes = {0};
    vl_error err;
    vl_index_write(&index, &bytes);
    assert_int_equal(vl_index_read(bytes.data, bytes.size, &copy, &err), VL_OK);
    assert_int_equal(vl_index_plan_hash(&copy), vl_index_plan_hash(&index));
    vl_index_free(&copy);

    char *path = vl_format("%s/tests/fixtures/index-2.bin", vl_environment("VLTUNE_ROOT", "."));
    assert_int_equal(vl_file_read(path, VL_MIB, &bytes, &err), VL_OK);
    free(path);
    assert_int_equal(vl_index_read(bytes.data, bytes.size, &copy, &err), VL_OK);
    uint32_t *records = epoch_of(&copy, VL_SHUFFLED, 1, 200);
    for (size_t i = 0; i < VL_COUNT(expected); i++)
        assert_int_equal(records[i * 39], expected[i]);
    free(records);
    vl_index_free(&copy);

    index.blocks.items[0].count++;
    vl_buffer_truncate(&bytes, 0);
    vl_index_write(&index, &bytes);
    assert_int_equal(vl_index_read(bytes.data, bytes.size, &copy, &err), VL_BAD_DATA);
    vl_buffer_free(&bytes);
    vl_index_free(&index);
}

/* The mean over batches, for classes of equal size that lie one after the other. */
static double classes_in_a_batch(const uint32_t *records, int64_t count, int64_t classes)
{
    enum { BATCH = 64 };
    int64_t sum = 0, batches = count / BATCH;
    for (int64_t batch = 0; batch < batches; batch++) {
        bool met[1000] = {0};
        for (int64_t i = 0; i < BATCH; i++) {
            int64_t class = records[batch * BATCH + i] * classes / count;
            sum += !met[class];
            met[class] = true;
        }
    }
    return (double)sum / (double)batches;
}

/* 10 GB. The manual quotes these figures. */
static void sorted_data_is_mixed_as_far_as_a_window_reaches(void **state)
{
    (void)state;
    enum { RECORDS = 20000 };
    static const struct {
        int64_t group_mb, window_mib;
        double least; /* of 100 classes */
    } rows[] = {{100, 1024, 9.5}, {100, 4096, 27}, {10, 1024, 35}, {100, 16384, 47}};
    for (size_t i = 0; i < VL_COUNT(rows); i++) {
        int64_t groups = 10000 / rows[i].group_mb;
        vl_index index =
            equal_blocks(groups, RECORDS / groups, rows[i].group_mb * MB, rows[i].window_mib * VL_MIB);
        uint32_t *records = epoch_of(&index, VL_SHUFFLED, 0, RECORDS);
        print_message("groups of %d MB, a window of %d MiB: a batch of 64 has %.1f of 10 classes, %.1f of "
                      "100, %.1f of 1000\n",
                      (int)rows[i].group_mb, (int)rows[i].window_mib,
                      classes_in_a_batch(records, RECORDS, 10), classes_in_a_batch(records, RECORDS, 100),
                      classes_in_a_batch(records, RECORDS, 1000));
        assert_true(classes_in_a_batch(records, RECORDS, 100) >= rows[i].least);
        free(records);
        vl_index_free(&index);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(an_epoch_holds_each_member_once),
        cmocka_unit_test(a_window_holds_its_bytes_and_other_blocks_each_epoch),
        cmocka_unit_test(stored_blocks_give_the_same_order),
        cmocka_unit_test(sorted_data_is_mixed_as_far_as_a_window_reaches),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
