/* Writing a trained model as a Hugging Face folder in its source's layout, names and types, or, if it has
 * adapters, as a folder in peft's format with whatever else was trained. Both carry the tokenizer, template,
 * generation and processor files. */
#pragma once

#include "shared/data/summary.h"
#include "shared/model/companions.h"
#include "shared/model/family.h"
#include "train/weights/load.h"

/* Fills host memory with `count` elements of a trained piece from `first` on, counted as vl_loader_read()
 * does. It is called from the exporting thread only, in the order of declaration, for at most
 * VL_EXPORT_CHUNK elements. Frozen pieces are copied from the loader instead, so they keep every bit. */
typedef vl_status vl_piece_source(void *context, const vl_parameter *parameter, const vl_piece *piece,
                                  int64_t first, int64_t count, float *values, vl_error *err);

enum { VL_EXPORT_CHUNK = 1 << 24 };

/* Takes the place of vl_loader_read() for frozen pieces. It is called from many threads, for one block of
 * shared/model/checksum.h at a time. */
typedef vl_status vl_frozen_source(void *context, const vl_origin *origin, int64_t first, int64_t count,
                                   void *values, vl_dtype dtype, vl_error *err);
/* Likewise for vl_stored_read(), where a tensor is copied as it is: one that is unused, or frozen experts in
 * another layout than memory's. */
typedef vl_status vl_copy_source(void *context, const vl_stored_tensor *tensor, int64_t first, int64_t count,
                                 void *values, vl_error *err);

/* What training settled, for the files beside the weights. Zero keeps what the source says. */
typedef struct {
    const vl_summary *data;         /* for the media settings, and the flags that the output carries */
    const vl_strings *added_tokens; /* in the order of their ids */
    const char *end_token;          /* such as "<|diff_marker|>" */
    const char *chat_template;      /* in Jinja */
    const vl_strings *labels;       /* the classes' names */
    bool float32;                   /* for the tensors that are trained or come from an adapter */
} vl_export_settings;

/* What adapter_config.json says beyond what the declared pieces show. */
typedef struct {
    const char *base_model;    /* as the user named it */
    const char *base_revision; /* NULL unless the user chose one */
    double alpha, dropout;
    bool rank_stabilised;
    const char *bias; /* "none", "all" or "lora_only"; NULL means none */
    int bits;         /* of the frozen weights in training; 0 or 16 if they were not quantised */
    const char *quant_type;
    bool double_quant;
} vl_adapter_settings;

typedef struct {
    const vl_loader *loader; /* the source, with the configuration and the parameters */
    vl_piece_source *source;
    void *context;
    const vl_companions *companions;
    vl_export_settings settings;
    vl_adapter_settings adapter;
    bool merged; /* the source has folded the adapters in: write a whole model without them */
    vl_frozen_source *frozen_source; /* both may be NULL */
    vl_copy_source *copy_source;
    void *frozen_context;
    uint64_t *checksum; /* gets that of the written tensors; may be NULL */
} vl_export;

/* Makes the model appear in `folder` whole or not at all. Other files there stay; an earlier model's go. */
vl_status vl_export_write(const vl_export *export, const char *folder, vl_error *err);

/* Only the weights' files, into a folder that is not yet published. */
vl_status vl_export_tensors(const vl_export *export, const char *folder, vl_error *err);

bool vl_export_is_adapter(const vl_export *export);
/* The chat template, if it is another than the base model's; the output then has it as chat_template.jinja.
 */
const char *vl_export_new_template(const vl_export *export);
bool vl_export_holds(const vl_export *export, const vl_origin *origin); /* whether it writes that piece */
int64_t vl_export_bytes(const vl_export *export);                       /* about what that takes on disk */

/* For values that were computed in float32: warns if any of them will be written in a narrower type. */
void vl_export_warn_of_rounding(const vl_export *export);

/* What an adapter holds beyond factors for the decoder's layers. Other programs leave some of that out. */
typedef struct {
    bool whole_tensors, vision, tables;
} vl_adapter_reach;

vl_adapter_reach vl_export_reach(const vl_export *export);
