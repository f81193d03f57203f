#include "train/report/serving.h"

#include "shared/base/log.h"
#include "shared/files/files.h"
#include "shared/model/carried.h"

#include <stdlib.h>
#include <string.h>

/* As one word for a shell. */
static void append_word(vl_buffer *out, const char *text)
{
    const char *plain = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_-./";
    if (*text && !text[strspn(text, plain)]) {
        vl_buffer_append_text(out, text);
        return;
    }
    vl_buffer_append_text(out, "'");
    for (; *text; text++)
        if (*text == '\'')
            vl_buffer_append_text(out, "'\\''");
        else
            vl_buffer_append(out, text, 1);
    vl_buffer_append_text(out, "'");
}

/* Leaves the flag out if there is no value. */
static void append_flag(vl_buffer *out, const char *flag, const char *value)
{
    if (!value)
        return;
    vl_buffer_printf(out, " %s ", flag);
    append_word(out, value);
}

static void append_json_flag(vl_buffer *out, const char *flag, const json_t *value)
{
    char *text = value ? json_dumps(value, JSON_REAL_PRECISION(15)) : NULL;
    append_flag(out, flag, text);
    free(text);
}

/* The least that --max-lora-rank takes; 0 if there is none. */
static int served_rank(int64_t rank)
{
    static const int ranks[] = {8, 16, 32, 64, 128, 256, 320, 512};
    for (size_t i = 0; i < VL_COUNT(ranks); i++)
        if (rank <= ranks[i])
            return ranks[i];
    return 0;
}

/* Why a server would not use the adapter as it was trained, or NULL. */
static const char *find_obstacle(const vl_settings *settings, vl_adapter_reach reach,
                                 const vl_vllm_media *media)
{
    if (reach.whole_tensors)
        return "it holds fully trained tensors";
    if (reach.vision)
        return "it adapts the vision tower";
    if (reach.tables)
        return "it adapts the embedding or the head";
    return served_rank(settings->tuning.lora_rank) ? media->obstacle : "its rank is above 512";
}

static void append_merge_line(vl_buffer *out, const vl_settings *settings, const vl_export *export,
                              const char *obstacle)
{
    vl_buffer_printf(out, "The adapter must be merged before vLLM can serve it, since %s:\n", obstacle);
    vl_buffer_append_text(out, "  vltune-train merge");
    append_flag(out, "--model_name_or_path", export->adapter.base_model);
    append_flag(out, "--model_revision", export->adapter.base_revision);
    append_flag(out, "--cache_dir", settings->model.cache_dir);
    append_flag(out, "--adapter", settings->training.final_model_folder);
    append_flag(out, "--save_precision", export->settings.float32 ? "fp32" : NULL);
    vl_buffer_append_text(out, " --output_dir merged\n");
}

/* vLLM takes only the weights from an adapter's folder. */
static void append_adapter(vl_buffer *out, const vl_settings *settings, const vl_export *export,
                           const vl_vllm_media *media)
{
    const char *folder = settings->training.final_model_folder;
    append_word(out, export->adapter.base_model);
    append_flag(out, "--revision", export->adapter.base_revision);
    vl_buffer_printf(out, " --enable-lora --max-lora-rank %d --lora-modules tuned=",
                     served_rank(settings->tuning.lora_rank));
    append_word(out, folder);
    char *template = vl_export_new_template(export) ? vl_path_join(folder, "chat_template.jinja") : NULL;
    append_flag(out, "--chat-template", template);
    free(template);
    append_flag(out, "--generation-config", export->settings.end_token ? folder : NULL);
    append_json_flag(out, "--mm-processor-kwargs", media->processor_kwargs);
}

/* What a server leaves to those who send the requests. */
static void append_remarks(vl_buffer *out, const vl_summary *data, const vl_media_settings *media)
{
    const vl_fingerprint *flags = &data->fingerprint;
    if (vl_fingerprint_get(flags, "image_resized_width") || vl_fingerprint_get(flags, "video_resized_width"))
        vl_buffer_append_text(out,
                              "\nTraining brought media to one size, so resize them before you send them.");
    else if (media->video.by_script && (data->has_images || data->has_videos))
        vl_buffer_printf(out,
                         "\nTraining sized media by the %s rule; vLLM's processor only keeps to its limits.",
                         vl_fingerprint_get(flags, "pixel_rule"));
    if (vl_fingerprint_get(flags, "system"))
        vl_buffer_append_text(out, "\nSend the text of --system as each request's system message.");
}

static void append_for_vllm(vl_buffer *out, const vl_settings *settings, const vl_export *export,
                            const vl_model_config *config)
{
    const vl_summary *data = export->settings.data;
    vl_media_settings trained = vl_media_settings_of(data, config);
    vl_vllm_media media = config->family->tell_vllm(config, &trained);
    bool is_adapter = vl_export_is_adapter(export);
    const char *obstacle = is_adapter ? find_obstacle(settings, vl_export_reach(export), &media) : NULL;
    if (obstacle)
        append_merge_line(out, settings, export, obstacle);
    vl_buffer_append_text(out, "To serve it as it was trained:\n  vllm serve ");
    if (is_adapter && !obstacle)
        append_adapter(out, settings, export, &media);
    else
        append_word(out, obstacle ? "merged" : settings->training.final_model_folder);
    append_flag(out, "--dtype", export->settings.float32 && (!is_adapter || obstacle) ? "float32" : NULL);
    json_t *loading = media.frames ? json_pack("{s:o}", "video", media.frames) : NULL;
    append_json_flag(out, "--media-io-kwargs", loading);
    append_flag(out, "--default-chat-template-kwargs", data->chat_template_kwargs);
    if (media.remark)
        vl_buffer_printf(out, "\n%s", media.remark);
    append_remarks(out, data, &trained);
    json_decref(loading);
    json_decref(media.processor_kwargs);
}

/* These programs load such an adapter without an error, and compute something else. */
static void append_for_others(vl_buffer *out, vl_adapter_reach reach)
{
    if (reach.whole_tensors)
        vl_buffer_append_text(
            out, "\nIn Python, load the adapter with PeftModel.from_pretrained(), or merge it: "
                 "transformers' own from_pretrained() and load_adapter() lose its fully trained tensors.");
    if (reach.whole_tensors || reach.vision)
        vl_buffer_append_text(out, "\nSGLang and llama.cpp need the merged model too.");
}

void vl_report_serving(const vl_settings *settings, const vl_export *export)
{
    const vl_model_config *config = vl_loader_request(export->loader)->config;
    vl_buffer text = {0};
    if (config->score_head.outputs || !config->family->tell_vllm) {
        vl_buffer_append_text(&text,
                              "vLLM does not serve this kind of model; `vltune-train predict` runs it");
    } else {
        append_for_vllm(&text, settings, export, config);
        if (vl_export_is_adapter(export))
            append_for_others(&text, vl_export_reach(export));
    }
    vl_log("%s", text.data);
    vl_buffer_free(&text);
}
