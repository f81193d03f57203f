/* The model's contract with the loop, for each family, on memory that starts as NaN. */
#include "kernels/operations/optimizer.h"
#include "shared/base/random.h"
#include "shared/model/presets/presets.h"
#include "train/objectives/objective.h"
#include "train/state/load.h"

#include <math.h>
#include <setjmp.h>
#include <stdlib.h>
#include <string.h>

#include <cmocka.h>

enum { TEXT_TOKENS = 9, LABELS = 4 };

static const char *const presets[] = {"qwen2-vl-tiny",  "qwen2.5-vl-tiny", "qwen3-vl-tiny",
                                      "mplug-owl-tiny", "smolvlm-tiny",    "smolvlm2-tiny"};

/* Starts with the table, so that the table's functions find the rest. */
typedef struct {
    vl_kernels k;
    vl_kernels *cpu;
    int64_t device_bytes;
    vl_buffer layers; /* that the last pass entered */
    vl_model_config config;
    vl_parameters *parameters;
    vl_model *model;
    vl_store *store;
    vl_pack pack;
    vl_outcome outcomes[2];
    vl_error err;
} bench;

static vl_status allocate_poisoned(const vl_kernels *k, vl_memory kind, int64_t bytes, void **out,
                                   vl_error *err)
{
    bench *self = (bench *)k;
    VL_TRY(self->cpu->allocate(self->cpu, kind, bytes, out, err));
    memset(*out, 0xff, (size_t)bytes);
    self->device_bytes += kind == VL_DEVICE_MEMORY ? bytes : 0;
    return VL_OK;
}

static void note_layer(const vl_kernels *k, const char *name)
{
    vl_buffer_printf(&((bench *)k)->layers, "%s ", name ? name : "/");
}

static vl_status read_noise(void *context, const vl_chunk *chunk, void *values, vl_dtype dtype, vl_error *err)
{
    (void)context, (void)err;
    VL_ASSERT(dtype == VL_F32);
    float middle = chunk->parameter->kind == VL_NORM_WEIGHT ? 1 : 0;
    for (int64_t i = 0; i < chunk->part.count; i++)
        ((float *)values)[i] =
            middle +
            0.2f *
                ((float)vl_random_unit(strlen(chunk->piece->name), (uint64_t)(chunk->part.first + i)) - 0.5f);
    return VL_OK;
}

/* A text token, a picture if it has a size, and more text that ends in labels. */
static vl_pack_entry make_entry(const vl_model_config *config, int32_t side, int32_t first_id)
{
    vl_sample sample = {.place = vl_copy_text("train.jsonl:7"), .tokens = TEXT_TOKENS};
    int32_t features = 0;
    if (side) {
        vl_medium medium = {.frames = 1, .height = side, .width = side};
        medium.pixels = memset(vl_allocate((size_t)vl_medium_bytes(&medium), 1), first_id,
                               (size_t)vl_medium_bytes(&medium));
        sample.media = vl_duplicate(&medium, sizeof medium);
        sample.media_count = 1;
        features = (int32_t)vl_medium_tokens(config, &medium);
    }
    sample.tokens += features;
    sample.ids = vl_allocate((size_t)sample.tokens, sizeof *sample.ids);
    sample.roles = vl_allocate((size_t)sample.tokens, sizeof *sample.roles);
    sample.positions = vl_allocate(3 * (size_t)sample.tokens, sizeof *sample.positions);
    for (int32_t i = 0; i < 3 * sample.tokens; i++)
        sample.positions[i] = (float)(i % sample.tokens);
    for (int32_t i = 0; i < sample.tokens; i++)
        sample.ids[i] = first_id + i;
    memset(sample.roles + 1, VL_TOKEN_MEDIA, (size_t)features);
    memset(sample.roles + sample.tokens - LABELS, VL_TOKEN_LABEL, LABELS);
    return (vl_pack_entry){sample, first_id, 1, LABELS};
}

