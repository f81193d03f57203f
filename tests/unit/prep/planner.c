#include "prep/index/planner.h"
#include "prep/index/order.h"
#include "prep/samples/cost.h"
#include "shared/base/random.h"
#include "shared/model/presets/presets.h"

#include <math.h>
#include <setjmp.h>
#include <stdlib.h>
#include <string.h>

#include <cmocka.h>

static const vl_pack_limits roomy = {1 << 15, 1 << 30, 1 << 30, 1 << 30};

/* Records of 100 to 4,000 tokens for the 2B model, each with one picture that fills a random share of it. */
static vl_index make_index(int64_t count)
{
    vl_model_config config;
    vl_error err;
    assert_int_equal(vl_preset_config("qwen2-vl-2b", &config, &err), VL_OK);
    vl_index index = {.summary.records = count, .sizes = vl_allocate((size_t)count, sizeof(vl_record_size))};
    index.members[VL_TRAIN_SPLIT] = vl_allocate((size_t)count, sizeof(uint32_t));
    index.summary.splits[VL_TRAIN_SPLIT].samples = count;
    for (uint32_t i = 0; i < count; i++) {
        int32_t tokens = 100 + (int32_t)vl_random_below(1, i, 3901),
                labels = 1 + (int32_t)vl_random_below(2, i, 49);
        int32_t media_tokens = 1 + (int32_t)vl_random_below(3, i, (uint64_t)tokens - 50);
        vl_medium picture = {.frames = 1, .height = 28, .width = 28 * media_tokens};
        double cost = vl_decoder_cost(&config, tokens, labels) + vl_tower_cost(&config, &picture);
        index.sizes[i] = (vl_record_size){tokens, labels, 4 * media_tokens, tokens, 0, (float)cost};
        index.members[VL_TRAIN_SPLIT][i] = i;
        if (tokens > index.sizes[index.longest[VL_TRAIN_SPLIT]].length)
            index.longest[VL_TRAIN_SPLIT] = i;
    }
    return index;
}

static vl_pack plan(const vl_index *index, vl_address address)
{
    vl_pack pack;
    vl_error err;
    assert_int_equal(vl_plan(index, &address, &pack, &err), VL_OK);
    return pack;
}

/* Puts each entry of the step's packs at its ordinal, and checks limits and pass counts on the way. */
static void gather_step(const vl_index *index, vl_address address, vl_pack_entry *by_ordinal)
{
    int32_t passes = 0;
    for (address.rank = 0; address.rank < address.ranks; address.rank++) {
        for (address.pass = 0; address.pass <= passes; address.pass++) {
            vl_pack pack = plan(index, address);
            assert_true(pack.passes >= 1 && (!passes || pack.passes == passes));
            passes = pack.passes;
            assert_true(address.pass < passes || pack.count == 0);
            vl_pack_limits left = address.limits;
            for (int32_t i = 0; i < pack.count; i++) {
                const vl_record_size *size = &index->sizes[pack.entries[i].sample.record];
                left = (vl_pack_limits){left.samples - 1, left.tokens - size->tokens,
                                        left.labels - size->labels, left.patches - size->patches};
                assert_true(by_ordinal[pack.entries[i].ordinal].loss_weight == 0);
                by_ordinal[pack.entries[i].ordinal] = pack.entries[i];
            }
            assert_true(left.samples >= 0 && left.tokens >= 0 && left.labels >= 0 && left.patches >= 0);
            vl_pack_free(&pack);
        }
    }
}

static void an_epoch_holds_each_record_once_however_it_is_packed(void **state)
{
    (void)state;
    enum { COUNT = 101 };
    vl_index index = make_index(COUNT);
    const vl_pack_limits limits[] = {roomy, {4, 6000, 120, 16000}, {1, 4000, 50, 16000}};
    for (vl_ordering ordering = VL_IN_ORDER; ordering <= VL_GROUPED_BY_LENGTH; ordering++) {
        vl_pack_entry entries[VL_COUNT(limits)][COUNT] = {0};
        for (size_t i = 0; i < VL_COUNT(limits); i++)
            for (int64_t first = 0; first < COUNT; first += 18)
                gather_step(&index,
                            (vl_address){.ordering = ordering,
                                         .seed = 5,
                                         .first_sample = first,
                                         .micro_batch = 2,
                                         .accumulation = 3,
                                         .ranks = 3,
                                         .limits = limits[i]},
                            entries[i]);
        bool seen[COUNT] = {0};
        for (int i = 0; i < COUNT; i++) {
            int64_t record = entries[0][i].sample.record;
            assert_false(seen[record]);
            seen[record] = true;
            assert_true(ordering != VL_IN_ORDER || record == i);
            assert_true(entries[1][i].sample.record == record && entries[2][i].sample.record == record);
        }
    }
    vl_index_free(&index);
}

