#include "shared/model/carried.h"

#include "shared/base/log.h"
#include "shared/model/folder.h"
#include "shared/options/catalog.h"
#include "shared/text/json_text.h"

#include <stdlib.h>
#include <string.h>

#define CARRIED_KEY "vltune_flags"

/* Flags that decide one thing together. If any is set, the model's values for all of them are passed over. */
typedef struct {
    bool for_video;
    vl_option_id options[6]; /* ends with 0, which is no data option */
    vl_option_id unless[3];  /* options that also have them passed over */
} flag_set;

static const flag_set carried[] = {
    {false,
     {VL_OPTION(data.chat_template_kwargs)},
     {VL_OPTION(data.template), VL_OPTION(data.chat_template)}},
    {false, {VL_OPTION(data.image_resized_width), VL_OPTION(data.image_resized_height)}},
    {true, {VL_OPTION(data.fps), VL_OPTION(data.nframes)}},
    {true, {VL_OPTION(data.min_frames)}},
    {true, {VL_OPTION(data.max_frames)}},
    {true,
     {VL_OPTION(data.video_min_pixels), VL_OPTION(data.video_max_pixels), VL_OPTION(data.video_total_pixels),
      VL_OPTION(data.video_resized_width), VL_OPTION(data.video_resized_height)}},
};

/* The data may have been prepared elsewhere, so its fingerprint is what tells its flags. */
static const char *text_in_force(const vl_summary *summary, vl_option_id option)
{
    return vl_fingerprint_get(&summary->fingerprint, vl_option_name(option));
}

static double number_in_force(const vl_summary *summary, vl_option_id option)
{
    const char *text = text_in_force(summary, option);
    return text ? strtod(text, NULL) : 0;
}

vl_media_settings vl_media_settings_of(const vl_summary *summary, const vl_model_config *config)
{
    const char *rule = text_in_force(summary, VL_OPTION(data.pixel_rule));
    return (vl_media_settings){
        .min_pixels = summary->image_pixels.min,
        .max_pixels = summary->image_pixels.max,
        .video_min_pixels = summary->video_pixels.min,
        .video_max_pixels = summary->video_pixels.max,
        .tiling = summary->tiling,
        .has_videos = summary->has_videos,
        .video = {.fps = number_in_force(summary, VL_OPTION(data.fps)),
                  .nframes = (int64_t)number_in_force(summary, VL_OPTION(data.nframes)),
                  .min_frames = (int64_t)number_in_force(summary, VL_OPTION(data.min_frames)),
                  .max_frames = (int64_t)number_in_force(summary, VL_OPTION(data.max_frames)),
                  .min_pixels = (int64_t)number_in_force(summary, VL_OPTION(data.video_min_pixels)),
                  .max_pixels = (int64_t)number_in_force(summary, VL_OPTION(data.video_max_pixels)),
                  .total_pixels = (int64_t)number_in_force(summary, VL_OPTION(data.video_total_pixels)),
                  .by_script = rule && strcmp(rule, config->family->pixel_rule) != 0},
        .largest_tokens = VL_MAX(summary->splits[VL_TRAIN_SPLIT].largest.tokens,
                                 summary->splits[VL_EVAL_SPLIT].largest.tokens),
    };
}

static void write_flag(const vl_summary *summary, vl_option_id option, json_t *flags)
{
    const vl_option *row = vl_catalog_of(option).row;
    const char *text = text_in_force(summary, option);
    json_object_del(flags, row->name);
    /* A family with tiles reads these two back from transformers' own keys. */
    bool has_key = summary->tiling.longest_edge &&
                   (option == VL_OPTION(data.fps) || option == VL_OPTION(data.max_frames));
    if (text && !has_key && (!row->fallback || strtod(text, NULL) != strtod(row->fallback, NULL)))
        json_object_set_new(flags, row->name, json_loads(text, JSON_DECODE_ANY, NULL));
}

void vl_carried_flags_write(const vl_summary *summary, vl_model_documents *documents)
{
    json_t *settings = vl_documents_processor(documents, false, NULL), *flags = json_object();
    json_object_update(flags, json_object_get(settings, CARRIED_KEY));
    for (const flag_set *set = carried; set < carried + VL_COUNT(carried); set++)
        for (const vl_option_id *option = set->options; *option && (summary->has_videos || !set->for_video);
             option++)
            write_flag(summary, *option, flags);
    json_object_del(settings, CARRIED_KEY);
    if (json_object_size(flags))
        json_object_set(settings, CARRIED_KEY, flags);
    json_decref(flags);
}

static bool any_is_set(const vl_settings *settings, const vl_option_id *options)
{
    while (*options && vl_settings_origin(settings, *options) == VL_UNSET)
        options++;
    return *options;
}

static vl_status presume_set(vl_settings *settings, const flag_set *set, const json_t *flags,
                             vl_buffer *taken, vl_error *err)
{
    if (any_is_set(settings, set->options) || any_is_set(settings, set->unless))
        return VL_OK;
    vl_status status = VL_OK;
    for (const vl_option_id *option = set->options; *option && status == VL_OK; option++) {
        const char *name = vl_option_name(*option);
        json_t *value = json_object_get(flags, name);
        if (!value)
            continue;
        vl_buffer text = {0};
        vl_json_append(&text, value);
        vl_buffer_printf(taken, " --%s %s", name, text.data);
        status = vl_settings_presume(settings, name, text.data, err);
        vl_buffer_free(&text);
    }
    return status;
}

static vl_status presume_from(const vl_model_documents *documents, vl_settings *settings, vl_error *err)
{
    vl_document holder;
    const json_t *flags = json_object_get(vl_documents_processor(documents, false, &holder), CARRIED_KEY);
    vl_buffer taken = {0};
    vl_status status = VL_OK;
    for (size_t i = 0; i < VL_COUNT(carried) && status == VL_OK; i++)
        status = presume_set(settings, &carried[i], flags, &taken, err);
    if (status != VL_OK)
        vl_error_locate(err, "%s: " CARRIED_KEY, vl_document_name(holder));
    else if (taken.size)
        vl_log("note: as when this model was trained, these apply:%s", taken.data);
    vl_buffer_free(&taken);
    return status;
}

vl_status vl_carried_flags_presume(vl_settings *settings, vl_error *err)
{
    if (!settings->model.model_name_or_path)
        return VL_OK;
    char *folder;
    VL_TRY(vl_model_folder(&settings->model, VL_WITHOUT_WEIGHTS, &folder, err));
    vl_model_documents documents = {0};
    vl_status status = vl_documents_read(folder, settings->model.adapter, &documents, err);
    if (status == VL_OK)
        status = presume_from(&documents, settings, err);
    vl_documents_free(&documents);
    free(folder);
    return status;
}
