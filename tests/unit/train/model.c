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

static const char *const presets[] = {"qwen2-vl-tiny",  "qwen2.5-vl-tiny",  "qwen3-vl-tiny",
                                      "mplug-owl-tiny", "smolvlm-tiny",     "smolvlm2-tiny",
                                      "qwen3.5-tiny",   "qwen3.5-moe-tiny", "qwen3-vl-moe-tiny"};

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
    vl_outcome outcomes[3];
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

static bench *declare_bench(const char *preset, const vl_tuning_options *tuning)
{
    bench *self = vl_allocate(1, sizeof *self);
    self->cpu = vl_cpu_kernels(&(vl_kernel_settings){.threads = 1});
    self->k = *self->cpu;
    self->k.allocate = allocate_poisoned;
    self->k.range = note_layer;
    assert_int_equal(vl_preset_config(preset, &self->config, &self->err), VL_OK);
    if (self->config.tower.deepstack.count) /* so that features also join after the last block */
        self->config.tower.deepstack = (vl_layer_list){2, {0, 1}};
    self->parameters = vl_parameters_create();
    vl_model_design design = {&self->config, vl_sft_objective.head, tuning};
    assert_int_equal(vl_model_create(&design, self->parameters, &self->model, &self->err), VL_OK);
    return self;
}

static int32_t picture_side(const vl_model_config *config)
{
    return config->tower.image_size ? config->tower.image_size : 2 * vl_medium_side_multiple(config);
}

/* Plans for exactly what the bench's pack needs. */
static void prepare_bench(bench *self, int recomputation, int32_t answers)
{
    vl_model_plan plan = {{self->pack.count}, recomputation, .training = true, .answers = answers};
    for (int32_t i = 0; i < self->pack.count; i++) {
        const vl_sample *sample = &self->pack.entries[i].sample;
        plan.limits.tokens += sample->tokens;
        plan.limits.labels += vl_sample_count_role(sample, VL_TOKEN_LABEL);
        plan.limits.patches += sample->media ? (int32_t)vl_medium_patches(&self->config, sample->media) : 0;
    }
    assert_int_equal(vl_model_prepare(self->model, &self->k, &plan, &self->err), VL_OK);
    assert_int_equal(self->device_bytes, vl_model_bytes(self->model, &plan, VL_F32));

    vl_state_plan state = {
        .ranks = 1, .weights_dtype = VL_F32, .state_dtype = VL_F32, .optimizer = &vl_adamw_optimizer};
    assert_int_equal(vl_store_create(self->parameters, &state, 0, self->cpu, NULL, &self->store, &self->err),
                     VL_OK);
    assert_int_equal(vl_store_load(self->store, read_noise, NULL, true, &self->err), VL_OK);
}

/* A model that trains in full, with a pack of two samples. */
static bench *open_bench(const char *preset, int recomputation)
{
    bench *self = declare_bench(preset, &(vl_tuning_options){0});
    self->pack = (vl_pack){1, 2, vl_allocate(2, sizeof(vl_pack_entry))};
    for (int i = 0; i < 2; i++)
        self->pack.entries[i] = make_entry(&self->config, picture_side(&self->config), 10 + 100 * i);
    prepare_bench(self, recomputation, 0);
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
        for (int degree = 0; degree <= VL_MOST_RECOMPUTATION; degree++) {
            bench *self = open_bench(presets[i], degree);
            double squares = step(self, &self->pack);
            first = degree ? first : squares;
            assert_true(isfinite(squares) && squares > 0 && squares == first);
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
        /* A row's place among its expert's rows decides the order of BLAS's sums, and so the last bit. */
        double rounding = self->config.decoder.experts.count ? 2e-7 * before[1].loss : 0;
        assert_true(fabs(self->outcomes[0].loss - before[0].loss) > 1000 * rounding);
        assert_true(fabs(self->outcomes[1].loss - before[1].loss) <= rounding);
        close_bench(self);
    }
}

