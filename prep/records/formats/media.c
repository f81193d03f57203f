#include "prep/records/formats/media.h"

#include "shared/base/log.h"
#include "shared/data/listing.h"

#include <limits.h>
#include <string.h>
#include <strings.h>

static const char *kind_name(bool is_video)
{
    return is_video ? "video" : "image";
}

static vl_status read_number(const json_t *object, const char *key, double max, double *number, vl_error *err)
{
    json_t *value = vl_member(object, key);
    if (!value)
        return VL_OK;
    if (!json_is_number(value) || json_number_value(value) < 0 || json_number_value(value) > max)
        return vl_fail(err, VL_BAD_DATA, "\"%s\" must be a number from 0 to %.0f", key, max);
    *number = json_number_value(value);
    return VL_OK;
}

static vl_status read_count(const json_t *object, const char *key, int32_t *count, vl_error *err)
{
    double number = *count;
    VL_TRY(read_number(object, key, 1 << 16, &number, err));
    *count = (int32_t)number;
    return VL_OK;
}

static vl_status read_range(const json_t *object, vl_video_rule *wishes, vl_error *err)
{
    VL_TRY(read_number(object, "video_start", 1e9, &wishes->start_seconds, err));
    VL_TRY(read_number(object, "video_end", 1e9, &wishes->end_seconds, err));
    if (vl_member(object, "video_end") && wishes->end_seconds <= wishes->start_seconds)
        return vl_fail(err, VL_BAD_DATA, "\"video_end\" is %g, which is not after the start at %g",
                       wishes->end_seconds, wishes->start_seconds);
    return VL_OK;
}

/* The keys of qwen-vl-utils. */
static vl_status read_wishes(const json_t *object, vl_video_rule *wishes, vl_error *err)
{
    VL_TRY(read_number(object, "min_pixels", 1 << 27, &wishes->min_pixels, err));
    VL_TRY(read_number(object, "max_pixels", 1e10, &wishes->max_pixels, err));
    VL_TRY(read_number(object, "total_pixels", 1e10, &wishes->total_pixels, err));
    VL_TRY(read_count(object, "resized_height", &wishes->resized.height, err));
    VL_TRY(read_count(object, "resized_width", &wishes->resized.width, err));
    if (!wishes->resized.height != !wishes->resized.width)
        return vl_fail(err, VL_BAD_DATA, "\"resized_height\" and \"resized_width\" go together");
    VL_TRY(read_number(object, "sample_fps", 1000, &wishes->fps, err));
    VL_TRY(read_number(object, "fps", 1000, &wishes->fps, err));
    if (wishes->fps > 0 && wishes->fps < 1e-4)
        return vl_fail(err, VL_BAD_DATA, "\"fps\" must be at least 0.0001");
    VL_TRY(read_count(object, "nframes", &wishes->frames, err));
    VL_TRY(read_count(object, "min_frames", &wishes->min_frames, err));
    VL_TRY(read_count(object, "max_frames", &wishes->max_frames, err));
    return read_range(object, wishes, err);
}

/* The `bytes` of `datasets`, and the `base64` of transformers. */
static json_t *embedded_in(json_t *object)
{
    return vl_blob_bytes(object) ? object : vl_either_member(object, "bytes", "base64");
}

json_t *vl_media_reference(json_t *object, bool is_video)
{
    json_t *value = vl_either_member(object, kind_name(is_video), is_video ? "video_url" : "image_url");
    json_t *holder = value ? value : object, *address = vl_either_member(holder, "url", "path");
    if (embedded_in(holder))
        return holder;
    return address ? address : value;
}

/* A path is no longer than PATH_MAX, and hardly starts as a picture's or a clip's first bytes do. */
static bool is_base64(const char *text)
{
    enum { SHORTEST = 32 };
    static const char *const openings[] = {"/9j/",  "iVBORw0KGgo", "R0lGOD", "UklGR",
                                           "SUkqA", "TU0AK",       "JVBERi", "GkXfo"};
    size_t size = strnlen(text, PATH_MAX);
    if (size < SHORTEST || memchr(text, '.', size) || memchr(text, ':', size))
        return false;
    for (size_t i = 0; i < VL_COUNT(openings); i++)
        if (vl_starts_with(text, openings[i]))
            return true;
    bool is_bitmap = vl_starts_with(text, "Qk") && vl_starts_with(text + 8, "AAAAA");
    bool is_iso_media = vl_starts_with(text, "AAAA") && vl_starts_with(text + 6, "Z0eX");
    return is_bitmap || is_iso_media || size == PATH_MAX;
}

static vl_status add_reference(json_t *value, vl_media_request *request, vl_error *err)
{
    const char *kind = kind_name(request->is_video), *name = json_string_value(vl_member(value, "path"));
    json_t *embedded = embedded_in(value);
    if (vl_blob_bytes(embedded)) {
        bool is_named = name && *name && vl_source_kind_of((vl_source){name}) == VL_SOURCE_FILE;
        VL_PUSH(&request->references,
                (vl_source){is_named ? vl_copy_text(name) : vl_format("the embedded %s", kind),
                            vl_blob_bytes(embedded), vl_blob_size(embedded)});
        return VL_OK;
    }
    if (json_is_object(value))
        value = embedded ? embedded : vl_member(value, "path");
    const char *text = json_string_value(value);
    if (!text || !*text || strlen(text) != json_string_length(value))
        return vl_fail(err, VL_BAD_DATA, "each %s must be given as a path, a URI or bytes, but one is %s",
                       kind, text ? "empty or holds a NUL" : vl_kind_of(value));
    bool is_bare = embedded ? !vl_starts_with(text, "data:") : is_base64(text);
    VL_PUSH(&request->references, (vl_source){vl_format("%s%s", is_bare ? "data:;base64," : "", text)});
    return VL_OK;
}

