#include "train/state/layout.h"

#include "shared/base/random.h"

#include <string.h>

/* In elements. Parameters and shards start at multiples of 256 bytes, which the fastest matmuls need. */
enum { ALIGNMENT = 128, BYTE_ALIGNMENT = 256 };
enum { FEWEST_CODED = 4096 }; /* elements of a tensor, as in bitsandbytes */

vl_interval vl_intersect(vl_interval a, vl_interval b)
{
    int64_t first = VL_MAX(a.first, b.first);
    int64_t end = VL_MIN(a.first + a.count, b.first + b.count);
    return (vl_interval){first, VL_MAX(end - first, 0)};
}

vl_interval vl_holding_entries(const vl_holding *holding, vl_interval elements)
{
    if (!holding->by_block)
        return elements;
    VL_ASSERT(elements.first % VL_MOMENT_BLOCK == 0);
    return (vl_interval){elements.first / VL_MOMENT_BLOCK, vl_divide_up(elements.count, VL_MOMENT_BLOCK)};
}

vl_tensor vl_holding_view(const vl_holding *holding, vl_interval elements)
{
    VL_ASSERT(holding->data && vl_intersect(holding->held, elements).count == elements.count);
    vl_interval entries =
        vl_holding_entries(holding, (vl_interval){elements.first - holding->held.first, elements.count});
    return vl_matrix((char *)holding->data + entries.first * (int64_t)vl_dtype_size(holding->dtype),
                     holding->dtype, 1, entries.count);
}

static int64_t flat_place(const vl_parameter *parameter, const vl_piece *piece, int64_t element)
{
    int64_t row = piece->first_row + element / piece->columns;
    int64_t column = piece->first_column + element % piece->columns;
    return parameter->placement->first + row * parameter->columns + column;
}

vl_interval vl_flat_part(const vl_parameter *parameter, const vl_piece *piece, vl_interval part)
{
    int64_t first = flat_place(parameter, piece, part.first);
    if (!part.count)
        return (vl_interval){first, 0};
    return (vl_interval){first, flat_place(parameter, piece, part.first + part.count - 1) + 1 - first};
}

vl_interval vl_piece_interval(const vl_parameter *parameter, const vl_piece *piece)
{
    return vl_flat_part(parameter, piece, (vl_interval){0, piece->rows * piece->columns});
}

/* How many of the piece's elements lie before `place` in the flat. */
static int64_t elements_before(const vl_parameter *parameter, const vl_piece *piece, int64_t place)
{
    int64_t distance = VL_MAX(place - flat_place(parameter, piece, 0), 0);
    int64_t in_last_row = VL_MIN(distance % parameter->columns, piece->columns);
    return VL_MIN(distance / parameter->columns * piece->columns + in_last_row, piece->rows * piece->columns);
}

vl_interval vl_piece_part(const vl_parameter *parameter, const vl_piece *piece, vl_interval elements)
{
    int64_t first = elements_before(parameter, piece, elements.first);
    return (vl_interval){first, elements_before(parameter, piece, elements.first + elements.count) - first};
}

vl_quantised vl_quantised_form(const vl_parameter *parameter, int piece)
{
    return (vl_quantised){parameter->quantisation, parameter->nested, parameter->pieces[piece].rows,
                          parameter->pieces[piece].columns};
}

vl_interval vl_quantised_interval(const vl_parameter *parameter, int piece)
{
    vl_interval bytes = {parameter->placement->first, 0};
    for (int i = 0; i <= piece; i++) {
        vl_quantised form = vl_quantised_form(parameter, i);
        bytes = (vl_interval){bytes.first + bytes.count, vl_quantised_bytes(&form)};
    }
    return bytes;
}

/* Embeddings are left out, as transformers' Trainer leaves them out. Every piece must start with a block, so
 * that none is shared between two tensors. */
static bool can_be_coded(const vl_parameter *parameter)
{
    for (const vl_piece *piece = parameter->pieces; piece < parameter->pieces + parameter->piece_count;
         piece++)
        if (piece->rows * piece->columns < FEWEST_CODED ||
            (piece->first_row * parameter->columns + piece->first_column) % VL_MOMENT_BLOCK)
            return false;
    return parameter->kind == VL_MATRIX || parameter->kind == VL_ADAPTER;
}

