#include "prep/cache/layout.h"

#include "shared/files/files.h"
#include "shared/files/json.h"
#include "shared/wire/message.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static const char manifest_name[] = "cache.json", index_name[] = "index", stamps_name[] = "stamps";

bool vl_layout_exists(const char *folder)
{
    return vl_folder_has(folder, manifest_name);
}

vl_status vl_layout_write(const char *folder, const vl_cache_layout *layout, const vl_index *index,
                          vl_error *err)
{
    json_t *ends = json_array();
    for (size_t i = 0; i < layout->ends.count; i++)
        json_array_append_new(ends, json_integer(layout->ends.items[i]));
    char id[17];
    snprintf(id, sizeof id, "%016" PRIx64, layout->data_id);
    json_t *manifest = json_pack("{si ss ss so}", "version", VL_CACHE_VERSION, "data_id", id, "pixels",
                                 layout->pixels == VL_JPEG_PIXELS ? "jpeg" : "raw", "shard_ends", ends);
    vl_buffer bytes = {0};
    vl_index_write(index, &bytes);
    vl_status status = vl_file_write_in(folder, index_name, bytes.data, bytes.size, err);
    if (status == VL_OK)
        status = vl_json_write_in(folder, manifest_name, manifest, err);
    vl_buffer_free(&bytes);
    json_decref(manifest);
    return status;
}

static vl_status parse_manifest(json_t *manifest, vl_cache_layout *layout, vl_error *err)
{
    json_int_t version = json_integer_value(json_object_get(manifest, "version"));
    if (version != VL_CACHE_VERSION)
        return vl_fail(err, VL_FAILED, "the cache has version %lld, and this release reads %d", version,
                       VL_CACHE_VERSION);
    const char *id, *pixels;
    json_t *ends;
    if (json_unpack(manifest, "{ss ss so}", "data_id", &id, "pixels", &pixels, "shard_ends", &ends) != 0)
        return vl_fail(err, VL_FAILED, "damaged: a field is missing");
    layout->data_id = strtoull(id, NULL, 16);
    layout->pixels = strcmp(pixels, "jpeg") == 0 ? VL_JPEG_PIXELS : VL_RAW_PIXELS;
    for (size_t i = 0; i < json_array_size(ends); i++) {
        VL_PUSH(&layout->ends, json_integer_value(json_array_get(ends, i)));
        if (layout->ends.items[i] <= (i ? layout->ends.items[i - 1] : 0))
            return vl_fail(err, VL_FAILED, "damaged: the shards are out of order");
    }
    return VL_OK;
}

static vl_status read_manifest(const char *folder, vl_cache_layout *layout, vl_error *err)
{
    char *path = vl_path_join(folder, manifest_name);
    json_t *manifest = NULL;
    vl_status status = vl_json_read(path, &manifest, err);
    if (status == VL_OK && parse_manifest(manifest, layout, err) != VL_OK)
        status = vl_error_locate(err, "%s", path);
    json_decref(manifest);
    free(path);
    return status;
}

static vl_status read_index(const char *folder, vl_index *index, vl_error *err)
{
    char *path = vl_path_join(folder, index_name);
    vl_buffer bytes = {0};
    vl_status status = vl_file_read(path, SIZE_MAX, &bytes, err);
    if (status == VL_OK && vl_index_read(bytes.data, bytes.size, index, err) != VL_OK)
        status = vl_error_locate(err, "%s", path);
    vl_buffer_free(&bytes);
    free(path);
    return status;
}

vl_status vl_layout_read(const char *folder, vl_cache_layout *layout, vl_index *index, vl_error *err)
{
    *layout = (vl_cache_layout){0};
    *index = (vl_index){0};
    if (!vl_layout_exists(folder))
        return vl_fail(err, VL_FAILED, "%s: no cache is there; `vltune-prep cache` builds one", folder);
    vl_status status = read_manifest(folder, layout, err);
    if (status == VL_OK)
        status = read_index(folder, index, err);
    if (status == VL_OK && (layout->data_id != vl_data_id(&index->summary) || layout->ends.count == 0 ||
                            layout->ends.items[layout->ends.count - 1] != index->summary.records))
        status = vl_fail(err, VL_FAILED, "%s: its %s and its %s are of different data", folder, manifest_name,
                         index_name);
    if (status == VL_OK)
        return VL_OK;
    vl_layout_free(layout);
    vl_index_free(index);
    return status == VL_IO
               ? status
               : vl_error_advise(err,
                                 "remove %s and run `vltune-prep cache` again, which keeps the sound shards",
                                 manifest_name);
}

vl_status vl_layout_write_stamps(const char *folder, const vl_buffer *stamps, vl_error *err)
{
    return vl_file_write_in(folder, stamps_name, stamps->data, stamps->size, err);
}

vl_status vl_layout_read_stamps(const char *folder, vl_buffer *stamps, vl_error *err)
{
    char *path = vl_path_join(folder, stamps_name);
    vl_status status = vl_file_read(path, SIZE_MAX, stamps, err);
    free(path);
    return status;
}

void vl_layout_free(vl_cache_layout *layout)
{
    free(layout->ends.items);
    *layout = (vl_cache_layout){0};
}

vl_shard_label vl_layout_label(const vl_cache_layout *layout, size_t shard)
{
    return (vl_shard_label){layout->data_id, layout->pixels, shard ? layout->ends.items[shard - 1] : 0,
                            layout->ends.items[shard]};
}

size_t vl_layout_shard_of(const vl_cache_layout *layout, int64_t record)
{
    size_t low = 0, high = layout->ends.count - 1;
    while (low < high) {
        size_t middle = (low + high) / 2;
        if (record < layout->ends.items[middle])
            high = middle;
        else
            low = middle + 1;
    }
    return low;
}

char *vl_shard_path(const char *folder, size_t shard)
{
    char name[48];
    snprintf(name, sizeof name, "shard-%05zu.lmdb", shard);
    return vl_path_join(folder, name);
}
