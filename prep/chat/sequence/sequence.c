#include "prep/chat/sequence/sequence.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

/* Far above any --model_max_length. It bounds the memory that a single record can ask for. */
enum { MAX_TOKENS = 1 << 24 };

static bool has_room(vl_sequence *sequence, int64_t count)
{
    if (sequence->failure.status == VL_OK && (int64_t)sequence->ids.count + count > MAX_TOKENS)
        vl_error_set(&sequence->failure, VL_BAD_DATA, "the sample has over %d tokens", MAX_TOKENS);
    return sequence->failure.status == VL_OK;
}

static vl_token_role text_role(const vl_sequence *sequence)
{
    return sequence->trained ? VL_TOKEN_LABEL : VL_TOKEN_TEXT;
}

static void give_new_ids_a_role(vl_sequence *sequence, vl_token_role role)
{
    size_t count = sequence->ids.count - sequence->roles.size;
    memset(vl_buffer_extend(&sequence->roles, count), (int)role, count);
}

void vl_sequence_text(vl_sequence *sequence, const char *text, size_t size)
{
    vl_buffer_append(&sequence->pending, text, size);
}

void vl_sequence_words(vl_sequence *sequence, const char *text)
{
    vl_buffer_append_text(&sequence->pending, text);
}

void vl_sequence_markup(vl_sequence *sequence, const char *text, size_t size)
{
    for (const char *end = text + size; text < end;) {
        vl_framing_match match = vl_framing_search(sequence->framing, text, (size_t)(end - text));
        vl_sequence_text(sequence, text, match.at);
        if (match.size)
            vl_sequence_token(sequence, match.id);
        text += match.at + match.size;
    }
}

static void encode(vl_sequence *sequence, const char *text, size_t size, vl_tokens *ids)
{
    const vl_tokens *framing = &sequence->framing->ids;
    vl_honoured honoured = {.except = framing->items, .except_count = framing->count};
    vl_tokenizer_encode(sequence->tokenizer, text, size, honoured, ids, &sequence->failure);
}

/* A long text is first counted piece by piece, and only until it is clearly too long. The margin covers what
 * the cuts add, and leaves a sample that is just over the limit its exact count. */
static bool is_hopeless(vl_sequence *sequence)
{
    enum { PIECE_BYTES = 64 * VL_KIB, MARGIN = 1 << 16 };
    const vl_buffer *text = &sequence->pending;
    size_t tokens = sequence->ids.count, most = (size_t)sequence->limit + MARGIN;
    if (!sequence->limit || tokens + text->size <= most)
        return false;
    vl_tokens piece = {0};
    for (size_t at = 0, size = 1; size && at + PIECE_BYTES < text->size && tokens <= most; at += size) {
        size = vl_utf8_prefix(text->data + at, PIECE_BYTES);
        piece.count = 0;
        encode(sequence, text->data + at, size, &piece);
        tokens += piece.count;
    }
    free(piece.items);
    sequence->is_over_limit = tokens > most;
    if (sequence->is_over_limit)
        vl_error_set(&sequence->failure, VL_BAD_DATA,
                     "more than %zu tokens is over --model_max_length %" PRId64, most, sequence->limit);
    return sequence->is_over_limit;
}

static void encode_pending(vl_sequence *sequence)
{
    vl_tokens *ids = &sequence->ids;
    size_t first = ids->count;
    if (vl_phrases_encode(sequence->phrases, &sequence->pending, ids))
        return;
    encode(sequence, sequence->pending.data, sequence->pending.size, ids);
    if (sequence->new_phrases && ids->count > first)
        vl_phrases_add(sequence->new_phrases, &sequence->pending, ids->items + first, ids->count - first);
}

int32_t vl_sequence_break(vl_sequence *sequence)
{
    if (sequence->pending.size && has_room(sequence, 0) && !is_hopeless(sequence)) {
        encode_pending(sequence);
        give_new_ids_a_role(sequence, text_role(sequence));
    }
    vl_buffer_truncate(&sequence->pending, 0);
    return (int32_t)sequence->ids.count;
}

static void repeat(vl_sequence *sequence, int32_t id, int64_t count, vl_token_role role)
{
    vl_sequence_break(sequence);
    if (!has_room(sequence, count))
        return;
    vl_tokens *ids = &sequence->ids;
    ids->items = vl_grow(ids->items, &ids->capacity, ids->count + (size_t)count, sizeof *ids->items);
    for (int64_t i = 0; i < count; i++)
        ids->items[ids->count++] = id;
    give_new_ids_a_role(sequence, role);
}

void vl_sequence_token(vl_sequence *sequence, int32_t id)
{
    repeat(sequence, id, 1, text_role(sequence));
}

void vl_sequence_train(vl_sequence *sequence, bool trained)
{
    vl_sequence_break(sequence);
    sequence->trained = trained;
}

void vl_sequence_begin_medium(vl_sequence *sequence, int32_t source, int32_t first_frame, vl_medium shape)
{
    int32_t first_token = vl_sequence_break(sequence);
    VL_PUSH(&sequence->media, (vl_placed_medium){source, first_frame, shape, first_token});
}