static bool is_coded(const vl_flat *flat)
{
    return flat->kind == VL_CODED_LARGE_FLAT || flat->kind == VL_CODED_SMALL_FLAT;
}

static int64_t alignment(const vl_flat *flat)
{
    return flat->kind == VL_QUANTISED_FLAT ? BYTE_ALIGNMENT : is_coded(flat) ? VL_MOMENT_BLOCK : ALIGNMENT;
}

static vl_flat_kind flat_kind(const vl_parameter *parameter, const vl_state_plan *plan)
{
    if (parameter->quantised)
        return VL_QUANTISED_FLAT;
    if (!plan->optimizer || !vl_parameter_trained(parameter))
        return VL_FROZEN_FLAT;
    const vl_piece *adapted = parameter->pieces[0].adapts;
    bool large =
        parameter->kind == VL_MATRIX || parameter->kind == VL_EMBEDDING || (adapted && adapted->expert_parts);
    if (plan->optimizer->coded[0].name && can_be_coded(parameter))
        return large ? VL_CODED_LARGE_FLAT : VL_CODED_SMALL_FLAT;
    return large ? VL_LARGE_FLAT : VL_SMALL_FLAT;
}

/* As in transformers' Trainer, which knows a layer norm by its type, but all else only by its name. */
static bool decays(const vl_parameter *parameter, const vl_piece *piece)
{
    static const char *const spared[] = {"bias", "layernorm", "rmsnorm", ".norm.", "_norm."};
    for (size_t i = 0; i < VL_COUNT(spared); i++)
        if (strstr(piece->name, spared[i]))
            return false;
    return !parameter->in_layer_norm;
}

/* Neighbours join, so that a layer takes few launches. */
static void add_range(vl_flat *flat, vl_range range)
{
    vl_range *last = flat->ranges.count ? &flat->ranges.items[flat->ranges.count - 1] : NULL;
    if (last && last->part == range.part && last->decays == range.decays && last->rate == range.rate &&
        last->elements.first + last->elements.count == range.elements.first)
        last->elements.count += range.elements.count;
    else
        VL_PUSH(&flat->ranges, range);
}

static void place_parameter(vl_parameter *parameter, vl_flat *flat)
{
    parameter->placement->flat = flat;
    parameter->placement->first = flat->elements;
    if (parameter->quantised) {
        VL_ASSERT(!vl_parameter_trained(parameter));
        vl_interval last = vl_quantised_interval(parameter, parameter->piece_count - 1);
        flat->elements = last.first + last.count;
        return;
    }
    flat->elements += vl_round_up(parameter->rows * parameter->columns, alignment(flat));
    for (int i = 0; i < parameter->piece_count; i++)
        if (vl_flat_trained(flat) && parameter->pieces[i].trained)
            add_range(flat, (vl_range){vl_piece_interval(parameter, &parameter->pieces[i]), parameter->part,
                                       decays(parameter, &parameter->pieces[i]), parameter->pieces[i].rate});
}

static void shard_flat(vl_flat *flat, const vl_state_plan *plan, int rank)
{
    bool bytes = flat->kind == VL_QUANTISED_FLAT;
    flat->elements = vl_round_up(flat->elements, (int64_t)plan->ranks * alignment(flat));
    vl_interval whole = {0, flat->elements};
    vl_interval shard = {rank * (flat->elements / plan->ranks), flat->elements / plan->ranks};
    flat->shard = shard;
    flat->owned = plan->stage >= 1 ? shard : whole;
    flat->arrays[VL_WEIGHTS] =
        (vl_holding){NULL, bytes ? VL_U8 : plan->weights_dtype, plan->stage >= 3 ? shard : whole};
    if (!vl_flat_trained(flat) || !plan->optimizer)
        return;
    vl_dtype dtype = vl_flat_is_large(flat->kind) ? plan->state_dtype : VL_F32;
    flat->arrays[VL_GRADIENT] = (vl_holding){NULL, dtype, plan->stage >= 2 ? shard : whole};
    flat->arrays[VL_MASTER] = (vl_holding){NULL, dtype, flat->owned};
    for (int i = 0; i < VL_MAX_STATE_ARRAYS; i++) {
        vl_coded_array coded = plan->optimizer->coded[i];
        if (is_coded(flat) && coded.name)
            flat->arrays[VL_STATE + i] =
                (vl_holding){NULL, coded.by_block ? VL_F32 : VL_U8, flat->owned, coded.name, coded.by_block};
        else if (!is_coded(flat) && plan->optimizer->arrays[i])
            flat->arrays[VL_STATE + i] = (vl_holding){NULL, dtype, flat->owned, plan->optimizer->arrays[i]};
    }
}

