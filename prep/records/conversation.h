/* A conversation: what every format's reader makes of a record, and what every template starts from. */
#pragma once

#include "prep/video/video.h"

#include <jansson.h>

/* A picture or clip as the record asks for it. A number that the record leaves to the flags is 0. */
typedef struct {
    bool is_video, is_frame_list;
    vl_sources references; /* as written: one, or one for each frame of a list */
    vl_video_rule wishes;  /* a picture uses min_pixels, max_pixels and resized */
} vl_media_request;

/* Text, or a medium. */
typedef struct {
    const char *text; /* NULL for a medium; may hold NULs, and need not end in one */
    size_t size;
    int32_t medium; /* its place in the conversation's media */
} vl_part;

typedef enum { VL_SYSTEM, VL_USER, VL_ASSISTANT, VL_TOOL } vl_role;

typedef struct {
    vl_role role;
    VL_LIST(vl_part) parts;
    /* Of tools, or NULL: an array of {"id", "type": "function", "function": {"name", "arguments"}}. The id
     * may be absent, and the arguments are an object or its text, as in the record. The turn owns it. */
    json_t *calls;
    json_t *reasoning; /* an answer's, as a string; or NULL */
    bool untrained;    /* an answer that is only context */
    json_t *message;   /* as in the record, for keys that only one template reads; may be NULL */
} vl_turn;

typedef VL_LIST(vl_turn) vl_turns;

/* Owns its lists and its record. The parts' text lies in the record, in `held` or in `texts`. Start from {0}.
 */
typedef struct {
    json_t *record;
    vl_turns turns;
    /* In a preference pair, the turns from `prompt_turns` on are the chosen answer, and these stand for them
     * in the other. */
    vl_turns rejected;
    size_t prompt_turns;
    VL_LIST(vl_media_request) media;
    json_t *tools; /* an array of their declarations, or NULL */
    vl_strings texts;
    json_t *held;                 /* an array of what a reader has made of the record */
    json_t *id, *label, *objects; /* within the record, or NULL */
    json_t *references;           /* an array of all answers that count as right, or NULL */
    vl_strings unused;            /* the names of the fields that the reader passed over */
    bool is_verbatim;     /* the text is a whole transcript, to which a template adds no line or opening */
    const char *left_out; /* a constant: why the format leaves out a record that is not bad */
} vl_conversation;

/* What these two return is valid until the next of its kind is added. */
vl_turn *vl_conversation_add_turn(vl_conversation *conversation, vl_role role);
/* Adds a medium with no reference yet, and a part for it to the last turn. */
vl_media_request *vl_conversation_add_medium(vl_conversation *conversation, bool is_video);

/* These two add a part to the last turn, unless the text is empty. The first borrows it. */
void vl_conversation_add_text(vl_conversation *conversation, const char *text, size_t size);
void vl_conversation_take_text(vl_conversation *conversation, char *text);

/* Takes the value, to release it with the conversation, and returns it. */
json_t *vl_conversation_hold(vl_conversation *conversation, json_t *value);

/* A new object of the record's fields, but for its chat and its media. */
json_t *vl_conversation_fields(const vl_conversation *conversation);

void vl_conversation_free(vl_conversation *conversation);
