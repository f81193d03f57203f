/* The media of Idefics3 and SmolVLM. Each tile stands after a mark of its place, and the whole picture comes
 * last. A clip is a sentence about it, and then each frame as a picture after its time. */
#include "prep/chat/media/forms.h"

#include <stdio.h>
#include <string.h>

static const char *const framing[] = {"<fake_token_around_image>", "<image>", NULL};
enum { AROUND_IMAGE, IMAGE };

/* SmolVLM's tokenizer has these. Idefics3's spells them out, as both do with a seventh row or column. */
#define WHOLE_MARK "<global-img>"
#define ROW_MARKS(row)                                                                              \
    "<row_" #row "_col_1>", "<row_" #row "_col_2>", "<row_" #row "_col_3>", "<row_" #row "_col_4>", \
        "<row_" #row "_col_5>", "<row_" #row "_col_6>"
static const char *const marks[] = {WHOLE_MARK,   ROW_MARKS(1), ROW_MARKS(2), ROW_MARKS(3),
                                    ROW_MARKS(4), ROW_MARKS(5), ROW_MARKS(6), NULL};

static void write_tile(const vl_writing *writing, vl_sequence *sequence, const char *mark)
{
    vl_sequence_token(sequence, writing->media_framing[AROUND_IMAGE]);
    vl_sequence_markup(sequence, mark, strlen(mark));
    vl_sequence_media_tokens(sequence, writing->media_framing[IMAGE], writing->config->tower.frame_tokens);
}

static void write_whole(const vl_writing *writing, vl_sequence *sequence)
{
    write_tile(writing, sequence, WHOLE_MARK);
    vl_sequence_token(sequence, writing->media_framing[AROUND_IMAGE]);
}

static void write_tiles(const vl_writing *writing, vl_sequence *sequence, const vl_fitted_medium *picture)
{
    for (int32_t row = 0; row < picture->size.height / picture->shape.height; row++) {
        for (int32_t column = 0; column < picture->size.width / picture->shape.width; column++) {
            char mark[64];
            snprintf(mark, sizeof mark, "<row_%d_col_%d>", row + 1, column + 1);
            write_tile(writing, sequence, mark);
        }
        vl_sequence_words(sequence, "\n");
    }
    vl_sequence_words(sequence, "\n");
}

static void write_picture(const vl_writing *writing, vl_sequence *sequence, int32_t source)
{
    const vl_fitted_medium *picture = &writing->media[source];
    vl_sequence_begin_medium(sequence, source, 0, picture->shape);
    if (picture->shape.frames > 1)
        write_tiles(writing, sequence, picture);
    write_whole(writing, sequence);
    vl_sequence_end_medium(sequence);
}

/* As num2words spells it: "one thousand, two hundred and thirty-four". */
static void spell(vl_buffer *text, int32_t number)
{
    static const char *const small[] = {"zero",    "one",     "two",       "three",    "four",
                                        "five",    "six",     "seven",     "eight",    "nine",
                                        "ten",     "eleven",  "twelve",    "thirteen", "fourteen",
                                        "fifteen", "sixteen", "seventeen", "eighteen", "nineteen"};
    static const char *const tens[] = {"twenty", "thirty",  "forty",  "fifty",
                                       "sixty",  "seventy", "eighty", "ninety"};
    if (number < 20) {
        vl_buffer_append_text(text, small[number]);
    } else if (number < 100) {
        vl_buffer_append_text(text, tens[number / 10 - 2]);
        if (number % 10)
            vl_buffer_printf(text, "-%s", small[number % 10]);
    } else {
        int32_t unit = number < 1000 ? 100 : 1000, rest = number % unit;
        spell(text, number / unit);
        vl_buffer_append_text(text, unit == 100 ? " hundred" : " thousand");
        if (rest) {
            vl_buffer_append_text(text, rest < 100 ? " and " : ", ");
            spell(text, rest);
        }
    }
}

/* The words are those that SmolVLM2 was trained with, and the length is as Python prints a timedelta. */
static void introduce(vl_sequence *sequence, const vl_fitted_medium *video)
{
    enum { MINUTE = 60, HOUR = 60 * MINUTE, DAY = 24 * HOUR };
    long long length = (long long)video->source_seconds, days = length / DAY;
    vl_buffer text = {0};
    vl_buffer_append_text(&text, "You are provided the following series of ");
    spell(&text, video->shape.frames);
    vl_buffer_append_text(&text, " frames from a ");
    if (days)
        vl_buffer_printf(&text, "%lld day%s, ", days, days == 1 ? "" : "s");
    vl_buffer_printf(&text, "%lld:%02lld:%02lld [H:MM:SS] video.\n", length % DAY / HOUR,
                     length % HOUR / MINUTE, length % MINUTE);
    vl_sequence_words(sequence, text.data);
    vl_buffer_free(&text);
}

/* The words at either end join the text around them, so the medium itself lies within them. */
static void write_video(const vl_writing *writing, vl_sequence *sequence, int32_t source)
{
    const vl_fitted_medium *video = &writing->media[source];
    introduce(sequence, video);
    for (int32_t frame = 0; frame < video->shape.frames; frame++) {
        long long seconds = (long long)video->seconds[frame];
        char stamp[64];
        snprintf(stamp, sizeof stamp, "\nFrame from %02lld:%02lld:", seconds / 60, seconds % 60);
        vl_sequence_words(sequence, stamp);
        if (frame == 0)
            vl_sequence_begin_medium(sequence, source, 0, video->shape);
        write_whole(writing, sequence);
    }
    vl_sequence_end_medium(sequence);
    vl_sequence_words(sequence, "\n\n");
}

static void write_medium(const vl_writing *writing, vl_sequence *sequence, int32_t source)
{
    if (writing->media[source].shape.is_video)
        write_video(writing, sequence, source);
    else
        write_picture(writing, sequence, source);
}

const vl_media_form vl_tile_media = {
    .name = "tiles",
    .image_placeholder = "<image>",
    .video_placeholder = "<video>",
    .video_is_text = true,
    .write = write_medium,
    .framing = framing,
    .optional_framing = marks,
};
