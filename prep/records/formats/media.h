/* The ways in which records name their pictures and clips, for any format to use. */
#pragma once

#include "prep/records/conversation.h"
#include "prep/records/fields.h"

/* The media that a record lists beside its text, in the order in which marks take them. */
typedef struct {
    json_t *record, *listed; /* the latter is a list, a single medium, or NULL */
    bool is_video, is_single;
    size_t count, marks;
    const char *name; /* of the field */
} vl_media_queue;

/* Of "images" or "image"; or of "videos" or "video", where a list of pictures is one video. */
vl_media_queue vl_media_queue_of(json_t *record, bool is_video);
/* Counts a mark, and adds the next medium, if there is one, to the last turn. `part` may hold sizes. */
vl_status vl_media_queue_take(vl_media_queue *queue, json_t *part, vl_conversation *conversation,
                              vl_error *err);
/* Whether the next medium may be the one that a part names. Bytes may be any. */
bool vl_media_queue_may_hold(const vl_media_queue *queue, json_t *reference);
/* Fails, with both counts, unless every medium had exactly one mark. */
vl_status vl_media_queue_finish(const vl_media_queue *queue, vl_error *err);

/* Adds text to the last turn, with the next medium in place of each <image> and <video>.
 * `videos` is NULL for a format without them. */
vl_status vl_add_marked_text(const char *text, size_t size, vl_media_queue *images, vl_media_queue *videos,
                             vl_conversation *conversation, vl_error *err);

/* The reference, or list of frames, in an object such as {"type": "image", "image": "a.jpg"}; or NULL. */
json_t *vl_media_reference(json_t *object, bool is_video);
/* Whether a field seems to hold a medium, or a list of them. */
bool vl_looks_like_media(json_t *value);
/* Fills the request from a reference, a list of frames, or an object with one of those, sizes and times. */
vl_status vl_media_read(json_t *value, vl_media_request *request, vl_error *err);
