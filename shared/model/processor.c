#include "shared/model/processor.h"

#include <math.h>
#include <string.h>

const vl_colours vl_clip_colours = {{0.48145466f, 0.4578275f, 0.40821073f},
                                    {0.26862954f, 0.26130258f, 0.27577711f}};
const vl_colours vl_half_colours = {{0.5f, 0.5f, 0.5f}, {0.5f, 0.5f, 0.5f}};

const vl_required_filter vl_bicubic_required = {3, "is not supported: it must be 3, which is bicubic"};

vl_status vl_read_processor_file(const vl_model_documents *documents, bool video, vl_processor_reader *read,
                                 vl_model_config *config, vl_error *err)
{
    vl_document holder;
    const json_t *settings = vl_documents_processor(documents, video, &holder);
    vl_processor_file self = {{settings, "", err}, vl_document_name(holder), &config->processor};
    err->status = VL_OK;
    read(&self, config);
    return err->status == VL_OK ? VL_OK : vl_error_locate(err, "%s", self.file);
}

vl_status vl_unmet_key_refuse(const vl_unmet_key *unmet, vl_error *err)
{
    return unmet->key ? vl_fail(err, VL_FAILED, "%s: %s %s", unmet->file, unmet->key, unmet->cause) : VL_OK;
}

void vl_note_unmet(const vl_processor_file *self, vl_media_aspect aspect, const char *key, const char *cause)
{
    if (key && !self->processor->unmet[aspect].key)
        self->processor->unmet[aspect] = (vl_unmet_key){self->file, key, cause};
}

bool vl_setting_is_on(vl_fields settings, const char *key, bool by_default)
{
    return json_object_get(settings.object, key) ? vl_field_flag(settings, key, false) : by_default;
}

/* Colours */

static void read_colour(vl_fields settings, const char *key, double above, float colour[3])
{
    const json_t *value = vl_field(settings, key);
    for (size_t i = 0; value && i < 3; i++) {
        const json_t *channel = json_array_size(value) == 3 ? json_array_get(value, i) : value;
        if (json_is_number(channel) && json_number_value(channel) > above && json_number_value(channel) < 1e6)
            colour[i] = (float)json_number_value(channel);
        else
            vl_field_fault(settings, key, "must be three numbers above %g", above);
    }
}

static vl_colours read_colours(vl_fields settings, const vl_colours *fallback)
{
    vl_colours found = *fallback;
    read_colour(settings, "image_mean", -1, found.mean);
    read_colour(settings, "image_std", 1e-6, found.deviation);
    return vl_setting_is_on(settings, "do_normalize", true) ? found : (vl_colours){{0, 0, 0}, {1, 1, 1}};
}

static const char rescaling_cause[] = "is not supported: levels must be rescaled, and by 1/255";

/* The key that asks for another scale, or NULL. */
static const char *other_rescaling(vl_fields settings)
{
    if (!vl_setting_is_on(settings, "do_rescale", true))
        return "do_rescale";
    double factor = vl_field_number(settings, "rescale_factor", 1 / 255.0);
    return fabs(factor * 255 - 1) > 1e-6 ? "rescale_factor" : NULL;
}

static bool same_colour(const float first[3], const float second[3])
{
    for (int i = 0; i < 3; i++)
        if (fabsf(first[i] - second[i]) > 1e-6f)
            return false;
    return true;
}

void vl_read_image_colours(const vl_processor_file *self, const vl_colours *fallback)
{
    vl_colours found = read_colours(self->fields, fallback);
    memcpy(self->processor->mean, found.mean, sizeof found.mean);
    memcpy(self->processor->deviation, found.deviation, sizeof found.deviation);
    if (other_rescaling(self->fields))
        vl_field_fault(self->fields, other_rescaling(self->fields), rescaling_cause);
}

void vl_compare_video_colours(const vl_processor_file *self, const vl_colours *fallback)
{
    vl_colours video = read_colours(self->fields, fallback);
    const char *key = !same_colour(video.mean, self->processor->mean)             ? "image_mean"
                      : !same_colour(video.deviation, self->processor->deviation) ? "image_std"
                                                                                  : NULL;
    if (key && !vl_setting_is_on(self->fields, "do_normalize", true))
        key = "do_normalize";
    vl_note_unmet(self, VL_VIDEO_COLOURS, key,
                  "normalises video otherwise than pictures, which is not supported");
    vl_note_unmet(self, VL_VIDEO_COLOURS, other_rescaling(self->fields), rescaling_cause);
}

json_t *vl_colour_document(const float colour[3])
{
    return json_pack("[fff]", colour[0], colour[1], colour[2]);
}

/* Sizes */

void vl_check_repeated_size(vl_fields settings, const char *key, int32_t expected)
{
    int32_t size = vl_field_size(settings, key, expected, INT32_MAX);
    if (size != expected)
        vl_field_fault(settings, key, "is %d, but config.json has %d", size, expected);
}

bool vl_has_filter(vl_fields settings, const vl_required_filter *filter)
{
    return vl_field_integer(settings, "resample", filter->number, 0, 5) == filter->number;
}

void vl_require_filter(vl_fields settings, const vl_required_filter *filter)
{
    if (!vl_has_filter(settings, filter))
        vl_field_fault(settings, "resample", "%s", filter->cause);
}

json_t *vl_rate_document(double fps)
{
    return fps <= INT32_MAX && fps == floor(fps) ? json_integer((json_int_t)fps) : json_real(fps);
}

void vl_set_fixed_limits(vl_model_config *config)
{
    int64_t area = (int64_t)config->tower.image_size * config->tower.image_size;
    config->processor.image = config->processor.video =
        (vl_pixel_limits){area, area, vl_document_name(VL_CONFIG_FILE)};
}
