/* LLaMA-Factory: github.com/hiyouga/LLaMA-Factory, `llamafactory-cli train`. */
#include "shared/base/log.h"
#include "shared/options/recipes/framework.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#define FIELD(name) offsetof(vl_llama_factory_options, name)

// clang-format off
static const vl_option rows[] = {
    {"dataset_names", VL_LIST, FIELD(dataset_names), .help = "llama-factory: the entries to train on, in the dataset_info.json that --data_path names"},
    {"eval_dataset_names", VL_LIST, FIELD(eval_dataset_names), .help = "llama-factory: the entries to evaluate on"},
};

static const vl_pair defaults[] = {
    {"pixel_rule", "llama-factory"},
    {"min_pixels", "1024"},
    {"max_pixels", "589824"},
    {"video_min_pixels", "256"},
    {"video_max_pixels", "65536"},
    {"min_frames", "1"},
    {"max_frames", "128"},
    {"ignore_exif", "true"},
    {"drop_alpha", "true"},
    {"model_max_length", "2048"},
    {"on_overlength", "truncate"},
    {"on_bad_record", "skip"},
    {"learning_rate", "5e-5"},
    {"lora_rank", "8"},
    {0},
};

static const vl_pair aliases[] = {
    {"adapter_name_or_path", "adapter"},
    {"add_special_tokens", "additional_special_tokens"},
    {"cutoff_len", "model_max_length"},
    {"default_system", "system"},
    {"media_dir", "image_folder"},
    {"video_fps", "fps"},
    {"video_maxlen", "max_frames"},
    {"quantization_bit", "bits"},
    {"quantization_type", "quant_type"},
    {"double_quantization", "double_quant"},
    {"moe_aux_loss_coef", "router_aux_loss_coef"},
    {"early_stopping_steps", "early_stopping_patience"},
    {0},
};

static const vl_pair limited[] = {
    {"stage", "sft|dpo"},
    {"finetuning_type", "lora|full|freeze"},
    {"pref_loss", "sigmoid|ipo|orpo|simpo"},
    {"template", "qwen2_vl|qwen3_vl_nothink|qwen3_vl|qwen3_5|qwen3_5_nothink|qwen3_6"},
    {"mix_strategy", "concat"},
    {"freeze_trainable_modules", "all"},
    {"quantization_method", "bnb|bitsandbytes"},
    {"train_on_prompt|pissa_init|use_galore|use_apollo|use_badam|use_adam_mini|use_muon|use_llama_pro|"
     "use_dft_loss|use_asft_loss|use_eaft_loss|shift_attn|train_from_scratch|create_new_adapter|split_special_tokens|"
     "predict_with_generate|use_audio_in_video", "false"},
    {"ignore_pad_token_for_loss", "true"},
    {"dpo_label_smoothing|pref_bco_weight", "0|0.0"},
    {"rope_scaling|ref_model|ref_model_adapters|ld_alpha|tokenized_path|add_tokens|interleave_probs", "none"},
    {0},
};
// clang-format on

const vl_option_group vl_llama_factory_group = {rows, VL_COUNT(rows),
                                                .needs = {"data_format", "llama-factory"}};

static const char unused[] =
    "trust_remote_code|overwrite_cache|preprocessing_num_workers|preprocessing_batch_size|plot_loss|"
    "flash_attn|use_fast_tokenizer|low_cpu_mem_usage|enable_liger_kernel|use_unsloth|use_unsloth_gc|"
    "use_reentrant_gc|use_v1_kernels|upcast_layernorm|upcast_lmhead_output|pure_bf16|resize_vocab|"
    "streaming|buffer_size|data_shared_file_system|eval_on_each_dataset|compute_accuracy|"
    "print_param_status|use_swanlab|swanlab_project|swanlab_run_name|"
    "include_effective_tokens_per_second|hf_hub_token|ms_hub_token|infer_backend";

static const char own[] =
    "dataset|eval_dataset|dataset_dir|packing|neat_packing|enable_thinking|disable_shuffling|"
    "disable_gradient_checkpointing|freeze_vision_tower|freeze_multi_modal_projector|freeze_language_model|"
    "freeze_trainable_layers|freeze_extra_modules|lora_target|additional_target|pref_beta|pref_ftx|"
    "simpo_gamma";