void vl_sequence_end_medium(vl_sequence *sequence)
{
    sequence->media.items[sequence->media.count - 1].end_token = vl_sequence_break(sequence);
}

void vl_sequence_media_tokens(vl_sequence *sequence, int32_t id, int64_t count)
{
    repeat(sequence, id, count, VL_TOKEN_MEDIA);
}

void vl_sequence_grid(vl_sequence *sequence, int32_t id, vl_token_grid grid)
{
    grid.first_token = vl_sequence_break(sequence);
    VL_PUSH(&sequence->grids, grid);
    vl_sequence_media_tokens(sequence, id, (int64_t)grid.size.time * grid.size.rows * grid.size.columns);
}

static void remove_tokens(vl_sequence *sequence, int32_t first, int32_t end)
{
    size_t tail = sequence->ids.count - (size_t)end;
    memmove(sequence->ids.items + first, sequence->ids.items + end, tail * sizeof(int32_t));
    memmove(sequence->roles.data + first, sequence->roles.data + end, tail);
    sequence->ids.count = (size_t)first + tail;
    vl_buffer_truncate(&sequence->roles, sequence->ids.count);
}

void vl_sequence_remove(vl_sequence *sequence, int32_t first, int32_t end)
{
    VL_ASSERT(!sequence->media.count && first <= end && end <= vl_sequence_break(sequence));
    remove_tokens(sequence, first, end);
}

vl_status vl_sequence_finish(vl_sequence *sequence, vl_error *err)
{
    vl_sequence_break(sequence);
    if (!has_room(sequence, 0)) {
        *err = sequence->failure;
        return err->status;
    }
    if (sequence->roles.size && sequence->roles.data[0] == VL_TOKEN_LABEL)
        sequence->roles.data[0] = VL_TOKEN_TEXT; /* nothing comes before it to predict it */
    return VL_OK;
}

int32_t vl_sequence_labels(const vl_sequence *sequence)
{
    int32_t labels = 0;
    for (size_t i = 0; i < sequence->roles.size; i++)
        labels += sequence->roles.data[i] == VL_TOKEN_LABEL;
    return labels;
}

void vl_sequence_truncate(vl_sequence *sequence, int32_t limit)
{
    int32_t count = (int32_t)sequence->ids.count, labels = vl_sequence_labels(sequence);
    if (count <= limit)
        return;
    int32_t tail = VL_MIN(sequence->kept_tail, limit), cut = limit - tail;
    while (sequence->media.count && sequence->media.items[sequence->media.count - 1].end_token > cut) {
        sequence->media.count--;
        cut = VL_MIN(cut, sequence->media.items[sequence->media.count].first_token);
    }
    while (sequence->grids.count && sequence->grids.items[sequence->grids.count - 1].first_token >= cut)
        sequence->grids.count--;

    remove_tokens(sequence, cut, count - tail);
    sequence->lost_labels = labels - vl_sequence_labels(sequence);
    sequence->prompt_tokens = VL_MIN(sequence->prompt_tokens, cut + tail);
}

/* A cursor over the three rows of positions. */
typedef struct {
    float *positions;
    int64_t tokens, token;
    double next; /* the position of the next text token */
} placing;

static void place(placing *at, double time, double row, double column)
{
    at->positions[at->token] = (float)time;
    at->positions[at->tokens + at->token] = (float)row;
    at->positions[2 * at->tokens + at->token] = (float)column;
    at->token++;
}

static void place_text(placing *at, int64_t end_token)
{
    for (; at->token < end_token; at->next++)
        place(at, at->next, at->next, at->next);
}

static void place_grid(placing *at, const vl_token_grid *grid)
{
    /* A product such as 3 x (2 / 3) x 2 must not fall short of its whole value by rounding. */
    static const double slack = 1e-7;
    double time = 0;
    for (int32_t k = 0; k < grid->size.time; k++) {
        time = grid->fractional ? k * grid->time_step : floor(k * grid->time_step + slack);
        for (int32_t row = 0; row < grid->size.rows; row++)
            for (int32_t column = 0; column < grid->size.columns; column++)
                place(at, at->next + time, at->next + row, at->next + column);
    }
    at->next += fmax(time + 1, VL_MAX(grid->size.rows, grid->size.columns));
}

void vl_sequence_positions(const vl_sequence *sequence, float *positions)
{
    placing at = {positions, (int64_t)sequence->ids.count};
    for (size_t i = 0; i < sequence->grids.count; i++) {
        place_text(&at, sequence->grids.items[i].first_token);
        place_grid(&at, &sequence->grids.items[i]);
    }
    place_text(&at, at.tokens);
}

void vl_sequence_free(vl_sequence *sequence)
{
    free(sequence->ids.items);
    free(sequence->media.items);
    free(sequence->grids.items);
    vl_buffer_free(&sequence->roles);
    vl_buffer_free(&sequence->pending);
}