/* A model whose limits are exactly those of its pack of two samples. */
static bench *open_bench(const char *preset, int recomputation)
{
    bench *self = vl_allocate(1, sizeof *self);
    self->cpu = vl_cpu_kernels(&(vl_kernel_settings){.threads = 1});
    self->k = *self->cpu;
    self->k.allocate = allocate_poisoned;
    self->k.range = note_layer;
    assert_int_equal(vl_preset_config(preset, &self->config, &self->err), VL_OK);
    self->parameters = vl_parameters_create();
    vl_model_design design = {&self->config, vl_sft_objective.head, &(vl_tuning_options){0}};
    assert_int_equal(vl_model_create(&design, self->parameters, &self->model, &self->err), VL_OK);

    int32_t side = self->config.tower.image_size ? self->config.tower.image_size
                                                 : 2 * vl_medium_side_multiple(&self->config);
    self->pack = (vl_pack){1, 2, vl_allocate(2, sizeof(vl_pack_entry))};
    for (int i = 0; i < 2; i++)
        self->pack.entries[i] = make_entry(&self->config, side, 10 + 100 * i);
    const vl_sample *sample = &self->pack.entries[0].sample;
    vl_pack_limits limits = {2, 2 * sample->tokens, 2 * LABELS,
                             2 * (int32_t)vl_medium_patches(&self->config, sample->media)};
    vl_model_plan plan = {limits, recomputation, .training = true};
    assert_int_equal(vl_model_prepare(self->model, &self->k, &plan, &self->err), VL_OK);
    assert_int_equal(self->device_bytes, vl_model_bytes(self->model, &plan, VL_F32));

    vl_state_plan state = {
        .ranks = 1, .weights_dtype = VL_F32, .state_dtype = VL_F32, .optimizer = &vl_adamw_optimizer};
    assert_int_equal(vl_store_create(self->parameters, &state, 0, self->cpu, NULL, &self->store, &self->err),
                     VL_OK);
    assert_int_equal(vl_store_load(self->store, read_noise, NULL, true, &self->err), VL_OK);
    return self;
}

static void close_bench(bench *self)
{
    vl_pack_free(&self->pack);
    vl_model_destroy(self->model);
    vl_store_destroy(self->store);
    vl_parameters_destroy(self->parameters);
    self->cpu->destroy(self->cpu);
    vl_buffer_free(&self->layers);
    free(self);
}

/* Runs a step of one pass, and returns the sum of squares of all gradients, their padding included. */
static double step(bench *self, const vl_pack *pack)
{
    vl_buffer_truncate(&self->layers, 0);
    vl_store_begin_pass(self->store, (vl_store_pass){true, true, true});
    assert_int_equal(vl_model_run(self->model, pack, (vl_pass){true, 5}, self->outcomes, &self->err), VL_OK);
    vl_store_end_pass(self->store);
    assert_int_equal(vl_model_collect(self->model, &self->err), VL_OK);
    double squares = 0;
    for (int64_t i = 0; i < vl_parameters_count(self->parameters); i++)
        vl_op_sum_squares(self->cpu, &squares,
                          vl_whole_view(vl_parameters_at(self->parameters, i), VL_GRADIENT));
    return squares;
}

static void a_full_pack_fits_and_reads_nothing_unwritten(void **state)
{
    (void)state;
    for (size_t i = 0; i < VL_COUNT(presets); i++) {
        double first = 0;
        for (int degree = 0, most = 0; degree <= most; degree++) {
            bench *self = open_bench(presets[i], degree);
            double squares = step(self, &self->pack);
            first = degree ? first : squares;
            assert_true(isfinite(squares) && squares > 0 && squares == first);
            most = vl_model_most_recomputation(self->model);
            close_bench(self);
        }
    }
}

