/* The model's tensors, as its layers see them. A model declares them in units, a layer each, and reaches
 * a unit's weights and gradients only between acquire and release: sharding and offload attach there. */
#pragma once

#include "kernels/operations/quantise.h"

typedef struct vl_parameters vl_parameters;
typedef struct vl_unit vl_unit;

typedef enum {
    VL_DECODER,
    VL_TOWER,
    VL_MERGER,
    VL_HEAD,
    VL_PARTS
} vl_model_part; /* each has its learning rate */
typedef enum {
    VL_MATRIX,
    VL_EMBEDDING,
    VL_NORM_WEIGHT,
    VL_BIAS,   /* or another vector that is 0 in an untrained model */
    VL_FILTER, /* a depthwise convolution's */
    VL_ADAPTER,
} vl_parameter_kind;

/* How a tensor starts when no file holds it. */
typedef struct {
    enum { VL_FROM_FILE, VL_CONSTANT, VL_NORMAL, VL_UNIFORM } kind;
    float value; /* the constant, the standard deviation or the bound */
} vl_initial;

enum { VL_MAX_PIECES = 4, VL_MAX_AXES = 5 };

/* A linear layer gains B * A from its adapter, and an embedding the transpose of that. */
typedef enum { VL_BASE_TENSOR, VL_LORA_A, VL_LORA_B, VL_LORA_EMBEDDING_A, VL_LORA_EMBEDDING_B } vl_piece_role;

/* Only LoRA+ gives a tensor another learning rate than its part's. */
typedef enum { VL_PLAIN_RATE, VL_RAISED_RATE, VL_EMBEDDING_RATE } vl_rate_group;

/* One tensor of a model file: a run of a parameter's rows, or of a one-row parameter's columns. */
typedef struct vl_piece {
    char *name; /* as transformers 5 names it in memory; the parameter owns it */
    int axes;
    int64_t shape[VL_MAX_AXES];
    int64_t first_row, rows, first_column, columns;
    bool trained;
    vl_initial initial;
    vl_piece_role role;
    vl_rate_group rate;
    const struct vl_piece *adapts; /* NULL for a base tensor */
    /* Of experts' matrices: the names of the one or two layers that each holds. The second may be NULL. */
    const char *const *expert_parts;
} vl_piece;

/* One matrix on the device. Its pieces, such as Q, K and V, share a matmul. What no piece covers is
 * padding, which is zero and stays so, unless the matrix is wholly frozen and its layer writes there. */
typedef struct {
    vl_model_part part;
    vl_parameter_kind kind;
    int64_t rows, columns; /* with the padding */
    int piece_count;
    vl_piece pieces[VL_MAX_PIECES];
    /* A wholly frozen matrix may be kept quantised, piece by piece. */
    bool quantised, nested;
    vl_quantisation quantisation;
    bool only_looked_up; /* a pass reads few of its rows, so it may lie in host memory if it is frozen */
    bool in_layer_norm;  /* as opposed to an RMS norm, which weight decay may treat otherwise */
    struct vl_placement *placement; /* the store's own */
} vl_parameter;

vl_parameters *vl_parameters_create(void);
void vl_parameters_destroy(vl_parameters *parameters); /* after the store; NULL is fine */

/* Declaring, before memory is planned. The parameters own both results, and their addresses stay. Until
 * the plan, the model may still change which pieces are trained. */
vl_unit *vl_parameters_add_unit(vl_parameters *parameters);
vl_parameter *vl_unit_add(vl_unit *unit, const vl_parameter *description);
int64_t vl_parameters_count(const vl_parameters *parameters);
vl_parameter *vl_parameters_at(const vl_parameters *parameters, int64_t index);
bool vl_parameter_trained(const vl_parameter *parameter); /* any piece of it */

/* Every rank must make the same calls in the same order in every pass, whatever its pack holds. A unit may
 * be acquired several times in a pass, as a tied embedding is. At most two are held at once. */
typedef enum { VL_FORWARD, VL_BACKWARD } vl_direction;

void vl_unit_acquire(vl_unit *unit, vl_direction direction);
void vl_unit_release(vl_unit *unit);

vl_tensor vl_weights(const vl_parameter *parameter);                         /* in the kernels' dtype */
vl_quantised vl_quantised_weights(const vl_parameter *parameter, int piece); /* in place of that */
vl_quantised vl_quantised_form(const vl_parameter *parameter, int piece);    /* without an address */
/* In the backward direction. Call it once for each operation that adds to the whole gradient: it is `empty`
 * only the first time. Its tensor has no data if the parameter is frozen. */
vl_accumulator vl_gradient(const vl_parameter *parameter);
