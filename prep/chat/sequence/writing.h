/* What a template and a media form write a sample from. */
#pragma once

#include "prep/chat/sequence/sequence.h"
#include "prep/records/conversation.h"
#include "shared/data/task.h"
#include "shared/options/groups/data.h"

/* A conversation's medium once its size is known. */
typedef struct {
    vl_medium shape;  /* without pixels */
    vl_extent source; /* upright, before any resize */
    vl_extent size;   /* of the whole picture or a frame after it; `shape` has a tile's, if there are tiles */
    vl_clip clip;     /* video only, as are the next */
    double *seconds;  /* when each frame is shown, from the start of its file */
    double source_seconds; /* the length of that file; in a list of frames, the time of the last */
} vl_fitted_medium;

typedef struct vl_template vl_template;
typedef struct vl_media_form vl_media_form;

typedef struct {
    const vl_template *template;
    const vl_media_form *media_form;
    const vl_data_options *options;
    const vl_model_config *config;
    const int32_t *framing, *media_framing; /* the ids of the template's and the form's, in their order */
    const vl_conversation *conversation;
    const vl_fitted_medium *media;
} vl_writing;

/* If not, the sequence ends in an open prompt, in place of any last answer. */
static inline bool vl_writes_answers(const vl_writing *writing)
{
    return vl_tasks[writing->options->task].learns_answers;
}

/* A last answer that is not learned is left out, since it would give the target away. */
static inline size_t vl_written_turns(const vl_writing *writing)
{
    size_t count = writing->conversation->turns.count;
    return count - (!vl_writes_answers(writing) && count &&
                    writing->conversation->turns.items[count - 1].role == VL_ASSISTANT);
}

/* The conversation must have a turn. */
static inline bool vl_ends_in_prompt(const vl_writing *writing)
{
    const vl_turn *last = &writing->conversation->turns.items[writing->conversation->turns.count - 1];
    return !vl_writes_answers(writing) ||
           (vl_answers_are_optional(writing->options) && last->role != VL_ASSISTANT);
}

/* A media form: the tokens that stand for a picture or a clip, wherever a template puts it. To add one, write
 * its file in media/ and list it in media/forms.c. */
struct vl_media_form {
    const char *name;
    /* What a Jinja template prints for a picture, and for a clip. NULL where no template can place one. */
    const char *image_placeholder, *video_placeholder;
    /* The published templates print nothing for a video part, and transformers puts its placeholder in. */
    bool video_is_text;
    /* Writes all that replaces the placeholder of one of the conversation's media. Called from any thread. */
    void (*write)(const vl_writing *writing, vl_sequence *sequence, int32_t medium);
    /* Both lists end in NULL. The tokenizer must have the first's tokens. Those of the second, which may be
     * left out, frame media if it has them; vl_sequence_markup() writes them either way. */
    const char *const *framing, *const *optional_framing;
};
