#include "kernels/operations/matmul.h"
#include "shared/base/log.h"
#include "shared/files/files.h"
#include "shared/model/folder.h"
#include "train/model/tuning/tuning.h"
#include "train/objectives/objective.h"
#include "train/weights/adapter.h"
#include "train/weights/commands.h"
#include "train/weights/export.h"
#include "train/weights/files.h"
#include "train/weights/names.h"
#include "train/weights/tie.h"

#include <stdlib.h>
#include <string.h>

typedef struct {
    char *folder;
    const char *adapter;
    vl_model_config config;
    vl_companions companions;

    vl_kernels *k;
    float scale;
    vl_parameters *parameters;
    vl_model *model;
    vl_loader *loader;
} merging;

static vl_status read_whole(const merging *self, const vl_origin *origin, float **values, vl_error *err)
{
    int64_t elements = vl_piece_elements(origin->piece);
    *values = vl_allocate_raw((size_t)elements, sizeof(float));
    return vl_loader_read(self->loader, origin->piece, 0, elements, *values, VL_F32, err);
}

/* A weight gains scale * B A, and an embedding the transpose of that. `sum` has its rows from `first_row` on.
 */
static void add_product(const merging *self, const vl_origin *weight, float *a_values, float *b_values,
                        int64_t first_row, vl_tensor sum)
{
    const vl_piece *a_piece = weight->lora_a->piece, *b_piece = weight->lora_b->piece;
    vl_tensor a = vl_matrix(a_values, VL_F32, a_piece->rows, a_piece->columns);
    vl_tensor b = vl_matrix(b_values, VL_F32, b_piece->rows, b_piece->columns);
    vl_matmul matmul = a_piece->role == VL_LORA_A ? (vl_matmul){sum, vl_rows(b, first_row, sum.rows), a}
                                                  : (vl_matmul){sum, vl_columns(a, first_row, sum.rows), b,
                                                                .transpose_a = true, .transpose_b = true};
    matmul.scale = self->scale;
    matmul.addend = sum;
    vl_op_matmul(self->k, &matmul);
}

/* The same for experts, whose A is experts x rank x inputs, and B outputs x rank x experts. */
static void add_expert_products(const merging *self, const vl_origin *weight, float *a_values,
                                float *b_values, int64_t first_row, vl_tensor sum)
{
    int64_t experts = weight->piece->shape[0], outputs = weight->piece->shape[1];
    int64_t rank = weight->lora_a->piece->rows / experts;
    vl_tensor a = vl_matrix(a_values, VL_F32, experts * rank, sum.columns);
    float *b = vl_allocate_raw((size_t)(outputs * rank), sizeof(float));
    for (int64_t done = 0, count; done < sum.rows; done += count) {
        int64_t expert = (first_row + done) / outputs, row = (first_row + done) % outputs;
        count = VL_MIN(sum.rows - done, outputs - row);
        for (int64_t i = 0; i < count * rank; i++)
            b[i] = b_values[(row * rank + i) * experts + expert];
        vl_tensor rows = vl_rows(sum, done, count);
        vl_op_matmul(self->k,
                     &(vl_matmul){rows, vl_matrix(b, VL_F32, count, rank), vl_rows(a, expert * rank, rank),
                                  .scale = self->scale, .addend = rows});
    }
    free(b);
}

static vl_status fold(void *context, const vl_parameter *parameter, const vl_piece *piece, int64_t first,
                      int64_t count, float *values, vl_error *err)
{
    (void)parameter;
    const merging *self = context;
    const vl_origin *weight = vl_loader_find(self->loader, piece->name);
    int64_t columns = piece->columns;
    int64_t first_row = first / columns, rows = vl_divide_up(first + count, columns) - first_row;
    float *a = NULL, *b = NULL, *sum = vl_allocate_raw((size_t)(rows * columns), sizeof(float));
    vl_status status =
        vl_loader_read(self->loader, piece, first_row * columns, rows * columns, sum, VL_F32, err);
    if (status == VL_OK)
        status = read_whole(self, weight->lora_a, &a, err);
    if (status == VL_OK)
        status = read_whole(self, weight->lora_b, &b, err);
    if (status == VL_OK) {
        (piece->expert_parts ? add_expert_products : add_product)(self, weight, a, b, first_row,
                                                                  vl_matrix(sum, VL_F32, rows, columns));
        memcpy(values, sum + first % columns, (size_t)count * sizeof(float));
    }
    free(a);
    free(b);
    free(sum);
    return status;
}

