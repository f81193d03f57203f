/* Where each parameter lies. A unit has up to one flat buffer of each kind. An element's place in its flat
 * does not depend on the number of ranks; a rank's shard is an equal, consecutive part of the flat. */
#pragma once

#include "shared/base/memory.h"
#include "train/state/optimizers/kind.h"
#include "train/state/parameters.h"

typedef enum {
    VL_FROZEN_FLAT,      /* weights only */
    VL_QUANTISED_FLAT,   /* the same, with bytes for elements */
    VL_LARGE_FLAT,       /* matrices, tables and experts' adapters, with state of the plan's precision */
    VL_SMALL_FLAT,       /* norms, biases and other adapters, with float32 state */
    VL_CODED_LARGE_FLAT, /* the matrices of those two, where the optimizer codes its state for them */
    VL_CODED_SMALL_FLAT,
    VL_FLAT_KINDS
} vl_flat_kind;

/* The optimizer's arrays begin at VL_STATE. */
typedef enum {
    VL_WEIGHTS,
    VL_GRADIENT,
    VL_MASTER,
    VL_STATE,
    VL_ARRAYS = VL_STATE + VL_MAX_STATE_ARRAYS
} vl_array;

/* What the memory plan chose for the state. */
typedef struct {
    int ranks, stage; /* stage 1 shards the optimizer's state, 2 the gradients too, 3 the weights too */
    vl_dtype weights_dtype, state_dtype;
    const vl_optimizer_kind *optimizer; /* NULL without training: weights only */
    bool offload;                       /* the master weights and the optimizer's state are in host memory */
    bool host_embedding; /* so is a frozen table that is only looked up, unless it is sharded */
} vl_state_plan;

/* The elements [first, first + count) of a flat. */
typedef struct {
    int64_t first, count;
} vl_interval;

/* Trained elements that share a learning rate and a decay. */
typedef struct {
    vl_interval elements;
    vl_model_part part;
    bool decays;
    vl_rate_group rate;
} vl_range;

/* The part of one of a flat's arrays that this rank keeps. */
typedef struct {
    void *data; /* NULL if the flat has no such array */
    vl_dtype dtype;
    vl_interval held;
    const char *name; /* of an array of the optimizer */
    bool by_block;    /* it has one entry for each VL_MOMENT_BLOCK elements */
} vl_holding;

typedef struct {
    vl_flat_kind kind;
    int64_t elements;  /* a multiple of the ranks; 0 if the unit has nothing of this kind */
    vl_interval shard; /* what this rank loads, measures and saves */
    vl_interval owned; /* what it updates: the shard, or at stage 0 everything */
    vl_holding arrays[VL_ARRAYS];
    VL_LIST(vl_range) ranges;
    bool on_host; /* its weights are in pinned memory, and kernels read them there */
    uint64_t key; /* for stochastic rounding */
    /* The whole arrays, while the unit is held. */
    void *weights, *gradient;
} vl_flat;

struct vl_placement {
    vl_unit *unit;
    vl_flat *flat;
    int64_t first;
    bool has_gradient; /* something was written since the gradient was last cleared */
};

typedef VL_LIST(vl_parameter *) vl_parameter_list;

struct vl_unit {
    size_t index;
    vl_parameters *owner;
    vl_parameter_list parameters;
    vl_flat flats[VL_FLAT_KINDS];
    int holds;     /* acquired and not yet released */
    bool backward; /* by any of those */
};

struct vl_parameters {
    vl_parameter_list all;
    VL_LIST(vl_unit *) units;
    struct vl_store *store; /* once memory is allocated */
};

/* Sets every offset, range and holding, but no address. It may be done again with another plan. */
void vl_layout_arrange(vl_parameters *parameters, const vl_state_plan *plan, int rank);

/* Whether an array needs memory of its own: a master of the weights' type is the weights. */
bool vl_layout_is_separate(const vl_flat *flat, vl_array array);

const char *vl_part_name(vl_model_part part);
bool vl_flat_trained(const vl_flat *flat);
bool vl_flat_is_large(vl_flat_kind kind);
bool vl_unit_trained(const vl_unit *unit);

/* What one of a flat's arrays takes when whole; 0 if it has none. */
int64_t vl_flat_whole_bytes(const vl_flat *flat, vl_array array);
/* The largest sum of those over a unit. */
int64_t vl_largest_unit_bytes(const vl_parameters *parameters, vl_array array);

vl_interval vl_intersect(vl_interval a, vl_interval b);
/* The entries that an array has for `elements`. */
vl_interval vl_holding_entries(const vl_holding *holding, vl_interval elements);
/* One row that views `elements`, all of which must be held. */
vl_tensor vl_holding_view(const vl_holding *holding, vl_interval elements);

/* From a piece's first element to its last, with any padding between its rows. */
vl_interval vl_piece_interval(const vl_parameter *parameter, const vl_piece *piece);
/* The piece's own elements, counted without padding, that lie in `elements` of its flat; and the reverse. */
vl_interval vl_piece_part(const vl_parameter *parameter, const vl_piece *piece, vl_interval elements);
vl_interval vl_flat_part(const vl_parameter *parameter, const vl_piece *piece, vl_interval part);

/* The bytes that a quantised piece has in its flat. */
vl_interval vl_quantised_interval(const vl_parameter *parameter, int piece);

/* A parameter's weights or gradient, while its unit is held. */
vl_tensor vl_whole_view(const vl_parameter *parameter, vl_array array);
