/* `predict --image FILE --prompt TEXT`: one question becomes a data file in a temporary folder, and its
 * answer is printed as it grows. */
#pragma once

#include "train/inference/answers.h"

static inline bool vl_asks_question(const vl_command_options *options)
{
    return options->prompt || options->image.count || options->video.count;
}

/* Makes that file the only data. The caller removes and frees `folder`, if it is set. */
vl_status vl_question_write(vl_settings *settings, char **folder, vl_error *err);

/* Prints what a JSON string has beyond the `printed` bytes. Until the text is whole, the end of it is held
 * back if that may be a part of a character. */
void vl_question_print(const json_t *text, bool is_whole, size_t *printed);