/* An export takes trained pieces from its source, and copies the others. */
static void mark_adapted(const merging *self)
{
    for (int64_t i = 0; i < vl_parameters_count(self->parameters); i++) {
        vl_parameter *parameter = vl_parameters_at(self->parameters, i);
        for (int piece = 0; piece < parameter->piece_count; piece++)
            parameter->pieces[piece].trained =
                vl_loader_find(self->loader, parameter->pieces[piece].name)->lora_a;
    }
}

/* Says which base weights are used, and finds whether the adapter makes a tied table's two uses differ. */
static vl_status inspect_adapter(merging *self, vl_error *err)
{
    vl_safetensors *file;
    VL_TRY(vl_weight_files_open(self->adapter, "adapter_model", true, &file, err));
    const char *quantisation = vl_safetensors_metadata(file, "base_quantisation");
    vl_log("Merging into the unquantised weights of %s", self->folder);
    if (quantisation)
        vl_warn("the adapter was trained on weights quantised to %s, so the merged model's outputs differ "
                "slightly from those of training",
                quantisation);
    bool differs = false;
    for (size_t i = 0; i < vl_safetensors_count(file); i++) {
        char *name = vl_memory_name(self->config.family, vl_safetensors_at(file, i)->name);
        differs |= strstr(name, "lm_head.lora_") || strstr(name, "embed_tokens.lora_");
        free(name);
    }
    vl_safetensors_close(file);
    if (differs && self->config.decoder.tied_head && !self->config.score_head.outputs) {
        self->config.decoder.tied_head = false;
        self->config.untied_from = VL_ADAPTED_EMBEDDING;
    }
    if (self->config.untied_from != VL_NOT_UNTIED)
        vl_log("The adapter changes the embedding and the head apart, so they are no longer tied");
    return VL_OK;
}

static vl_status merge(merging *self, vl_settings *settings, vl_error *err)
{
    const char *output = settings->training.output_dir;
    VL_TRY(vl_adapter_settle(settings, false, err));
    VL_TRY(vl_tuning_settle(settings, err));
    VL_TRY(vl_model_folder(&settings->model, VL_WITH_WEIGHTS, &self->folder, err));
    if (vl_is_same_path(output, self->folder) || vl_is_same_path(output, self->adapter))
        return vl_fail(err, VL_USAGE, "%s: merging would replace its own input; choose another --output_dir",
                       output);
    VL_TRY(vl_adapted_config_read(self->folder, self->adapter, &self->config, err));
    VL_TRY(vl_tie_settle(self->folder, &self->config, err));
    VL_TRY(vl_companions_read(self->folder, self->adapter, &self->companions, err));
    VL_TRY(inspect_adapter(self, err));
    vl_model_design design = {&self->config, vl_objective_of_model(&self->config)->head, &settings->tuning};
    VL_TRY(vl_model_create(&design, self->parameters, &self->model, err));
    vl_load_request request = {self->folder, self->adapter, &self->config};
    VL_TRY(vl_loader_open(&request, self->parameters, &self->loader, err));
    mark_adapted(self);
    self->scale = vl_lora_scale(&settings->tuning);
    vl_export export = {self->loader, fold, self, &self->companions, .merged = true};
    export.settings.float32 = settings->training.save_precision == VL_SAVE_FP32;
    vl_export_warn_of_rounding(&export);
    VL_TRY(vl_export_write(&export, output, err));
    vl_log("Wrote the merged model to %s", output);
    return VL_OK;
}

vl_status vl_merge_command(vl_settings *settings, vl_error *err)
{
    merging self = {.adapter = settings->model.adapter,
                    .k = vl_cpu_kernels(&(vl_kernel_settings){0}),
                    .parameters = vl_parameters_create()};
    vl_status status = merge(&self, settings, err);
    vl_loader_close(self.loader);
    vl_model_destroy(self.model);
    vl_parameters_destroy(self.parameters);
    vl_companions_free(&self.companions);
    self.k->destroy(self.k);
    free(self.folder);
    return status;
}
