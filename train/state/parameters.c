#include "train/state/layout.h"

#include <stdlib.h>

vl_parameters *vl_parameters_create(void)
{
    return vl_allocate(1, sizeof(vl_parameters));
}

static void destroy_parameter(vl_parameter *parameter)
{
    for (int i = 0; i < parameter->piece_count; i++)
        free(parameter->pieces[i].name);
    free(parameter->placement);
    free(parameter);
}

static void destroy_unit(vl_unit *unit)
{
    for (int kind = 0; kind < VL_FLAT_KINDS; kind++)
        free(unit->flats[kind].ranges.items);
    free(unit->parameters.items);
    free(unit);
}

void vl_parameters_destroy(vl_parameters *parameters)
{
    if (!parameters)
        return;
    for (size_t i = 0; i < parameters->all.count; i++)
        destroy_parameter(parameters->all.items[i]);
    for (size_t i = 0; i < parameters->units.count; i++)
        destroy_unit(parameters->units.items[i]);
    free(parameters->all.items);
    free(parameters->units.items);
    free(parameters);
}

vl_unit *vl_parameters_add_unit(vl_parameters *parameters)
{
    VL_ASSERT(!parameters->store);
    vl_unit *unit = vl_allocate(1, sizeof *unit);
    *unit = (vl_unit){.index = parameters->units.count, .owner = parameters};
    VL_PUSH(&parameters->units, unit);
    return unit;
}

vl_parameter *vl_unit_add(vl_unit *unit, const vl_parameter *description)
{
    VL_ASSERT(!unit->owner->store && description->piece_count <= VL_MAX_PIECES);
    for (int i = 0; i < description->piece_count; i++) {
        const vl_piece *piece = &description->pieces[i];
        VL_ASSERT(piece->rows > 0 && piece->first_row + piece->rows <= description->rows);
        VL_ASSERT(piece->columns > 0 && piece->first_column + piece->columns <= description->columns);
    }
    vl_parameter *parameter = vl_duplicate(description, sizeof *description);
    parameter->placement = vl_allocate(1, sizeof *parameter->placement);
    parameter->placement->unit = unit;
    VL_PUSH(&unit->parameters, parameter);
    VL_PUSH(&unit->owner->all, parameter);
    return parameter;
}

int64_t vl_parameters_count(const vl_parameters *parameters)
{
    return (int64_t)parameters->all.count;
}

vl_parameter *vl_parameters_at(const vl_parameters *parameters, int64_t index)
{
    VL_ASSERT(index >= 0 && index < vl_parameters_count(parameters));
    return parameters->all.items[index];
}

bool vl_parameter_trained(const vl_parameter *parameter)
{
    for (int i = 0; i < parameter->piece_count; i++)
        if (parameter->pieces[i].trained)
            return true;
    return false;
}
