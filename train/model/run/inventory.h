/* A model's layers and modules in the order of declaration, which is the order of transformers' modules.
 * Layers declare their tensors through it, frozen, and the tuning options then pick from it by name. */
#pragma once

#include "train/model/run/run.h"

/* What a file calls one weight with its bias: a piece of a parameter, as `q_proj` is of the QKV matrix. */
typedef struct {
    const char *name;
    vl_layer *layer;
    vl_parameter *weight, *bias; /* `bias` may be NULL */
    int piece;
    struct vl_linear *linear; /* one of these three, if the module can take an adapter */
    struct vl_embedding *embedding;
    struct vl_stack *stack;
} vl_module;

/* Start from the parameters alone. */
typedef struct {
    vl_parameters *parameters;
    VL_LIST(vl_layer *) layers;
    VL_LIST(vl_module) modules;
    VL_LIST(void *) owned;
} vl_inventory;

void vl_inventory_free(vl_inventory *inventory);

/* Zeroed memory that lasts as long as the inventory. */
VL_NEVER_NULL void *vl_inventory_allocate(vl_inventory *inventory, size_t count, size_t size);

/* Starts the layer that the following declarations go into, with a unit of its own unless `shared` has one.
 */
vl_layer *vl_inventory_add_layer(vl_inventory *inventory, vl_model_part part, const vl_layer *shared,
                                 const char *name_format, ...) VL_PRINTF(4);

/* How many blocks the tower or the decoder has. That is known from its first block on. */
int vl_inventory_depth(const vl_inventory *inventory, vl_model_part part);

/* Adds a module to the current layer. A `name` that starts with a dot continues the layer's. */
vl_module *vl_inventory_add_module(vl_inventory *inventory, const char *name);

/* Adds a parameter to `layer`, as yet without pieces. */
vl_parameter *vl_layer_add_parameter(const vl_layer *layer, vl_parameter_kind kind, int64_t rows,
                                     int64_t columns);

/* Adds the piece MODULE + SUFFIX, of that shape in its file, at the parameter's first row and column. */
vl_piece *vl_parameter_add_vector(vl_parameter *parameter, const char *module, const char *suffix,
                                  int64_t length);
vl_piece *vl_parameter_add_matrix(vl_parameter *parameter, const char *module, const char *suffix,
                                  int64_t rows, int64_t columns);

/* Declares a learned tensor that is no module's weight, such as a class token: 1 x rows x columns in its
 * file. */
vl_parameter *vl_inventory_add_rows(vl_inventory *inventory, const char *name, int64_t rows, int64_t columns);

/* Matmuls are fastest on widths that are multiples of this. */
enum { VL_PADDED_WIDTH = 64 };
