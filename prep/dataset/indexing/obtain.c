#include "prep/dataset/indexing/builder.h"

#include "prep/dataset/indexing/stamps.h"
#include "prep/samples/cost.h"
#include "shared/base/log.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

_Static_assert(sizeof(vl_record_location) == 24, "locations are stored as they lie in memory");

/* Raised when a change gives other tokens for the same files and settings, so that no older index is used. */
enum { RULES_REVISION = 2 };

static uint64_t store_key(const vl_workshop *workshop, const vl_summary *summary)
{
    const vl_processor *processor = &workshop->processor;
    vl_buffer text = {0};
    vl_summary_write(summary, &text);
    vl_buffer_printf(&text, "%d %d %d %d", VL_INDEX_FILE_VERSION, RULES_REVISION,
                     processor->options->answers_optional, processor->options->allow_http);
    for (size_t i = 0; i < processor->head_labels.count; i++)
        vl_buffer_printf(&text, "\n%s", processor->head_labels.items[i]);
    for (size_t i = 0; i < workshop->records.files.count; i++) {
        const vl_data_file *file = &workshop->records.files.items[i];
        vl_buffer_printf(&text, "\n%d %a %" PRId64 " %d %u", file->split, file->selection.weight,
                         file->selection.count, file->selection.take, file->folder_number);
    }
    vl_chat_append_key(&processor->chat, &text);
    vl_sizing_append_key(&processor->sizing, &text);
    /* One large sample's cost stands for the model's sizes. */
    vl_medium picture = {.frames = 1, .height = 4096, .width = 4096};
    vl_buffer_printf(&text, "\n%a %a", vl_decoder_cost(&processor->config, 4096, 1),
                     vl_tower_cost(&processor->config, &picture));
    uint64_t key = XXH3_64bits(text.data, text.size);
    vl_buffer_free(&text);
    return key;
}

/* What the store holds. Nothing of it is used until all of it has proved sound. */
typedef struct {
    vl_timelines *timelines;
    vl_buffer locations;
    vl_media_facts media;
    vl_index index;
    char *changed; /* a media file that has lost its stamp */
} loaded;

static bool locations_fit(const vl_records *records, const loaded *stored)
{
    const vl_record_location *locations = (const vl_record_location *)stored->locations.data;
    size_t count = (size_t)stored->index.summary.records;
    if (stored->locations.size != count * sizeof *locations)
        return false;
    for (size_t i = 0; i < count; i++)
        if (locations[i].file >= records->files.count)
            return false;
    return true;
}

static bool take_part(const vl_records *records, vl_pool *pool, vl_index_file_part part, vl_buffer *bytes,
                      loaded *stored)
{
    vl_error ignored;
    switch (part) {
    case VL_PART_STAMPS:
        if (stored->media.keeps_stamps)
            vl_buffer_append(&stored->media.stamps, bytes->data, bytes->size);
        return vl_stamps_compare(records, bytes, false, pool, &stored->changed) == 0;
    case VL_PART_TIMELINES:
        return vl_timelines_read(stored->timelines, bytes->data, bytes->size);
    case VL_PART_LOCATIONS:
        vl_buffer_free(&stored->locations);
        stored->locations = *bytes;
        *bytes = (vl_buffer){0};
        return true;
    case VL_PART_PIXEL_BYTES:
        memcpy(&stored->media.pixel_bytes, bytes->data,
               VL_MIN(bytes->size, sizeof stored->media.pixel_bytes));
        return true;
    case VL_PART_INDEX:
        return vl_index_read(bytes->data, bytes->size, &stored->index, &ignored) == VL_OK &&
               locations_fit(records, stored);
    case VL_PART_MEDIA_HASHES:
        stored->media.hashes = vl_duplicate(bytes->data, bytes->size);
        return bytes->size == (size_t)stored->index.summary.records * sizeof *stored->media.hashes;
    }
    return false;
}