/* Such a sample has no label, and only a recurrent state could carry anything from it. */
static void a_sample_of_one_token_changes_nothing(void **state)
{
    (void)state;
    bench *self = open_bench("qwen3.5-moe-tiny", 0);
    vl_pack_entry entries[] = {make_entry(&self->config, 0, 50), make_entry(&self->config, 0, 3)};
    entries[0].sample.tokens = 1;
    double alone = step(self, &(vl_pack){1, 1, entries + 1}), loss = self->outcomes[0].loss;
    assert_true(fabs(step(self, &(vl_pack){1, 2, entries}) / alone - 1) < 1e-5);
    assert_true(self->outcomes[0].loss == 0 && fabs(self->outcomes[1].loss - loss) < 1e-5);
    vl_sample_free(&entries[0].sample);
    vl_sample_free(&entries[1].sample);
    close_bench(self);
}

/* Under a router of zeros all logits tie, so all rows crowd into the same few experts. */
static void a_full_pack_fits_when_every_token_picks_the_same_experts(void **state)
{
    (void)state;
    for (int degree = 0; degree <= VL_MOST_RECOMPUTATION; degree++) {
        bench *self = open_bench(degree % 2 ? "qwen3-vl-moe-tiny" : "qwen3.5-moe-tiny", degree);
        vl_experts_config experts = self->config.decoder.experts;
        const vl_parameter *stack = NULL;
        for (int64_t i = 0; i < vl_parameters_count(self->parameters); i++) {
            const vl_parameter *parameter = vl_parameters_at(self->parameters, i);
            if (vl_ends_with(parameter->pieces[0].name, "mlp.gate.weight"))
                vl_op_zero(self->cpu, vl_whole_view(parameter, VL_WEIGHTS));
            if (vl_ends_with(parameter->pieces[0].name, "layers.0.mlp.experts.down_proj"))
                stack = parameter;
        }
        VL_ASSERT(stack);
        int64_t planned = self->device_bytes, rows = stack->rows / experts.count, used = 0;
        assert_true(isfinite(step(self, &self->pack)));
        assert_int_equal(self->device_bytes, planned);
        for (int64_t expert = 0; expert < experts.count; expert++) {
            double squares = 0;
            vl_op_sum_squares(self->cpu, &squares,
                              vl_rows(vl_whole_view(stack, VL_GRADIENT), expert * rows, rows));
            used += squares > 0;
        }
        assert_true(used == experts.chosen && used < experts.count);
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
    assert_true(vl_model_flops(self->model, &(vl_pack){1, 1, &text}, false) == 6 * (matmuls + attention));
    vl_sample_free(&text.sample);
    close_bench(self);
}

/* Groups */

enum { MOST_ANSWERS = 4, MOST_LABELS = 32 };

/* make_entry()'s first `prompt` tokens, and answers that are numbered from `first_answer` on. All their
 * tokens are labels, but for the first of answer 3. */
static vl_pack_entry make_group(const vl_model_config *config, int32_t side, int32_t prompt,
                                const int32_t *lengths, int32_t first_answer, int32_t count)
{
    vl_pack_entry entry = make_entry(config, side, side ? 10 : 200);
    vl_sample *sample = &entry.sample;
    sample->tokens = sample->prompt_tokens =
        prompt + (side ? (int32_t)vl_medium_tokens(config, sample->media) : 0);
    sample->answer_count = count;
    sample->answer_tokens = vl_duplicate(lengths + first_answer, (size_t)count * sizeof *lengths);
    for (int32_t i = 0; i < count; i++)
        sample->tokens += sample->answer_tokens[i];
    int32_t *ids = vl_allocate((size_t)sample->tokens, sizeof *ids);
    uint8_t *roles = vl_allocate((size_t)sample->tokens, sizeof *roles);
    float *positions = vl_allocate(3 * (size_t)sample->tokens, sizeof *positions);
    int32_t at = 0;
    for (; at < sample->prompt_tokens; at++)
        ids[at] = sample->ids[at], roles[at] = sample->roles[at], positions[at] = (float)at;
    for (int32_t answer = first_answer; answer < first_answer + count; answer++)
        for (int32_t i = 0; i < lengths[answer]; i++, at++) {
            ids[at] = 300 + 50 * answer + i;
            roles[at] = answer == 3 && i == 0 ? VL_TOKEN_TEXT : VL_TOKEN_LABEL;
            positions[at] = (float)(sample->prompt_tokens + i);
        }
    for (int32_t i = at; i < 3 * at; i++)
        positions[i] = positions[i - at];
    free(sample->ids), free(sample->roles), free(sample->positions);
    sample->ids = ids, sample->roles = roles, sample->positions = positions;
    return entry;
}

static const int32_t of_picture[MOST_ANSWERS] = {3, 0, 1, 5}, of_text[] = {2, 4};

/* A group whose prompt ends in its picture, an ordinary sample, and a group of text. */
static bench *open_group_bench(const char *preset, const vl_tuning_options *tuning, int recomputation)
{
    bench *self = declare_bench(preset, tuning);
    self->pack = (vl_pack){1, 3, vl_allocate(3, sizeof(vl_pack_entry))};
    self->pack.entries[0] =
        make_group(&self->config, picture_side(&self->config), 1, of_picture, 0, MOST_ANSWERS);
    self->pack.entries[1] = make_entry(&self->config, 0, 100);
    self->pack.entries[2] = make_group(&self->config, 0, 4, of_text, 0, VL_COUNT(of_text));
    prepare_bench(self, recomputation, MOST_ANSWERS);
    return self;
}

/* The same samples, one answer at a time and as ordinary ones. Returns false after the last. */
static bool separate_sample(const bench *self, int32_t number, vl_pack_entry *entry)
{
    if (number < MOST_ANSWERS)
        *entry = make_group(&self->config, picture_side(&self->config), 1, of_picture, number, 1);
    else if (number == MOST_ANSWERS)
        *entry = make_entry(&self->config, 0, 100);
    else if (number <= MOST_ANSWERS + (int32_t)VL_COUNT(of_text))
        *entry = make_group(&self->config, 0, 4, of_text, number - MOST_ANSWERS - 1, 1);
    else
        return false;
    entry->sample.answer_count = 0;
    return true;
}

typedef struct {
    float log_probs[MOST_LABELS], reference[MOST_LABELS];
    int count, only; /* above 0, that label alone gets a weight */
} label_log;

static void weigh(void *context, const vl_labels *labels)
{
    label_log *log = context;
    for (int64_t i = 0; i < labels->count; i++, log->count++) {
        assert_true(labels->weights[i] == 1);
        log->log_probs[log->count] = labels->log_probs[i];
        log->reference[log->count] = labels->reference ? labels->reference[i] : NAN;
        labels->weights[i] = log->only ? (float)(log->count == log->only) : (float)(log->count % 3) - 0.8f;
    }
}

static void run_pass(bench *self, const vl_pack *pack, vl_pass pass, bool first)
{
    vl_buffer_truncate(&self->layers, 0);
    vl_store_begin_pass(self->store, (vl_store_pass){pass.training, first, true});
    assert_int_equal(vl_model_run(self->model, pack, pass, self->outcomes, &self->err), VL_OK);
    vl_store_end_pass(self->store);
    assert_int_equal(vl_model_collect(self->model, &self->err), VL_OK);
}

/* Tensor by tensor, to float32's rounding. A key's bias has no gradient but rounding, hence the floor. */
static void assert_same_gradients(const bench *self, const bench *other)
{
    double total = 0;
    for (int64_t i = 0; i < vl_parameters_count(self->parameters); i++) {
        const vl_parameter *parameter = vl_parameters_at(self->parameters, i);
        if (!vl_parameter_trained(parameter))
            continue;
        const float *x = vl_whole_view(parameter, VL_GRADIENT).data;
        const float *y = vl_whole_view(vl_parameters_at(other->parameters, i), VL_GRADIENT).data;
        double squares = 0, errors = 0;
        for (int64_t j = 0; j < parameter->rows * parameter->columns; j++)
            squares += y[j] * y[j], errors += (x[j] - y[j]) * (x[j] - y[j]);
        if (!(sqrt(errors) <= 2e-5 * sqrt(squares) + 1e-7))
            fail_msg("%s differs by %g of %g", parameter->pieces[0].name, sqrt(errors), sqrt(squares));
        total += squares;
    }
    assert_true(total > 1e-3);
}

static void assert_same_values(const float *x, const float *y, int count)
{
    for (int i = 0; i < count; i++)
        assert_true(fabsf(x[i] - y[i]) < 1e-5f && x[i] < 0);
}

static vl_tuning_options adapters(bool in_tower, double dropout)
{
    static char all[] = "all", *targets[] = {all};
    return (vl_tuning_options){true,
                               true,
                               true,
                               .lora_enable = true,
                               .vision_lora = in_tower,
                               .lora_rank = 4,
                               .lora_alpha = 8,
                               .lora_dropout = dropout,
                               .lora_target_modules = {targets, 1}};
}

static void a_group_gives_the_gradients_of_separate_samples(void **state)
{
    (void)state;
    const vl_tuning_options tunings[] = {{0}, adapters(true, 0.2)};
    for (size_t i = 0; i < 2 * VL_COUNT(presets); i++) {
        vl_tuning_options tuning = tunings[i % 2];
        tuning.lora_dropout = strstr(presets[i / 2], "moe") ? 0 : tuning.lora_dropout;
        bench *shared = open_group_bench(presets[i / 2], &tuning, (int)(i % 5));
        bench *apart = open_group_bench(presets[i / 2], &tuning, 0);
        label_log together = {0}, alone = {0};
        run_pass(shared, &shared->pack, (vl_pass){true, 5, .weigh = weigh, &together, i % 2}, true);
        vl_pack_entry entry;
        for (int32_t number = 0; separate_sample(apart, number, &entry); number++) {
            run_pass(apart, &(vl_pack){1, 1, &entry}, (vl_pass){true, 5, .weigh = weigh, &alone},
                     number == 0);
            vl_sample_free(&entry.sample);
        }
        assert_true(together.count == 18 && alone.count == 18);
        assert_same_values(together.log_probs, alone.log_probs, alone.count);
        assert_same_gradients(shared, apart);
        close_bench(shared);
        close_bench(apart);
    }
}

/* The head's adapter has dropout, so both its runs must draw the same mask. */
static void a_weight_reaches_its_own_label(void **state)
{
    (void)state;
    vl_tuning_options tuning = adapters(false, 0.2);
    bench *weighed = open_group_bench(presets[0], &tuning, 0),
          *plain = open_group_bench(presets[0], &tuning, 0);
    label_log log = {.only = 3}; /* answer 2 is this one token */
    run_pass(weighed, &weighed->pack, (vl_pass){true, 5, .weigh = weigh, &log}, true);
    vl_pack_entry entry;
    separate_sample(plain, 2, &entry);
    run_pass(plain, &(vl_pack){1, 1, &entry}, (vl_pass){true, 5}, true);
    assert_same_gradients(weighed, plain);
    assert_true(fabs(plain->outcomes[0].loss + log.log_probs[3]) < 1e-5);
    vl_sample_free(&entry.sample);
    close_bench(weighed);
    close_bench(plain);
}

static int count_visits(const bench *self, const char *layer)
{
    int count = 0;
    for (const char *at = self->layers.data; (at = strstr(at, layer)); at++)
        count++;
    return count;
}

static void the_reference_is_the_model_without_adapters(void **state)
{
    (void)state;
    bench *base = open_group_bench("qwen3-vl-tiny", &(vl_tuning_options){0}, 0);
    label_log expected = {0};
    run_pass(base, &base->pack, (vl_pass){.weigh = weigh, &expected}, true);
    assert_false(vl_model_holds_reference(base->model));
    for (int in_tower = 0; in_tower <= 1; in_tower++) {
        vl_tuning_options tuning = adapters(in_tower, 0.2);
        bench *self = open_group_bench("qwen3-vl-tiny", &tuning, 0);
        label_log log = {0};
        run_pass(self, &self->pack, (vl_pass){true, 5, .weigh = weigh, &log, true}, true);
        assert_true(vl_model_holds_reference(self->model));
        assert_same_values(log.reference, expected.log_probs, expected.count);
        assert_true(fabsf(log.log_probs[0] - log.reference[0]) > 1e-3);
        /* The reference, the model itself and its backward pass; a frozen tower serves both. */
        assert_int_equal(count_visits(self, "language_model.layers.0 "), 3);
        assert_int_equal(count_visits(self, "visual.blocks.0 "), in_tower ? 3 : 1);
        close_bench(self);
    }
    close_bench(base);
}

/* Halving the last norm's weight halves the logits too. */
static void a_temperature_divides_the_logits(void **state)
{
    (void)state;
    vl_tuning_options tuning = adapters(false, 0);
    bench *hot = open_group_bench(presets[0], &tuning, 0), *halved = open_group_bench(presets[0], &tuning, 0);
    for (int64_t i = 0; i < vl_parameters_count(halved->parameters); i++) {
        const vl_parameter *parameter = vl_parameters_at(halved->parameters, i);
        vl_tensor weights = vl_whole_view(parameter, VL_WEIGHTS);
        if (vl_ends_with(parameter->pieces[0].name, "language_model.norm.weight"))
            vl_op_add(halved->cpu, vl_into(weights), weights, 0.5f);
    }
    label_log log = {0}, expected = {0};
    run_pass(hot, &hot->pack, (vl_pass){true, 5, .weigh = weigh, &log, true, 2}, true);
    run_pass(halved, &halved->pack, (vl_pass){true, 5, .weigh = weigh, &expected, true}, true);
    assert_same_values(log.log_probs, expected.log_probs, expected.count);
    assert_same_values(log.reference, expected.reference, expected.count);
    assert_same_gradients(hot, halved);
    close_bench(hot);
    close_bench(halved);
}

static void an_empty_pack_enters_the_layers_of_a_weighed_one(void **state)
{
    (void)state;
    vl_tuning_options tuning = adapters(true, 0);
    bench *self = open_group_bench(presets[0], &tuning, 0);
    label_log log = {0};
    vl_pass pass = {true, 5, .weigh = weigh, &log, true};
    run_pass(self, &self->pack, pass, true);
    char *layers = vl_copy_text(self->layers.data);
    run_pass(self, &(vl_pack){1}, pass, true);
    assert_string_equal(self->layers.data, layers);
    free(layers);
    close_bench(self);
}

static void a_malformed_group_is_refused(void **state)
{
    (void)state;
    bench *self = open_group_bench("qwen2-vl-tiny", &(vl_tuning_options){0}, 0);
    vl_sample *sample = &self->pack.entries[2].sample;
    const char *message = "train.jsonl:7: its 10 tokens are not a prompt and 2 answers to learn from";
    sample->answer_tokens[0] = 3;
    assert_refused(self, message);
    sample->answer_tokens[0] = -1, sample->answer_tokens[1] = 7;
    assert_refused(self, message);
    sample->prompt_tokens = 0, sample->answer_tokens[0] = 3;
    assert_refused(self, message);
    sample->answer_count = 5;
    assert_refused(self, "train.jsonl:7: a prompt has 5 answers, but memory was planned for 4");
    close_bench(self);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_full_pack_fits_and_reads_nothing_unwritten),
        cmocka_unit_test(every_pack_enters_the_same_layers),
        cmocka_unit_test(a_sample_does_not_see_its_neighbour),
        cmocka_unit_test(a_sample_of_one_token_changes_nothing),
        cmocka_unit_test(a_full_pack_fits_when_every_token_picks_the_same_experts),
        cmocka_unit_test(a_pack_that_does_not_fit_the_model_is_refused),
        cmocka_unit_test(flops_follow_the_formula),
        cmocka_unit_test(a_group_gives_the_gradients_of_separate_samples),
        cmocka_unit_test(a_weight_reaches_its_own_label),
        cmocka_unit_test(the_reference_is_the_model_without_adapters),
        cmocka_unit_test(a_temperature_divides_the_logits),
        cmocka_unit_test(an_empty_pack_enters_the_layers_of_a_weighed_one),
        cmocka_unit_test(a_malformed_group_is_refused),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
