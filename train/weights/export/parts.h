/* The parts of an export. Each writes into a folder that is not yet published. */
#pragma once

#include "train/weights/export.h"

/* Configuration, generation, processor, tokenizer and template files. */
vl_status vl_export_companions(const vl_export *export, const char *folder, vl_error *err);
vl_status vl_export_adapter_config(const vl_export *export, const char *folder, vl_error *err);

/* Whether an adapter's file holds the piece: it does if the base model's files would not give its values. */
bool vl_adapter_holds(const vl_origin *origin);
/* The piece's name in that file, which is the caller's. */
char *vl_adapter_key(const vl_loader *loader, const vl_origin *origin);
