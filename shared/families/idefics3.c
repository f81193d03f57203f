/* Idefics3 and SmolVLM, which share a model type, and SmolVLM2, which adds video: SigLIP on square tiles, one
 * linear layer on blocks of its patches, and Llama. */
#include "shared/model/presets/presets.h"
#include "shared/model/processor.h"
#include "shared/model/sections.h"

#include <stdio.h>
#include <string.h>

/* What sets the two model types apart. */
typedef struct {
    const char *class_prefix; /* in transformers */
    bool takes_video;
} variant;

/* config.json */

/* Published files leave out whatever equals these, which are Llama's and SigLIP's in transformers. */
static const vl_decoder_config default_decoder = {32,
                                                  4096,
                                                  11008,
                                                  32,
                                                  .vocabulary = 32000,
                                                  .max_positions = 2048,
                                                  .norm_epsilon = 1e-6,
                                                  .rotary_base = 1e4};
static const vl_tower_config default_tower = {12, 1152, 3072, .patch_size = 32,
                                              .activation = VL_ACT_GELU_TANH};

/* What is left of a tile after its last whole patch goes unseen. */
static void read_tower(vl_fields root, vl_tower_config *tower)
{
    vl_fields vision = vl_vision_section(root);
    *tower = default_tower;
    vl_read_encoder(vision, tower);
    vl_field_integer(vision, "num_channels", 3, 3, 3);
    tower->merge_size = vl_field_size(root, "scale_factor", 2, 16);
    int32_t side = tower->image_size / tower->patch_size;
    if (side == 0)
        vl_field_fault(vision, "image_size", "is smaller than patch_size");
    if (side % tower->merge_size != 0)
        vl_field_fault(root, "scale_factor", "is %d, which does not divide the %d patches along a tile",
                       tower->merge_size, side);
    tower->position_rows = side * side;
    tower->frame_tokens = tower->position_rows / (tower->merge_size * tower->merge_size);
}

static void read_config(vl_fields root, vl_fields text, vl_model_config *config)
{
    if (!vl_field(root, "text_config"))
        vl_field_fault(root, "text_config", "is missing");
    const char *type = vl_field_text(text, "model_type", "llama");
    if (strcmp(type, "llama") != 0)
        vl_field_fault(text, "model_type", "is %s; only llama is supported", type);
    if (vl_field_flag(text, "mlp_bias", false))
        vl_field_fault(text, "mlp_bias", "is not supported: it must be false");
    config->decoder = default_decoder;
    vl_read_decoder(root, text, &config->decoder);
    read_tower(root, &config->tower);
    config->tower.output_width = config->decoder.width;
    config->tokens.image = vl_read_token(root, "image_token_id", 128257, config);
}

/* The processor's files */

enum { DEFAULT_EDGE = 4 * 364, DEFAULT_FPS = 1, DEFAULT_MAX_FRAMES = 64, MAX_EDGE = 1 << 16 };

static const vl_required_filter lanczos = {1, "is not supported: it must be 1, which is Lanczos"};

static int32_t read_edge(vl_fields settings, const char *key, const char *prefix, int32_t fallback)
{
    vl_fields size = {vl_field(settings, key), prefix, settings.err};
    return vl_field_size(size, "longest_edge", size.object ? VL_REQUIRED : fallback, MAX_EDGE);
}

static void read_image_settings(const vl_processor_file *self, const vl_model_config *config)
{
    vl_fields settings = self->fields;
    int32_t side = config->tower.image_size;
    vl_read_image_colours(self, &vl_half_colours);
    vl_require_filter(settings, &lanczos);
    if (read_edge(settings, "max_image_size", "max_image_size.", side) != side)
        vl_field_fault(settings, "max_image_size", "differs from the tower's image_size in config.json, %d",
                       side);
    vl_tiling_config *tiling = &self->processor->tiling;
    tiling->longest_edge = read_edge(settings, "size", "size.", settings.object ? DEFAULT_EDGE : 4 * side);
    tiling->splits_images = vl_setting_is_on(settings, "do_image_splitting", true);
    tiling->keeps_size = !vl_setting_is_on(settings, "do_resize", true);
}

