/* A sequence: the tokens of one sample as a template writes them, with their roles and the media's places. */
#pragma once

#include "prep/chat/sequence/framing.h"
#include "prep/chat/sequence/notices.h"
#include "shared/model/config.h"

/* One of the sample's media: all of a conversation's medium, or some frames of a clip. */
typedef struct {
    int32_t source, first_frame;
    vl_medium shape;                /* without pixels */
    int32_t first_token, end_token; /* with the tokens that frame it; truncation keeps all of them or none */
} vl_placed_medium;

/* Tokens whose positions are those of a grid. All others count up on the three axes alike. */
typedef struct {
    int32_t first_token;
    vl_patch_grid size; /* in tokens */
    double time_step;
    bool fractional; /* times are not rounded down */
} vl_token_grid;

/* Set the first two fields, and any of the next three. Zero the rest. The first failure sticks, and later
 * calls do nothing, so that a template can be read straight down. */
typedef struct {
    const vl_tokenizer *tokenizer;
    const vl_framing *framing;
    const vl_phrases *phrases;
    vl_phrases *new_phrases; /* gets every text that is tokenized */
    int64_t limit; /* if not 0, a sample far over this many tokens fails before all its text is tokenized */

    bool trained; /* whether tokens added from now on are labels; change it with vl_sequence_train() */
    vl_tokens ids;
    vl_buffer roles; /* a vl_token_role for each id */
    VL_LIST(vl_placed_medium) media;
    VL_LIST(vl_token_grid) grids;
    int32_t prompt_tokens;
    int32_t kept_tail;   /* tokens at the end that truncation keeps, since an open prompt needs them */
    int32_t length;      /* for grouping by length; 0 means the token count */
    int32_t lost_labels; /* to truncation */
    uint32_t notices;    /* a bit for each vl_notice */
    bool is_over_limit;  /* that is why it failed */

    vl_buffer pending;
    vl_error failure;
} vl_sequence;

/* Text gathers, and is tokenized as one piece at the next break. Every other call here makes a break. */
void vl_sequence_text(vl_sequence *sequence, const char *text, size_t size);
void vl_sequence_words(vl_sequence *sequence, const char *text);
/* Text of the template's own, in which framing tokens count. Only they make a break. */
void vl_sequence_markup(vl_sequence *sequence, const char *text, size_t size);
int32_t vl_sequence_break(vl_sequence *sequence); /* returns the tokens so far */

void vl_sequence_token(vl_sequence *sequence, int32_t id);
void vl_sequence_train(vl_sequence *sequence, bool trained);

/* Between these two come a medium's framing tokens and exactly vl_medium_tokens() tokens from the next two.
 */
void vl_sequence_begin_medium(vl_sequence *sequence, int32_t source, int32_t first_frame, vl_medium shape);
void vl_sequence_end_medium(vl_sequence *sequence);
void vl_sequence_media_tokens(vl_sequence *sequence, int32_t id, int64_t count);
void vl_sequence_grid(vl_sequence *sequence, int32_t id, vl_token_grid grid); /* sets its `first_token` */

/* Takes out the tokens from `first` up to `end`. No medium may have been written yet. */
void vl_sequence_remove(vl_sequence *sequence, int32_t first, int32_t end);

static inline void vl_sequence_notice(vl_sequence *sequence, vl_notice notice)
{
    sequence->notices |= 1U << notice;
}

/* Makes the last break, and returns the first failure. */
vl_status vl_sequence_finish(vl_sequence *sequence, vl_error *err);

int32_t vl_sequence_labels(const vl_sequence *sequence);
/* Cuts to at most `limit` tokens, from the end. A medium that the cut would split goes whole. */
void vl_sequence_truncate(vl_sequence *sequence, int32_t limit);
/* Fills 3 x tokens rotary positions. Text after a grid resumes at the grid's largest position plus one. */
void vl_sequence_positions(const vl_sequence *sequence, float *positions);
void vl_sequence_free(vl_sequence *sequence);
