#include "shared/base/log.h"
#include "shared/files/files.h"
#include "shared/model/folder.h"
#include "train/model/tuning/settle.h"
#include "train/objectives/objective.h"
#include "train/weights/adapter.h"
#include "train/weights/commands.h"
#include "train/weights/export.h"
#include "train/weights/files.h"
#include "train/weights/names.h"
#include "train/weights/tie.h"

#include <cblas.h>
#include <stdlib.h>
#include <string.h>

typedef struct {
    char *folder;
    const char *adapter;
    vl_model_config config;
    vl_companions companions;

    float scale;
    vl_parameters *parameters;
    vl_model *model;
    vl_loader *loader;
} merging;

/* A weight gains scale * B A, and an embedding the transpose of that. */
typedef struct {
    const vl_origin *a, *b;
    bool transposed;
} factors;

static factors find_factors(const merging *self, const vl_piece *piece)
{
    if (!vl_ends_with(piece->name, ".weight"))
        return (factors){0};
    char *module = vl_module_of(piece->name);
    factors found = {vl_loader_find_in(self->loader, module, "lora_A.weight"),
                     vl_loader_find_in(self->loader, module, "lora_B.weight")};
    if (!found.a)
        found = (factors){vl_loader_find_in(self->loader, module, "lora_embedding_A"),
                          vl_loader_find_in(self->loader, module, "lora_embedding_B"), true};
    free(module);
    return found;
}

static vl_status read_whole(const merging *self, const vl_origin *origin, float **values, vl_error *err)
{
    int64_t elements = vl_piece_elements(origin->piece);
    *values = vl_allocate_raw((size_t)elements, sizeof(float));
    return vl_loader_read(self->loader, origin->piece, 0, elements, *values, VL_F32, err);
}

static vl_status fold(void *context, const vl_parameter *parameter, const vl_piece *piece, int64_t first,
                      int64_t count, float *values, vl_error *err)
{
    (void)parameter;
    const merging *self = context;
    factors pair = find_factors(self, piece);
    VL_ASSERT(pair.a && pair.b);
    int all_rows = (int)piece->shape[0], columns = (int)(vl_piece_elements(piece) / all_rows);
    int rank = (int)pair.a->piece->shape[0];
    int64_t first_row = first / columns, rows = vl_divide_up(first + count, columns) - first_row;
    float *a = NULL, *b = NULL, *sum = vl_allocate_raw((size_t)(rows * columns), sizeof(float));
    vl_status status =
        vl_loader_read(self->loader, piece, first_row * columns, rows * columns, sum, VL_F32, err);
    if (status == VL_OK)
        status = read_whole(self, pair.a, &a, err);
    if (status == VL_OK)
        status = read_whole(self, pair.b, &b, err);
    if (status == VL_OK && pair.transposed)
        cblas_sgemm(CblasRowMajor, CblasTrans, CblasTrans, (int)rows, columns, rank, self->scale,
                    a + first_row, all_rows, b, rank, 1, sum, columns);
    else if (status == VL_OK)
        cblas_sgemm(CblasRowMajor, CblasNoTrans, CblasNoTrans, (int)rows, columns, rank, self->scale,
                    b + first_row * rank, rank, a, columns, 1, sum, columns);
    if (status == VL_OK)
        memcpy(values, sum + first % columns, (size_t)count * sizeof(float));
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
            parameter->pieces[piece].trained = find_factors(self, &parameter->pieces[piece]).a != NULL;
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
    self->scale = (float)(vl_lora_alpha(&settings->tuning) / (double)settings->tuning.lora_rank);
    VL_TRY(vl_export_write(&(vl_export){self->loader, fold, self, &self->companions, .merged = true}, output,
                           err));
    vl_log("Wrote the merged model to %s", output);
    return VL_OK;
}

vl_status vl_merge_command(vl_settings *settings, vl_error *err)
{
    merging self = {.adapter = settings->model.adapter, .parameters = vl_parameters_create()};
    vl_status status = merge(&self, settings, err);
    vl_loader_close(self.loader);
    vl_model_destroy(self.model);
    vl_parameters_destroy(self.parameters);
    vl_companions_free(&self.companions);
    free(self.folder);
    return status;
}