vl_status vl_media_read(json_t *value, vl_media_request *request, vl_error *err)
{
    if (json_is_object(value)) {
        VL_TRY(read_wishes(value, &request->wishes, err));
        value = vl_media_reference(value, request->is_video);
    }
    request->is_frame_list = request->is_video && json_array_size(value) > 0;
    if (!request->is_frame_list)
        return add_reference(value, request, err);
    for (size_t i = 0; i < json_array_size(value); i++)
        VL_TRY(add_reference(json_array_get(value, i), request, err));
    return VL_OK;
}

static bool is_file_name(const char *text, bool (*names)(const char *))
{
    return text && strchr(text, '.') && !strchr(text, '\n') && names(text);
}

/* A GIF in a list of videos is one of them. */
static bool is_frame(json_t *value)
{
    const char *text = json_string_value(value), *bytes = vl_blob_bytes(embedded_in(value));
    if (bytes)
        return vl_starts_with(bytes, "\xff\xd8\xff") || vl_starts_with(bytes, "\x89PNG") ||
               (vl_blob_size(embedded_in(value)) > 12 && vl_starts_with(bytes + 8, "WEBP"));
    if (is_file_name(text, vl_names_a_picture))
        return strcasecmp(strrchr(text, '.'), ".gif") != 0;
    return text && (vl_starts_with(text, "data:image/") ||
                    (is_base64(text) && (vl_starts_with(text, "/9j/") || vl_starts_with(text, "iVBOR"))));
}

bool vl_looks_like_media(json_t *value)
{
    if (json_is_array(value))
        value = json_array_get(value, 0);
    if (embedded_in(value))
        return vl_blob_size(embedded_in(value)) || json_string_length(embedded_in(value));
    const char *text = json_string_value(json_is_object(value) ? vl_member(value, "path") : value);
    return is_file_name(text, vl_names_a_picture) || is_file_name(text, vl_names_a_clip) ||
           (text && is_frame(value));
}

vl_media_queue vl_media_queue_of(json_t *record, bool is_video)
{
    const char *name = is_video ? "videos" : "images";
    if (vl_is_empty(vl_member(record, name)))
        name = kind_name(is_video);
    json_t *listed = vl_is_empty(vl_member(record, name)) ? NULL : vl_member(record, name);
    bool is_single = listed && (!json_is_array(listed) || (is_video && is_frame(json_array_get(listed, 0))));
    return (vl_media_queue){record, listed, is_video, is_single, is_single ? 1 : json_array_size(listed),
                            0,      name};
}

static json_t *listed_at(const vl_media_queue *queue, size_t place)
{
    return queue->is_single ? queue->listed : json_array_get(queue->listed, place);
}

bool vl_media_queue_may_hold(const vl_media_queue *queue, json_t *reference)
{
    json_t *next = listed_at(queue, queue->marks);
    if (json_is_object(next))
        next = vl_media_reference(next, queue->is_video);
    if (!json_is_string(next) || !json_is_string(reference))
        return true;
    /* One may be a URI or a whole path, and the other the file's name. */
    const char *one = json_string_value(next), *other = json_string_value(reference);
    return vl_ends_with(one, other) || vl_ends_with(other, one) || vl_starts_with(one, "data:") ||
           is_base64(one);
}

vl_status vl_media_queue_take(vl_media_queue *queue, json_t *part, vl_conversation *conversation,
                              vl_error *err)
{
    size_t next = queue->marks++;
    if (next >= queue->count)
        return VL_OK;
    vl_media_request *request = vl_conversation_add_medium(conversation, queue->is_video);
    if (queue->is_video)
        VL_TRY(read_range(queue->record, &request->wishes, err));
    VL_TRY(read_wishes(part, &request->wishes, err));
    return vl_media_read(listed_at(queue, next), request, err);
}

vl_status vl_media_queue_finish(const vl_media_queue *queue, vl_error *err)
{
    const char *kind = kind_name(queue->is_video);
    if (queue->marks != queue->count)
        return vl_fail(err, VL_BAD_DATA, "%zu <%s> mark%s but %zu %s%s", queue->marks, kind,
                       vl_plural(queue->marks), queue->count, kind, vl_plural(queue->count));
    return VL_OK;
}

vl_status vl_add_marked_text(const char *text, size_t size, vl_media_queue *images, vl_media_queue *videos,
                             vl_conversation *conversation, vl_error *err)
{
    enum { MARK_SIZE = sizeof "<image>" - 1 };
    const char *end = text + size;
    for (const char *at = text; (at = memchr(at, '<', (size_t)(end - at))) && end - at >= MARK_SIZE; at++) {
        bool is_image = memcmp(at, "<image>", MARK_SIZE) == 0;
        if (!is_image && (!videos || memcmp(at, "<video>", MARK_SIZE) != 0))
            continue;
        vl_conversation_add_text(conversation, text, (size_t)(at - text));
        VL_TRY(vl_media_queue_take(is_image ? images : videos, NULL, conversation, err));
        text = at + MARK_SIZE;
    }
    vl_conversation_add_text(conversation, text, (size_t)(end - text));
    return VL_OK;
}