/* Four samples with 1, 3, 4 and 12 labels and the summed losses below, dealt to two ranks. */
static double step_loss(vl_loss_reduction reduction, int32_t micro_batch, const double *class_weights)
{
    static const double losses[] = {2, 9, 4, 60};
    static const int32_t labels[] = {1, 3, 4, 12};
    vl_index index = make_index(4);
    vl_strings_split(&index.summary.classes, "a b", " ");
    for (int i = 0; i < 4; i++) {
        index.sizes[i].labels = class_weights ? 1 : labels[i];
        index.sizes[i].class_number = i == 1;
    }
    vl_pack_entry entries[4] = {0};
    gather_step(&index,
                (vl_address){.micro_batch = micro_batch,
                             .accumulation = 2 / micro_batch,
                             .ranks = 2,
                             .reduction = reduction,
                             .class_weight_count = class_weights ? 2 : 0,
                             .class_weights = class_weights,
                             .limits = roomy},
                entries);
    double sum = 0, shares = 0;
    for (int i = 0; i < 4; i++) {
        sum += entries[i].loss_weight * losses[i];
        shares += entries[i].loss_share;
    }
    vl_index_free(&index);
    return sum / shares;
}

static void weights_give_each_way_of_averaging(void **state)
{
    (void)state;
    const double classes[] = {1, 3};
    const double pairs[][2] = {
        {step_loss(VL_BY_TOKENS, 2, NULL), 75.0 / 20},
        {step_loss(VL_BY_SAMPLES, 2, NULL), (2 + 3 + 1 + 5) / 4.0},
        {step_loss(VL_BY_MICRO_BATCH, 2, NULL), (11.0 / 4 + 64.0 / 16) / 2},
        {step_loss(VL_BY_RANK, 1, NULL), (6.0 / 5 + 69.0 / 15) / 2}, /* ranks take micro-batches by turns */
        {step_loss(VL_BY_TOKENS, 2, classes), (2 + 27 + 4 + 60) / 6.0},
        {step_loss(VL_BY_SAMPLES, 2, classes), (2 + 27 + 4 + 60) / 6.0},
        {step_loss(VL_BY_MICRO_BATCH, 2, classes), (29.0 / 4 + 64.0 / 2) / 2},
    };
    for (size_t i = 0; i < VL_COUNT(pairs); i++)
        assert_true(fabs(pairs[i][0] - pairs[i][1]) < 1e-12);
}

static void the_slowest_of_8_ranks_is_within_3_percent_of_the_mean(void **state)
{
    (void)state;
    enum { STEPS = 100, RANKS = 8, STEP_SAMPLES = 64 };
    vl_index index = make_index(STEPS * STEP_SAMPLES);
    vl_address address = {
        .ordering = VL_SHUFFLED, .micro_batch = 8, .accumulation = 1, .ranks = RANKS, .limits = roomy};
    double excess = 0;
    for (; address.first_sample < STEPS * STEP_SAMPLES; address.first_sample += STEP_SAMPLES) {
        double total = 0, slowest = 0;
        for (address.rank = 0; address.rank < RANKS; address.rank++) {
            vl_pack pack = plan(&index, address);
            double cost = 0;
            for (int32_t i = 0; i < pack.count; i++)
                cost += index.sizes[pack.entries[i].sample.record].cost;
            total += cost;
            slowest = fmax(slowest, cost);
            vl_pack_free(&pack);
        }
        excess += (slowest * RANKS / total - 1) / STEPS;
    }
    print_message("the slowest rank has %.2f%% more FLOPs than the mean\n", 100 * excess);
    assert_true(excess < 0.03);
    vl_index_free(&index);
}

static void packs_are_even(void **state)
{
    (void)state;
    vl_index index = make_index(10);
    for (int i = 0; i < 10; i++)
        index.sizes[i] = (vl_record_size){.tokens = 100, .labels = 1, .cost = 1};
    vl_pack pack = plan(
        &index, (vl_address){.micro_batch = 10, .accumulation = 1, .ranks = 1, .limits = {99, 900, 99, 0}});
    assert_true(pack.passes == 2 && pack.count == 5);
    vl_pack_free(&pack);
    vl_index_free(&index);
}

