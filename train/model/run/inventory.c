#include "train/model/run/inventory.h"

#include <stdlib.h>

void vl_inventory_free(vl_inventory *inventory)
{
    for (size_t i = 0; i < inventory->owned.count; i++)
        free(inventory->owned.items[i]);
    free(inventory->owned.items);
    free(inventory->layers.items);
    free(inventory->modules.items);
}

static void *own(vl_inventory *inventory, void *memory)
{
    VL_PUSH(&inventory->owned, memory);
    return memory;
}

void *vl_inventory_allocate(vl_inventory *inventory, size_t count, size_t size)
{
    return own(inventory, vl_allocate(count, size));
}

vl_layer *vl_inventory_add_layer(vl_inventory *inventory, vl_model_part part, const vl_layer *shared,
                                 const char *name_format, ...)
{
    vl_buffer name = {0};
    va_list arguments;
    va_start(arguments, name_format);
    vl_buffer_vprintf(&name, name_format, arguments);
    va_end(arguments);

    vl_layer *layer = vl_inventory_allocate(inventory, 1, sizeof *layer);
    layer->name = own(inventory, name.data);
    layer->part = part;
    layer->unit = shared ? shared->unit : vl_parameters_add_unit(inventory->parameters);
    VL_PUSH(&inventory->layers, layer);
    return layer;
}

int vl_inventory_depth(const vl_inventory *inventory, vl_model_part part)
{
    int depth = 0;
    for (size_t i = 0; i < inventory->layers.count; i++)
        if (inventory->layers.items[i]->part == part)
            depth = VL_MAX(depth, inventory->layers.items[i]->from_top);
    return depth;
}

vl_module *vl_inventory_add_module(vl_inventory *inventory, const char *name)
{
    vl_layer *layer = inventory->layers.items[inventory->layers.count - 1];
    char *full_name = own(inventory, vl_format("%s%s", name[0] == '.' ? layer->name : "", name));
    VL_PUSH(&inventory->modules, (vl_module){.name = full_name, .layer = layer});
    return &inventory->modules.items[inventory->modules.count - 1];
}

vl_parameter *vl_layer_add_parameter(const vl_layer *layer, vl_parameter_kind kind, int64_t rows,
                                     int64_t columns)
{
    return vl_unit_add(layer->unit,
                       &(vl_parameter){.part = layer->part, .kind = kind, .rows = rows, .columns = columns});
}

vl_piece *vl_parameter_add_matrix(vl_parameter *parameter, const char *module, const char *suffix,
                                  int64_t rows, int64_t columns)
{
    VL_ASSERT(parameter->piece_count < VL_MAX_PIECES && rows <= parameter->rows &&
              columns <= parameter->columns);
    vl_piece *piece = &parameter->pieces[parameter->piece_count++];
    *piece =
        (vl_piece){vl_format("%s%s", module, suffix), 2, {rows, columns}, .rows = rows, .columns = columns};
    return piece;
}

vl_piece *vl_parameter_add_vector(vl_parameter *parameter, const char *module, const char *suffix,
                                  int64_t length)
{
    vl_piece *piece = vl_parameter_add_matrix(parameter, module, suffix, 1, length);
    *piece = (vl_piece){piece->name, 1, {length}, .rows = 1, .columns = length};
    return piece;
}

vl_parameter *vl_inventory_add_rows(vl_inventory *inventory, const char *name, int64_t rows, int64_t columns)
{
    vl_module *module = vl_inventory_add_module(inventory, name);
    module->weight = vl_layer_add_parameter(module->layer, VL_EMBEDDING, rows, columns);
    vl_piece *piece = vl_parameter_add_matrix(module->weight, module->name, "", rows, columns);
    *piece = (vl_piece){piece->name, 3, {1, rows, columns}, .rows = rows, .columns = columns};
    return module->weight;
}