/* A list that the tool splits at commas. A space after a comma is no part of a name. */
static vl_status read_names(const vl_assignments *written, const char *key, vl_strings *names, vl_error *err)
{
    vl_strings items = {0};
    vl_status status = vl_recipe_read(written, key, VL_LIST, &items, err);
    for (size_t i = 0; i < items.count; i++)
        vl_strings_split(names, items.items[i], ", ");
    vl_strings_free(&items);
    return status;
}

static vl_status derive_names(vl_settings *settings, const vl_assignments *written, const char *key,
                              const char *option, vl_error *err)
{
    vl_strings names = {0};
    vl_status status = read_names(written, key, &names, err);
    char *list = vl_list_literal(&names);
    if (status == VL_OK && names.count)
        status = vl_recipe_derive(settings, option, err, "%s", list);
    free(list);
    vl_strings_free(&names);
    return status;
}

static vl_status derive_data(vl_settings *settings, const vl_assignments *written, vl_error *err)
{
    const vl_assignment *names = vl_assignments_last(written, "dataset");
    if (names && settings->data.data_path.count)
        vl_log("note: --data_path takes the place of %s", names->place);
    if (!names || settings->data.data_path.count)
        return VL_OK;
    VL_TRY(vl_settings_set(settings, "data_format", "llama-factory", err));
    VL_TRY(derive_names(settings, written, "dataset", "dataset_names", err));
    VL_TRY(derive_names(settings, written, "eval_dataset", "eval_dataset_names", err));
    const char *folder = vl_recipe_word(written, "dataset_dir");
    return vl_recipe_derive(settings, "data_path", err, "%s/dataset_info.json", folder ? folder : "data");
}

typedef struct {
    bool tower, projector, decoder;
} frozen_parts;

static vl_status derive_adapters(vl_settings *settings, const vl_assignments *written, frozen_parts frozen,
                                 vl_error *err)
{
    if (!vl_recipe_says(written, "lora_target", "all"))
        VL_TRY(derive_names(settings, written, "lora_target", "lora_target_modules", err));
    VL_TRY(derive_names(settings, written, "additional_target", "modules_to_save", err));
    /* The tool adapts a projector's layer only if one in the tower has the same last name. */
    vl_strings excluded = {0};
    vl_strings_add(&excluded, frozen.tower       ? "visual"
                              : frozen.projector ? "visual.merger"
                                                 : "visual.merger.mlp");
    if (frozen.decoder)
        vl_strings_add(&excluded, "language_model");
    return vl_framework_adapters(settings, &excluded, err);
}

/* The tool counts Qwen3-VL's DeepStack mergers as the tower's, so the parts are named one by one. */
static vl_status derive_whole_parts(vl_settings *settings, frozen_parts frozen, vl_error *err)
{
    VL_TRY(vl_recipe_derive(settings, "freeze_llm", err, "%d", frozen.decoder));
    VL_TRY(vl_recipe_derive(settings, "freeze_vision_tower", err, "%d", frozen.tower));
    VL_TRY(vl_recipe_derive(settings, "freeze_merger", err, "%d", frozen.tower || frozen.projector));
    if (frozen.tower == frozen.projector)
        return VL_OK;
    return vl_recipe_derive(settings, "modules_to_save", err, "%s",
                            frozen.tower ? "visual.merger"
                                         : ".*visual[.](blocks|deepstack_merger_list)[.].*");
}

static vl_status derive_last_layers(vl_settings *settings, const vl_assignments *written, vl_error *err)
{
    int64_t layers = 2;
    VL_TRY(vl_recipe_read(written, "freeze_trainable_layers", VL_INT, &layers, err));
    VL_TRY(vl_recipe_derive(settings, "unfreeze_topk_llm", err, "%" PRId64, layers));
    VL_TRY(derive_names(settings, written, "freeze_extra_modules", "modules_to_save", err));
    return derive_whole_parts(settings, (frozen_parts){true, true, true}, err);
}