static void the_shuffle_is_uniform_and_never_changes(void **state)
{
    (void)state;
    enum { TRIALS = 12000 };
    int seen[3][3] = {0};
    for (uint64_t key = 0; key < TRIALS; key++)
        seen[vl_shuffle_at(key, 3, 0)][vl_shuffle_at(key, 3, 1)]++;
    for (int first = 0; first < 3; first++)
        for (int second = 0; second < 3; second++) /* within four standard deviations */
            assert_true(first == second ? !seen[first][second] : abs(seen[first][second] - TRIALS / 6) < 165);

    static const int64_t order[] = {3, 9, 2, 6, 0, 4, 1, 5, 8, 7}; /* checkpoints rely on it */
    for (int64_t place = 0; place < 10; place++) {
        assert_int_equal(vl_shuffle_at(42, 10, place), order[place]);
        assert_int_equal(vl_shuffle_place_of(42, 10, order[place]), place);
    }
}

static void grouping_sorts_blocks_and_starts_with_the_longest(void **state)
{
    (void)state;
    enum { COUNT = 1000, BLOCK = 50 * 4 };
    vl_index index = make_index(COUNT);
    uint32_t records[COUNT], next_epoch[COUNT];
    vl_address address = {.ordering = VL_GROUPED_BY_LENGTH, .micro_batch = 2, .accumulation = 2};
    vl_order_records(&index, &address, COUNT, records);
    assert_int_equal(index.sizes[records[0]].length, index.sizes[index.longest[VL_TRAIN_SPLIT]].length);
    for (int i = 0; i < COUNT; i++)
        assert_true(i % BLOCK < 2 || index.sizes[records[i]].length <= index.sizes[records[i - 1]].length);
    address.epoch = 1;
    vl_order_records(&index, &address, COUNT, next_epoch);
    assert_memory_not_equal(records, next_epoch, sizeof records);
    vl_index_free(&index);
}

static void senseless_addresses_are_refused(void **state)
{
    (void)state;
    vl_index index = make_index(10);
    vl_address wrong[14];
    for (size_t i = 0; i < VL_COUNT(wrong); i++)
        wrong[i] = (vl_address){.micro_batch = 2, .accumulation = 1, .ranks = 2, .limits = roomy};
    wrong[0].split = VL_SPLITS;
    wrong[1].split = VL_EVAL_SPLIT;
    wrong[2].first_sample = 10;
    wrong[3].first_sample = -1;
    wrong[4].epoch = -1;
    wrong[5].micro_batch = 0;
    wrong[6].micro_batch = wrong[6].accumulation = wrong[6].ranks = INT32_MAX;
    wrong[7].rank = 2;
    wrong[8].pass = -1;
    wrong[9].limits.tokens = 99;
    wrong[10].limits.samples = 0;
    wrong[11].class_weight_count = 3;
    wrong[12].class_weight_count = -1;
    memset(&wrong[13].reduction, 0xff, sizeof wrong[13].reduction);
    for (size_t i = 0; i < VL_COUNT(wrong); i++) {
        vl_pack pack;
        vl_error err;
        assert_int_equal(vl_plan(&index, &wrong[i], &pack, &err), VL_USAGE);
    }
    vl_index_free(&index);
}

static void a_stored_index_shows_any_damage(void **state)
{
    (void)state;
    vl_index index = make_index(3), copy;
    vl_buffer bytes = {0};
    vl_error err;
    vl_index_write(&index, &bytes);
    assert_int_equal(vl_index_read(bytes.data, bytes.size, &copy, &err), VL_OK);
    assert_true(vl_index_plan_hash(&copy) == vl_index_plan_hash(&index));
    vl_index_free(&copy);
    for (size_t i = 0; i < bytes.size; i++) {
        assert_int_equal(vl_index_read(bytes.data, i, &copy, &err), VL_BAD_DATA);
        bytes.data[i] ^= 1;
        assert_int_equal(vl_index_read(bytes.data, bytes.size, &copy, &err), VL_BAD_DATA);
        bytes.data[i] ^= 1;
    }
    vl_buffer_free(&bytes);
    vl_index_free(&index);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(an_epoch_holds_each_record_once_however_it_is_packed),
        cmocka_unit_test(weights_give_each_way_of_averaging),
        cmocka_unit_test(the_slowest_of_8_ranks_is_within_3_percent_of_the_mean),
        cmocka_unit_test(packs_are_even),
        cmocka_unit_test(the_shuffle_is_uniform_and_never_changes),
        cmocka_unit_test(grouping_sorts_blocks_and_starts_with_the_longest),
        cmocka_unit_test(senseless_addresses_are_refused),
        cmocka_unit_test(a_stored_index_shows_any_damage),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