static bool is_only_looked_up(const vl_unit *unit, const vl_flat *flat)
{
    for (size_t i = 0; i < unit->parameters.count; i++)
        if (unit->parameters.items[i]->placement->flat == flat && !unit->parameters.items[i]->only_looked_up)
            return false;
    return true;
}

void vl_layout_arrange(vl_parameters *parameters, const vl_state_plan *plan, int rank)
{
    VL_ASSERT(!parameters->store);
    for (size_t u = 0; u < parameters->units.count; u++) {
        vl_unit *unit = parameters->units.items[u];
        for (vl_flat_kind kind = 0; kind < VL_FLAT_KINDS; kind++) {
            vl_flat *flat = &unit->flats[kind];
            *flat = (vl_flat){.kind = kind, .ranges = flat->ranges, .key = vl_random(u, kind)};
            flat->ranges.count = 0;
        }
        for (size_t i = 0; i < unit->parameters.count; i++)
            place_parameter(unit->parameters.items[i],
                            &unit->flats[flat_kind(unit->parameters.items[i], plan)]);
        for (vl_flat_kind kind = 0; kind < VL_FLAT_KINDS; kind++)
            shard_flat(&unit->flats[kind], plan, rank);
        vl_flat *frozen = &unit->flats[VL_FROZEN_FLAT];
        frozen->on_host = plan->host_embedding && plan->stage < 3 && is_only_looked_up(unit, frozen);
    }
}

bool vl_layout_is_separate(const vl_flat *flat, vl_array array)
{
    if (array == VL_MASTER && flat->arrays[VL_MASTER].dtype == flat->arrays[VL_WEIGHTS].dtype)
        return false;
    return flat->arrays[array].held.count > 0;
}

const char *vl_part_name(vl_model_part part)
{
    static const char *const names[VL_PARTS] = {"decoder", "tower", "merger", "head"};
    return names[part];
}

bool vl_flat_trained(const vl_flat *flat)
{
    return flat->kind >= VL_LARGE_FLAT;
}

bool vl_flat_is_large(vl_flat_kind kind)
{
    return kind == VL_LARGE_FLAT || kind == VL_CODED_LARGE_FLAT;
}

bool vl_unit_trained(const vl_unit *unit)
{
    for (vl_flat_kind kind = VL_LARGE_FLAT; kind < VL_FLAT_KINDS; kind++)
        if (unit->flats[kind].elements)
            return true;
    return false;
}

int64_t vl_flat_whole_bytes(const vl_flat *flat, vl_array array)
{
    const vl_holding *holding = &flat->arrays[array];
    int64_t entries = vl_holding_entries(holding, (vl_interval){0, flat->elements}).count;
    return holding->held.count ? entries * (int64_t)vl_dtype_size(holding->dtype) : 0;
}

int64_t vl_largest_unit_bytes(const vl_parameters *parameters, vl_array array)
{
    int64_t largest = 0;
    for (size_t u = 0; u < parameters->units.count; u++) {
        int64_t bytes = 0;
        for (vl_flat_kind kind = 0; kind < VL_FLAT_KINDS; kind++)
            bytes += vl_flat_whole_bytes(&parameters->units.items[u]->flats[kind], array);
        largest = VL_MAX(largest, bytes);
    }
    return largest;
}

vl_tensor vl_whole_view(const vl_parameter *parameter, vl_array array)
{
    const vl_flat *flat = parameter->placement->flat;
    char *whole = array == VL_WEIGHTS ? flat->weights : flat->gradient;
    VL_ASSERT(whole);
    vl_dtype dtype = flat->arrays[array].dtype;
    return vl_matrix(whole + parameter->placement->first * (int64_t)vl_dtype_size(dtype), dtype,
                     parameter->rows, parameter->columns);
}