static vl_status derive_tuning(vl_settings *settings, const vl_assignments *written, vl_error *err)
{
    frozen_parts frozen = {.tower = true, .projector = true};
    VL_TRY(vl_recipe_read(written, "freeze_vision_tower", VL_SWITCH, &frozen.tower, err));
    VL_TRY(vl_recipe_read(written, "freeze_multi_modal_projector", VL_SWITCH, &frozen.projector, err));
    VL_TRY(vl_recipe_read(written, "freeze_language_model", VL_SWITCH, &frozen.decoder, err));
    if (vl_recipe_says(written, "finetuning_type", "full"))
        return derive_whole_parts(settings, frozen, err);
    if (!vl_recipe_says(written, "finetuning_type", "freeze"))
        return derive_adapters(settings, written, frozen, err);
    if (!frozen.tower || !frozen.projector || frozen.decoder)
        return vl_fail(err, VL_USAGE,
                       "finetuning_type freeze trains the decoder's last layers and nothing else "
                       "here; for other parts, use full");
    return derive_last_layers(settings, written, err);
}

static vl_status derive_task(vl_settings *settings, const vl_assignments *written, vl_error *err)
{
    if (!vl_recipe_says(written, "stage", "dpo"))
        return vl_settings_presume(settings, "loss_reduction", "micro_batch", err);
    const char *beta = vl_recipe_word(written, "pref_beta"), *loss = vl_recipe_word(written, "pref_loss");
    VL_TRY(vl_recipe_derive(settings, "task", err, "dpo"));
    VL_TRY(vl_recipe_derive(settings, "beta", err, "%s", beta ? beta : "0.1"));
    VL_TRY(vl_recipe_derive(settings, "loss_type", err, "%s", loss ? loss : "sigmoid"));
    const char *margin = vl_recipe_word(written, "simpo_gamma");
    if (margin && vl_recipe_says(written, "pref_loss", "simpo"))
        VL_TRY(vl_recipe_derive(settings, "simpo_gamma", err, "%s", margin));
    return vl_framework_add_sft_loss(settings, written, "pref_ftx", err);
}

static vl_status derive_switches(vl_settings *settings, const vl_assignments *written, vl_error *err)
{
    bool packs = false, packs_neatly = false, in_order = false, keeps_all = false, thinks = true;
    VL_TRY(vl_recipe_read(written, "packing", VL_SWITCH, &packs, err));
    VL_TRY(vl_recipe_read(written, "neat_packing", VL_SWITCH, &packs_neatly, err));
    VL_TRY(vl_recipe_read(written, "disable_shuffling", VL_SWITCH, &in_order, err));
    VL_TRY(vl_recipe_read(written, "disable_gradient_checkpointing", VL_SWITCH, &keeps_all, err));
    VL_TRY(vl_recipe_read(written, "enable_thinking", VL_SWITCH, &thinks, err));
    if (packs || packs_neatly)
        VL_TRY(
            vl_recipe_derive(settings, "batch_row_tokens", err, "%" PRId64, settings->data.model_max_length));
    if (in_order)
        VL_TRY(vl_recipe_derive(settings, "shuffle", err, "false"));
    if (keeps_all)
        VL_TRY(vl_recipe_derive(settings, "gradient_checkpointing", err, "false"));
    if (!thinks)
        VL_TRY(vl_recipe_derive(settings, "chat_template_kwargs", err, "{\"enable_thinking\": false}"));
    if (vl_recipe_says(written, "template", "qwen3_vl|qwen3_5|qwen3_5_nothink|qwen3_6"))
        vl_log(
            "note: the checkpoint's chat template writes the text, and may place <think> otherwise than the "
            "template %s; `vltune-prep show` prints a sample",
            vl_recipe_word(written, "template"));
    return VL_OK;
}

static vl_status derive(vl_settings *settings, const vl_assignments *written, vl_error *err)
{
    VL_TRY(derive_data(settings, written, err));
    VL_TRY(derive_tuning(settings, written, err));
    VL_TRY(derive_task(settings, written, err));
    VL_TRY(derive_switches(settings, written, err));
    VL_TRY(vl_framework_sharding(settings, "ds_z", "_config.json", err));
    return vl_framework_batch(settings, 0, err);
}

const vl_recipe vl_llama_factory_recipe = {
    .name = "llama-factory",
    .data_format = "chat",
    .defaults = defaults,
    .aliases = aliases,
    .limited = limited,
    .unused = unused,
    .own = own,
    .verbs = "train",
    .derive = derive,
};