/* `video_sampling` comes before the keys beside it, but its `video_size` after `size`. */
static void read_video_settings(const vl_processor_file *self, const vl_model_config *config)
{
    vl_fields settings = self->fields;
    vl_fields sampling = {vl_field(settings, "video_sampling"), "video_sampling.", settings.err};
    vl_tiling_config *tiling = &self->processor->tiling;
    int32_t side = config->tower.image_size, edge = settings.object ? DEFAULT_EDGE : 4 * side;
    edge = read_edge(sampling, "video_size", "video_sampling.video_size.", edge);
    tiling->video_longest_edge = read_edge(settings, "size", "size.", edge);
    tiling->fps = vl_field_number(sampling, "fps", vl_field_number(settings, "fps", DEFAULT_FPS));
    tiling->max_frames =
        vl_field_size(sampling, "max_frames",
                      vl_field_size(settings, "num_frames", DEFAULT_MAX_FRAMES, INT32_MAX), INT32_MAX);
    if (tiling->fps == 0)
        vl_field_fault(vl_field(sampling, "fps") ? sampling : settings, "fps", "must be above 0");

    vl_compare_video_colours(self, &vl_half_colours);
    if (!vl_has_filter(settings, &lanczos))
        vl_note_unmet(self, VL_VIDEO_SIZE, "resample", lanczos.cause);
    if (!vl_setting_is_on(settings, "do_resize", true))
        vl_note_unmet(self, VL_VIDEO_SIZE, "do_resize", "is not supported for video: it must be true");
    if (read_edge(settings, "max_image_size", "max_image_size.", side) != side)
        vl_note_unmet(self, VL_VIDEO_SIZE, "max_image_size",
                      "differs from the tower's image_size in config.json");
}

static vl_status read_processor(const vl_model_documents *documents, vl_model_config *config, vl_error *err)
{
    const variant *kind = config->family->details;
    vl_set_fixed_limits(config);
    vl_check_repeated_size((vl_fields){documents->files[VL_PROCESSOR_FILE], "", err}, "image_seq_len",
                           config->tower.frame_tokens);
    if (err->status != VL_OK)
        return vl_error_locate(err, "%s", vl_document_name(VL_PROCESSOR_FILE));
    VL_TRY(vl_read_processor_file(documents, false, read_image_settings, config, err));
    return kind->takes_video ? vl_read_processor_file(documents, true, read_video_settings, config, err)
                             : VL_OK;
}

static json_t *edge_entry(int32_t edge)
{
    return json_pack("{s:i}", "longest_edge", edge);
}

/* Makes the processor's files where a folder lacks them. */
static void complete_files(vl_model_documents *documents, const vl_model_config *config)
{
    const variant *kind = config->family->details;
    json_t **files = documents->files;
    if (!files[VL_PROCESSOR_FILE])
        files[VL_PROCESSOR_FILE] = json_pack("{s:s+}", "processor_class", kind->class_prefix, "Processor");
    json_object_set_new(files[VL_PROCESSOR_FILE], "image_seq_len", json_integer(config->tower.frame_tokens));
    if (!vl_documents_processor(documents, false, NULL))
        files[VL_IMAGE_PROCESSOR_FILE] = json_pack(
            "{s:s+, s:s+, s:o, s:o, s:o, s:o}", "processor_class", kind->class_prefix, "Processor",
            "image_processor_type", kind->class_prefix, "ImageProcessor", "image_mean",
            vl_colour_document(config->processor.mean), "image_std",
            vl_colour_document(config->processor.deviation), "max_image_size",
            edge_entry(config->tower.image_size), "size", edge_entry(config->processor.tiling.longest_edge));
}

/* Video gets a file of its own where it would otherwise take the pictures' `size`. */
static void record_video(vl_model_documents *documents, const vl_tiling_config *tiling)
{
    vl_document holder;
    json_t *settings = vl_documents_processor(documents, true, &holder);
    if (holder == VL_IMAGE_PROCESSOR_FILE &&
        (!settings || tiling->video_longest_edge != tiling->longest_edge)) {
        json_t *own = json_deep_copy(settings ? settings : vl_documents_processor(documents, false, NULL));
        json_object_del(own, "image_processor_type");
        json_object_set_new(own, "video_processor_type", json_string("SmolVLMVideoProcessor"));
        settings = documents->files[VL_VIDEO_PROCESSOR_FILE] = own;
    }
    json_t *copies[] = {settings, documents->files[VL_VIDEO_PROCESSOR_FILE]};
    for (size_t i = 0; i < VL_COUNT(copies); i++) {
        json_t *fps = vl_rate_document(tiling->fps);
        if (json_object_get(copies[i], "fps"))
            json_object_set(copies[i], "fps", fps);
        if (json_object_get(copies[i], "num_frames"))
            json_object_set_new(copies[i], "num_frames", json_integer(tiling->max_frames));
        json_object_set_new(copies[i], "size", edge_entry(tiling->video_longest_edge));
        json_object_set_new(copies[i], "video_sampling",
                            json_pack("{s:o, s:i, s:o}", "fps", fps, "max_frames", tiling->max_frames,
                                      "video_size", edge_entry(tiling->video_longest_edge)));
    }
}