static void adopt(loaded *stored, vl_workshop *workshop, vl_index *index)
{
    vl_records *records = &workshop->records;
    records->locations.items = (vl_record_location *)stored->locations.data;
    records->locations.count = records->locations.capacity = (size_t)stored->index.summary.records;
    vl_timelines_destroy(workshop->timelines);
    workshop->timelines = stored->timelines;
    vl_index_free(index);
    *index = stored->index;

    /* The builder may have had the files elsewhere. */
    for (size_t i = 0; i < index->summary.skipped.count; i++) {
        vl_skipped *skipped = &index->summary.skipped.items[i];
        free(skipped->place);
        skipped->place = vl_records_place(records, skipped->record);
    }
}

/* An index of the first release ends before the media's hashes. */
static bool is_complete(const loaded *stored, vl_index_file_part part)
{
    return part == VL_PART_MEDIA_HASHES || (part == VL_PART_INDEX && !stored->index.summary.media_digest);
}

static bool load(vl_index_file *store, vl_pool *pool, vl_workshop *workshop, vl_index *index,
                 vl_media_facts *media, bool names_changes)
{
    loaded stored = {vl_timelines_create(), .media.keeps_stamps = media->keeps_stamps};
    vl_buffer bytes = {0};
    vl_index_file_part part = VL_PART_STAMPS;
    bool sound = vl_index_file_begin_reading(store);
    while (sound && !is_complete(&stored, part))
        sound = vl_index_file_read(store, &part, &bytes) &&
                take_part(&workshop->records, pool, part, &bytes, &stored);
    vl_buffer_free(&bytes);
    /* The first release took fewer shapes, so what it found bad may be good. */
    if (sound && (stored.index.summary.media_digest || !stored.index.summary.bad_count)) {
        adopt(&stored, workshop, index);
        *media = stored.media;
        return true;
    }
    if (stored.changed && names_changes)
        vl_log("note: the media file %s has changed, so the data is indexed again", stored.changed);
    free(stored.changed);
    free(stored.media.hashes);
    vl_buffer_free(&stored.media.stamps);
    vl_timelines_destroy(stored.timelines);
    vl_buffer_free(&stored.locations);
    vl_index_free(&stored.index);
    return false;
}

static void save(vl_index_file *store, const vl_workshop *workshop, const vl_index *index,
                 const vl_media_facts *media)
{
    vl_buffer bytes = {0};
    vl_timelines_write(workshop->timelines, &bytes);
    vl_index_file_write(store, VL_PART_TIMELINES, bytes.data, bytes.size);
    vl_index_file_write(store, VL_PART_LOCATIONS, workshop->records.locations.items,
                        workshop->records.locations.count * sizeof(vl_record_location));
    vl_index_file_write(store, VL_PART_PIXEL_BYTES, &media->pixel_bytes, sizeof media->pixel_bytes);
    vl_buffer_truncate(&bytes, 0);
    vl_index_write(index, &bytes);
    vl_index_file_write(store, VL_PART_INDEX, bytes.data, bytes.size);
    vl_index_file_write(store, VL_PART_MEDIA_HASHES, media->hashes,
                        (size_t)index->summary.records * sizeof *media->hashes);
    vl_index_file_publish(store);
    vl_buffer_free(&bytes);
}

static vl_status load_or_build(vl_index_file *store, vl_pool *pool, vl_workshop *workshop, vl_index *index,
                               vl_media_facts *media, vl_error *err)
{
    if (load(store, pool, workshop, index, media, true))
        return VL_OK;
    vl_index_file_lock(store);
    if (load(store, pool, workshop, index, media, false)) /* another process built it meanwhile */
        return VL_OK;
    vl_index_file_begin_writing(store);
    VL_TRY(vl_index_build(workshop, pool, store, index, media, err));
    save(store, workshop, index, media);
    return VL_OK;
}

vl_status vl_index_obtain(vl_workshop *workshop, vl_index *index, vl_media_facts *media, char **path,
                          vl_error *err)
{
    const vl_data_options *options = workshop->processor.options;
    vl_index_file store;
    vl_index_file_open(&store, options->index_dir, store_key(workshop, &index->summary));
    *path = vl_copy_text(store.path);
    vl_pool *pool = vl_pool_create((int)options->threads);
    vl_status status = load_or_build(&store, pool, workshop, index, media, err);
    vl_pool_destroy(pool);
    vl_index_file_close(&store);
    return status;
}