static void every_pack_enters_the_same_layers(void **state)
{
    (void)state;
    for (size_t i = 0; i < VL_COUNT(presets); i++) {
        bench *self = open_bench(presets[i], 0);
        step(self, &self->pack);
        char *layers = vl_copy_text(self->layers.data);
        vl_pack_entry entries[] = {{.sample.fault = layers}, make_entry(&self->config, 0, 3)};
        for (int32_t count = 0; count <= 2; count++) {
            double squares = step(self, &(vl_pack){1, count, entries});
            assert_string_equal(self->layers.data, layers);
            assert_true(count < 2 ? squares == 0 : isfinite(squares) && squares > 0);
        }
        assert_true(self->outcomes[0].loss == 0 && self->outcomes[1].loss > 0);
        vl_sample_free(&entries[1].sample);
        free(layers);
        close_bench(self);
    }
}

static void a_sample_does_not_see_its_neighbour(void **state)
{
    (void)state;
    for (size_t i = 0; i < VL_COUNT(presets); i++) {
        bench *self = open_bench(presets[i], 0);
        vl_sample *first = &self->pack.entries[0].sample;
        step(self, &self->pack);
        vl_outcome before[] = {self->outcomes[0], self->outcomes[1]};
        first->ids[first->tokens - 2] = 500;
        memset(first->media->pixels, 200, (size_t)vl_medium_bytes(first->media));
        step(self, &self->pack);
        assert_true(self->outcomes[0].loss != before[0].loss && self->outcomes[1].loss == before[1].loss);
        close_bench(self);
    }
}

static void assert_refused(bench *self, const char *message)
{
    assert_int_equal(vl_model_run(self->model, &self->pack, (vl_pass){0}, self->outcomes, &self->err),
                     VL_FAILED);
    assert_string_equal(self->err.message, message);
    assert_int_equal(self->layers.size, 0);
}

static void a_pack_that_does_not_fit_the_model_is_refused(void **state)
{
    (void)state;
    bench *self = open_bench("qwen2-vl-tiny", 0);
    vl_sample *sample = &self->pack.entries[1].sample;
    sample->roles[7] = VL_TOKEN_LABEL;
    assert_refused(self, "a pack has 9 labels, but memory was planned for 8");
    sample->roles[7] = VL_TOKEN_MEDIA;
    assert_refused(self, "train.jsonl:7: 5 media tokens, but its media give 4");
    sample->media->width = 50;
    assert_refused(self, "train.jsonl:7: the tower cannot take 1 frames of 50x56 pixels");
    sample->ids[0] = 1024;
    assert_refused(self, "train.jsonl:7: token id 1024 is outside the model's vocabulary of 1024");
    sample->roles[0] = VL_TOKEN_LABEL;
    assert_refused(self, "train.jsonl:7: the first token is a label, which nothing predicts");
    close_bench(self);
}

/* Two layers of width 128, with 2 heads over 1 of size 64 and an MLP of 384, under a vocabulary of 1024. */
static void flops_follow_the_formula(void **state)
{
    (void)state;
    bench *self = open_bench("qwen2-vl-tiny", 4);
    vl_pack_entry text = make_entry(&self->config, 0, 3);
    double qkv = 128 * 256, rest = 128 * 128 + 3 * 128 * 384, head = 128 * 1024;
    double matmuls = TEXT_TOKENS * (2 * qkv + rest) + LABELS * (rest + head);
    double attention = 2 * (TEXT_TOKENS * TEXT_TOKENS / 2.0) * 2 * 128;
    assert_true(vl_model_flops(self->model, &(vl_pack){1, 1, &text}) == 6 * (matmuls + attention));
    vl_sample_free(&text.sample);
    close_bench(self);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_full_pack_fits_and_reads_nothing_unwritten),
        cmocka_unit_test(every_pack_enters_the_same_layers),
        cmocka_unit_test(a_sample_does_not_see_its_neighbour),
        cmocka_unit_test(a_pack_that_does_not_fit_the_model_is_refused),
        cmocka_unit_test(flops_follow_the_formula),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
