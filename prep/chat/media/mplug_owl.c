/* mPLUG-Owl's pictures: a run of one token, with nothing around it. */
#include "prep/chat/media/forms.h"

static void write_image(const vl_writing *writing, vl_sequence *sequence, int32_t source)
{
    const vl_medium *shape = &writing->media[source].shape;
    vl_sequence_begin_medium(sequence, source, 0, *shape);
    vl_sequence_media_tokens(sequence, writing->media_framing[0], vl_medium_tokens(writing->config, shape));
    vl_sequence_end_medium(sequence);
}

const vl_media_form vl_mplug_owl_media = {
    .name = "mplug-owl",
    .image_placeholder = "<image>",
    .write = write_image,
    .framing = (const char *const[]){"<unk>", NULL},
};
