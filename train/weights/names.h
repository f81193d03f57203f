/* Tensor names. A family may have others in its files than in memory, and peft wraps either. Returned
 * strings are the caller's. */
#pragma once

#include "shared/model/family.h"

#define VL_PEFT_PREFIX "base_model.model."

char *vl_memory_name(const vl_family *family,
                     const char *stored_name); /* as transformers 5 has it in memory */
char *vl_published_name(const vl_family *family, const char *memory_name);

/* The module that an adapter's tensor adapts, or NULL for any other tensor. */
char *vl_adapted_module(const char *memory_name);
char *vl_module_of(const char *memory_name); /* without the last part */

bool vl_is_embedding_name(const char *memory_name);
bool vl_is_head_name(const char *memory_name);
/* Buffers that the model computes, and the copies that peft keeps of replaced modules. */
bool vl_is_redundant_name(const char *stored_name);