static void record_media(vl_model_documents *documents, const vl_model_config *config,
                         const vl_media_settings *settings)
{
    const vl_tiling_config *before = &config->processor.tiling;
    const vl_tiling_config *tiling = settings->tiling.longest_edge ? &settings->tiling : before;
    complete_files(documents, config);
    if (before->max_frames)
        record_video(documents, tiling);
    /* Releases differ in which copy they read, so all that are there get the settings. */
    json_t *copies[] = {vl_documents_processor(documents, false, NULL),
                        documents->files[VL_IMAGE_PROCESSOR_FILE]};
    for (size_t i = 0; i < VL_COUNT(copies); i++) {
        json_object_set_new(copies[i], "size", edge_entry(tiling->longest_edge));
        json_object_set_new(copies[i], "do_image_splitting", json_boolean(tiling->splits_images));
        json_object_set_new(copies[i], "do_resize", json_boolean(!tiling->keeps_size));
    }
}

/* vLLM counts tiles by flat keys, and not by those under `images_kwargs`. */
static vl_vllm_media tell_vllm(const vl_model_config *config, const vl_media_settings *settings)
{
    const vl_tiling_config *tiling = &settings->tiling;
    vl_vllm_media media = {.processor_kwargs =
                               json_pack("{s:o, s:b}", "size", edge_entry(tiling->longest_edge),
                                         "do_image_splitting", tiling->splits_images)};
    if (config->processor.images_unresized_by && !tiling->keeps_size)
        json_object_set_new(media.processor_kwargs, "do_resize", json_true());
    if (settings->has_videos)
        media.remark = "vLLM takes no video for this family; transformers and `vltune-train predict` do.";
    return media;
}

/* Presets */

typedef struct {
    int tile_side, patch_size, scale_factor, longest_edge;
    int max_positions;
    double rotary_base;
    bool scales_rotary; /* as Llama 3.1 */
} preset_details;

static const preset_details tiny = {64, 8, 2, 128, 8192, 1e5}, uneven_tiny = {90, 14, 3, 180, 8192, 1e5},
                            small = {512, 16, 4, 2048, 8192, 1e5}, large = {384, 14, 3, 1536, 16384, 1.3e5},
                            largest = {364, 14, 2, 1456, 131072, 5e5, true};

// clang-format off
static const vl_preset idefics3_presets[] = {
    {"smolvlm-tiny",  { 2,  128,   384,  2},  1, VL_TINY_VOCABULARY, false, { 2,  128,  512,  2}, &tiny},
    {"smolvlm-256m",  {30,  576,  1536,  9},  3,  49280,             false, {12,  768, 3072, 12}, &small},
    {"smolvlm-500m",  {32,  960,  2560, 15},  5,  49280,             false, {12,  768, 3072, 12}, &small},
    {"idefics3-8b",   {32, 4096, 14336, 32},  8, 128259,             false, {27, 1152, 4304, 16}, &largest},
    {0},
};
static const vl_preset smolvlm2_presets[] = {
    {"smolvlm2-tiny", { 2,  128,   384,  2},  1, VL_TINY_VOCABULARY, false, { 2,  144,  538,  2}, &uneven_tiny},
    {"smolvlm2-256m", {30,  576,  1536,  9},  3,  49280,             false, {12,  768, 3072, 12}, &small},
    {"smolvlm2-500m", {32,  960,  2560, 15},  5,  49280,             false, {12,  768, 3072, 12}, &small},
    {"smolvlm2-2.2b", {24, 2048,  8192, 32}, 32,  49280,             false, {27, 1152, 4304, 16}, &large},
    {0},
};
// clang-format on

/* A preset's special tokens are the last of its vocabulary: these, and then a mark for each tile. */
enum { END_OF_TEXT, BEGIN, PADDING, TURN_END, IMAGE, AROUND_IMAGE, WHOLE_IMAGE, FIRST_MARK };
enum { MARKS_A_SIDE = 6, SPECIAL_TOKENS = FIRST_MARK + MARKS_A_SIDE * MARKS_A_SIDE };

static const char chat_template[] = "<|im_start|>{% for turn in messages %}{{ turn.role | capitalize }}:"
                                    "{% if turn.content is string %} {{ turn.content }}"
                                    "{% else %}{% for part in turn.content %}"
                                    "{% if loop.first and part.type != 'image' %} {% endif %}"
                                    "{% if part.type == 'text' %}{{ part.text }}"
                                    "{% elif part.type == 'video' %}<video>{% else %}<image>{% endif %}"
                                    "{% endfor %}{% endif %}<end_of_utterance>\n{% endfor %}"
                                    "{% if add_generation_prompt %}Assistant:{% endif %}";

