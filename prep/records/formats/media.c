#include "prep/records/formats/media.h"

#include "prep/records/parse.h"
#include "shared/base/log.h"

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

json_t *vl_media_reference(const json_t *object, bool is_video)
{
    json_t *value = vl_either_member(object, kind_name(is_video), is_video ? "video_url" : "image_url");
    json_t *address = vl_either_member(value ? value : object, "url", "path");
    return address ? address : value;
}

static vl_status add_reference(const json_t *value, vl_media_request *request, vl_error *err)
{
    const char *text = json_string_value(value);
    if (!text || !*text || strlen(text) != json_string_length(value))
        return vl_fail(err, VL_BAD_DATA, "each %s must be given as a path or URI",
                       kind_name(request->is_video));
    VL_PUSH(&request->references, (vl_source){vl_copy_text(text)});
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

static bool names_a_picture(const char *reference)
{
    static const char *const extensions[] = {".jpg", ".jpeg", ".png", ".webp", ".bmp", ".tif", ".tiff"};
    if (!reference)
        return false;
    const char *extension = strrchr(reference, '.');
    for (size_t i = 0; extension && i < VL_COUNT(extensions); i++)
        if (strcasecmp(extension, extensions[i]) == 0)
            return true;
    return vl_starts_with(reference, "data:image/");
}

vl_media_queue vl_media_queue_of(json_t *record, bool is_video)
{
    json_t *listed = vl_member(record, is_video ? "videos" : "images");
    if (!listed || (json_is_array(listed) && !json_array_size(listed)))
        listed = vl_member(record, kind_name(is_video));
    if (json_is_string(listed) && !json_string_length(listed))
        listed = NULL;
    bool is_frame_list = is_video && names_a_picture(json_string_value(json_array_get(listed, 0)));
    bool is_single = listed && (!json_is_array(listed) || is_frame_list);
    return (vl_media_queue){record, listed, is_video, is_single, is_single ? 1 : json_array_size(listed)};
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
    return vl_media_read(queue->is_single ? queue->listed : json_array_get(queue->listed, next), request,
                         err);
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
