/* From a draft to a sample: the pixels. */
#include "prep/image/source.h"
#include "prep/samples/draft.h"
#include "prep/samples/pair.h"

#include <stdlib.h>

static void augment(const vl_sizing *sizing, const vl_augment_rule *rule, vl_image *image, vl_extent size,
                    uint64_t key)
{
    vl_box box = vl_augment_crop(rule, image->size, key);
    vl_image_crop_resize(image, box, sizing->rule->shapes_crops ? box.size : size, VL_FILTER_BICUBIC);
    if (sizing->rule->shapes_crops)
        sizing->rule->shape_image(sizing, image, size);
    vl_image_augment(image, rule, key);
}

static vl_status decode_image(const vl_sizing *sizing, const vl_medium_origin *origin,
                              const vl_fitted_medium *fitted, const uint64_t *key, uint8_t **pixels,
                              vl_error *err)
{
    vl_image image;
    vl_extent size = fitted->size;
    bool is_random = key && sizing->is_random, is_plain = !is_random && !sizing->rule->shape_image;
    VL_TRY(vl_image_decode(vl_source_loaded(origin->sources.items[0], &origin->file), &sizing->reading,
                           is_plain ? &size : NULL, &image, err));
    if (is_random)
        augment(sizing, &origin->augmenting, &image, size, *key);
    else if (!is_plain)
        sizing->rule->shape_image(sizing, &image, size);
    VL_ASSERT(vl_extent_equal(image.size, size));
    *pixels = image.pixels;
    if (fitted->shape.frames > 1) {
        *pixels = vl_pixels_allocate((size_t)vl_medium_bytes(&fitted->shape));
        sizing->rule->cut_tiles(sizing, &image, *pixels);
        free(image.pixels);
    }
    return VL_OK;
}

static vl_status decode(const vl_sizing *sizing, const vl_draft *draft, int32_t source, uint8_t **pixels,
                        vl_error *err)
{
    const vl_media_request *request = &draft->conversation.media.items[source];
    const vl_medium_origin *origin = &draft->origins[source];
    const vl_fitted_medium *fitted = &draft->media[source];
    if (request->is_frame_list)
        return vl_frame_list_decode(&origin->sources, &sizing->reading, &fitted->clip, pixels, err);
    if (request->is_video)
        return vl_video_decode(origin->sources.items[0], sizing->reading.allow_http, &origin->timeline,
                               &fitted->clip, pixels, err);
    uint64_t key = vl_draft_key_of(draft, source);
    return decode_image(sizing, origin, fitted, draft->is_augmented ? &key : NULL, pixels, err);
}

/* A clip that the template cut into pieces is decoded once for all of them. */
static vl_status fill_media(const vl_sizing *sizing, const vl_draft *draft, vl_sample *sample, vl_error *err)
{
    uint8_t *decoded = NULL;
    for (int32_t i = 0; i < sample->media_count; i++) {
        const vl_placed_medium *placed = &draft->sequence.media.items[i];
        if (!decoded || placed->source != placed[-1].source) {
            free(decoded);
            VL_TRY(decode(sizing, draft, placed->source, &decoded, err));
        }
        vl_medium *medium = &sample->media[i];
        *medium = placed->shape;
        if (medium->frames == draft->media[placed->source].shape.frames) {
            medium->pixels = decoded;
            decoded = NULL;
        } else {
            size_t frame_bytes = vl_extent_bytes((vl_extent){medium->height, medium->width});
            medium->pixels = vl_duplicate(decoded + (size_t)placed->first_frame * frame_bytes,
                                          (size_t)vl_medium_bytes(medium));
        }
    }
    free(decoded);
    return VL_OK;
}

vl_status vl_draft_finish(const vl_processor *processor, const vl_draft *draft, vl_sample *sample,
                          vl_error *err)
{
    VL_ASSERT(draft->will_be_finished);
    const vl_sequence *sequence = &draft->sequence;
    vl_sample decoded = {.media_count = (int32_t)sequence->media.count,
                         .media = vl_allocate(sequence->media.count, sizeof(vl_medium))};
    vl_status status = fill_media(&processor->sizing, draft, &decoded, err);
    if (status != VL_OK) {
        vl_sample_free(&decoded);
        return status;
    }
    size_t tokens = sequence->ids.count;
    sample->media_count = decoded.media_count;
    sample->media = decoded.media;
    sample->tokens = (int32_t)tokens;
    sample->prompt_tokens = sequence->prompt_tokens;
    sample->ids = vl_duplicate(sequence->ids.items, tokens * sizeof *sample->ids);
    sample->roles = vl_duplicate(sequence->roles.data, tokens);
    sample->positions = vl_allocate_raw(3 * tokens, sizeof *sample->positions);
    vl_sequence_positions(sequence, sample->positions);
    if (draft->rejected_tokens)
        vl_pair_mark_answers(sample, draft->rejected_tokens);
    return VL_OK;
}