static json_t *text_entries(const vl_preset *preset, int first)
{
    const preset_details *details = preset->details;
    json_t *text =
        vl_with_entries(vl_decoder_entries(preset, details->max_positions, first + BEGIN, first + TURN_END),
                        json_pack("{s:s, s:f, s:f, s:i}", "model_type", "llama", "rms_norm_eps", 1e-5,
                                  "rope_theta", details->rotary_base, "pad_token_id", first + PADDING));
    if (details->scales_rotary)
        json_object_set_new(text, "rope_scaling",
                            json_pack("{s:s, s:f, s:f, s:f, s:i}", "rope_type", "llama3", "factor", 8.0,
                                      "low_freq_factor", 1.0, "high_freq_factor", 4.0,
                                      "original_max_position_embeddings", 8192));
    return text;
}

static vl_status describe_preset(const vl_family *family, const vl_preset *preset,
                                 vl_model_documents *documents, vl_error *err)
{
    const variant *kind = family->details;
    const preset_details *details = preset->details;
    int first = preset->vocabulary - SPECIAL_TOKENS;
    json_t *tower = vl_with_entries(
        vl_stack_entries(&preset->tower),
        json_pack("{s:i, s:i}", "image_size", details->tile_side, "patch_size", details->patch_size));
    documents->files[VL_CONFIG_FILE] =
        vl_with_entries(vl_root_entries(preset, family->model_type, kind->class_prefix),
                        json_pack("{s:i, s:i, s:i, s:o, s:o}", "image_token_id", first + IMAGE,
                                  "pad_token_id", first + PADDING, "scale_factor", details->scale_factor,
                                  "text_config", text_entries(preset, first), "vision_config", tower));
    documents->files[VL_GENERATION_FILE] =
        json_pack("{s:i, s:i, s:i}", "bos_token_id", first + BEGIN, "pad_token_id", first + PADDING,
                  "eos_token_id", first + TURN_END);
    vl_model_config config;
    VL_TRY(vl_model_config_parse(documents, &config, err));
    vl_media_settings settings = {.tiling = config.processor.tiling};
    settings.tiling.longest_edge = settings.tiling.video_longest_edge = details->longest_edge;
    record_media(documents, &config, &settings);
    return VL_OK;
}

static vl_status write_tokenizer(const vl_model_config *config, const char *folder, vl_error *err)
{
    const char *special[SPECIAL_TOKENS] = {"<|endoftext|>",      "<|im_start|>", "<|im_end|>",
                                           "<end_of_utterance>", "<image>",      "<fake_token_around_image>",
                                           "<global-img>"};
    char marks[SPECIAL_TOKENS - FIRST_MARK][32];
    for (int i = 0; i < SPECIAL_TOKENS - FIRST_MARK; i++) {
        snprintf(marks[i], sizeof marks[i], "<row_%d_col_%d>", i / MARKS_A_SIDE + 1, i % MARKS_A_SIDE + 1);
        special[FIRST_MARK + i] = marks[i];
    }
    json_t *steps = json_pack("{s:s, s:[{s:s, s:b}, o]}", "type", "Sequence", "pretokenizers", "type",
                              "Digits", "individual_digits", true, vl_byte_level_step(true));
    VL_TRY(vl_tokenizer_file_write(
        folder, "tokenizer.json",
        vl_letters_byte_level(special, SPECIAL_TOKENS, config->tokens.image - IMAGE, NULL, steps), err));
    VL_TRY(vl_tokenizer_file_write(folder, "chat_template.json",
                                   json_pack("{s:s}", "chat_template", chat_template), err));
    return vl_tokenizer_file_write(folder, "tokenizer_config.json",
                                   json_pack("{s:s, s:s, s:s, s:s, s:s, s:s}", "tokenizer_class",
                                             "GPT2Tokenizer", "unk_token", special[END_OF_TEXT], "bos_token",
                                             special[BEGIN], "pad_token", special[PADDING], "eos_token",
                                             special[TURN_END], "chat_template", chat_template),
                                   err);
}

#define BOTH_TYPES                                                                                          \
    .read = read_config, .read_processor = read_processor, .record_media = record_media, .tower = "siglip", \
    .pixel_rule = "tiles", .media_form = "tiles", .pixel_layout = VL_PIXELS_AS_FRAMES,                      \
    .chat_template = chat_template, .decoder_prefix = "model.text_model", .head_name = "lm_head",           \
    .describe_preset = describe_preset, .write_preset_tokenizer = write_tokenizer, .tell_vllm = tell_vllm

const vl_family vl_idefics3_family = {
    BOTH_TYPES,
    .name = "idefics3",
    .model_type = "idefics3",
    .presets = idefics3_presets,
    .details = &(const variant){"Idefics3"},
};

const vl_family vl_smolvlm2_family = {
    BOTH_TYPES,
    .name = "smolvlm2",
    .model_type = "smolvlm",
    .presets = smolvlm2_presets,
    .details = &(const variant){"SmolVLM", .takes_video = true},
};
