#include "shared/families/qwen.h"

#include <inttypes.h>

const vl_rename vl_qwen_renames[] = {{"visual.", "model.visual."}, {"model.", "model.language_model."}, {0}};

/* The added tokens' ids, counted from the first. */
enum { END_OF_TEXT = 0, TURN_END = 2, VISION_START = 9, VISION_END = 10, IMAGE = 12, VIDEO = 13 };

/* config.json */

void vl_qwen_read_tower(vl_fields vision, const char *width_key, vl_tower_config *tower)
{
    tower->layers = vl_field_size(vision, "depth", tower->layers, VL_MAX_LAYERS);
    tower->width = vl_field_size(vision, width_key, tower->width, VL_MAX_WIDTH);
    tower->heads = vl_field_size(vision, "num_heads", 16, VL_MAX_HEADS);
    tower->head_size = vl_head_size_of(vision, "num_heads", tower->width, tower->heads);
    tower->patch_size = vl_field_size(vision, "patch_size", tower->patch_size, VL_MAX_PATCH);
    tower->temporal_patch_size = vl_field_size(vision, "temporal_patch_size", 2, VL_MAX_PATCH);
    tower->merge_size = vl_field_size(vision, "spatial_merge_size", 2, 8);
    tower->activation = vl_read_activation(vision, tower->activation);
    tower->norm_epsilon = 1e-6;
    vl_fields rope = {vl_field(vision, "rope_parameters"), "vision_config.rope_parameters.", vision.err};
    tower->rotary_base = vl_field_number(rope, "rope_theta", 10000);
    vl_field_integer(vision, "in_channels", 3, 3, 3);
    if (tower->head_size % 4 != 0)
        vl_field_fault(vision, "num_heads", "gives heads of %d, which is not a multiple of 4",
                       tower->head_size);
}

void vl_qwen_read_tokens(vl_fields root, int32_t first_added, vl_model_config *config)
{
    config->tokens.image = vl_read_token(root, "image_token_id", first_added + IMAGE, config);
    /* transformers writes its default for a small model that was given no video token. */
    int64_t video = vl_field_integer(root, "video_token_id", first_added + VIDEO, -1, INT32_MAX);
    config->tokens.video = video < config->decoder.vocabulary ? (int32_t)video : -1;
}

/* The processor's files */

enum { DEFAULT_FPS = 2, DEFAULT_MIN_FRAMES = 4, DEFAULT_MAX_FRAMES = 768, DEFAULT_FRAME_MAX_TOKENS = 768 };

static int64_t read_limit(vl_fields settings, const char *key, const char *edge_key, int64_t fallback)
{
    vl_fields size = {vl_field(settings, "size"), "size.", settings.err};
    const int64_t most = (int64_t)1 << 40;
    fallback = vl_field_integer(size, key, fallback, 1, most);
    fallback = vl_field_integer(size, edge_key, fallback, 1, most);
    return vl_field_integer(settings, key, fallback, 1, most);
}

static void read_limits(vl_fields settings, const char *source, vl_pixel_limits *limits)
{
    int64_t min = read_limit(settings, "min_pixels", "shortest_edge", 0);
    int64_t max = read_limit(settings, "max_pixels", "longest_edge", 0);
    if (min || max)
        *limits = (vl_pixel_limits){min ? min : limits->min_pixels, max ? max : limits->max_pixels, source};
    if (limits->min_pixels > limits->max_pixels)
        vl_field_fault(settings, "min_pixels", "is %" PRId64 ", which is above max_pixels, %" PRId64,
                       limits->min_pixels, limits->max_pixels);
}

/* Gives the file's name if it turns resizing off, and else NULL. */
static const char *read_sizes(const vl_processor_file *self, const vl_tower_config *tower,
                              vl_media_aspect aspect, vl_pixel_limits *limits)
{
    read_limits(self->fields, self->file, limits);
    vl_check_repeated_size(self->fields, "patch_size", tower->patch_size);
    vl_check_repeated_size(self->fields, "temporal_patch_size", tower->temporal_patch_size);
    vl_check_repeated_size(self->fields, "merge_size", tower->merge_size);
    if (!vl_setting_is_on(self->fields, "do_resize", true))
        return self->file;
    if (vl_field(self->fields, "size") && limits->source != self->file)
        vl_note_unmet(self, aspect, "size", "must hold shortest_edge and longest_edge, which limit the area");
    if (!vl_has_filter(self->fields, &vl_bicubic_required))
        vl_note_unmet(self, aspect, "resample", vl_bicubic_required.cause);
    return NULL;
}

static void read_clip_budget(const vl_processor_file *self)
{
    static const char *const keys[][2] = {{"min_pixels", "shortest_edge"}, {"max_pixels", "longest_edge"}};
    for (size_t i = 0; i < VL_COUNT(keys); i++) {
        const json_t *limit = vl_field(self->fields, keys[i][0]);
        const json_t *edge = json_object_get(vl_field(self->fields, "size"), keys[i][1]);
        if (limit && json_number_value(limit) != json_number_value(edge))
            vl_note_unmet(self, VL_VIDEO_SIZE, keys[i][0],
                          "differs from size, which alone limits a clip in transformers; make them agree");
    }
    if (vl_field_flag(self->fields, "cap_pixels_per_frame", false))
        self->processor->frame_max_tokens =
            vl_field_size(self->fields, "max_video_tokens", DEFAULT_FRAME_MAX_TOKENS, INT32_MAX);
}

/* The flags choose the frames, so the file may only repeat their defaults. */
static void compare_sampling(const vl_processor_file *self, bool samples_by_default)
{
    static const char rate_cause[] = "asks for other frames than the default; pass --fps or --nframes";
    vl_fields settings = self->fields;
    if (!vl_setting_is_on(settings, "do_sample_frames", samples_by_default)) {
        vl_note_unmet(self, VL_FRAME_RATE, samples_by_default ? "do_sample_frames" : NULL, rate_cause);
        return;
    }
    if (vl_field(settings, "num_frames"))
        vl_note_unmet(self, VL_FRAME_RATE, "num_frames", rate_cause);
    bool has_rate = json_object_get(settings.object, "fps");
    if (has_rate ? vl_field_number(settings, "fps", 0) != DEFAULT_FPS : !samples_by_default)
        vl_note_unmet(self, VL_FRAME_RATE, has_rate ? "fps" : "do_sample_frames", rate_cause);
    if (vl_field_number(settings, "min_frames", DEFAULT_MIN_FRAMES) != DEFAULT_MIN_FRAMES)
        vl_note_unmet(self, VL_FEWEST_FRAMES, "min_frames", "is not the default; pass --min_frames");
    if (vl_field_number(settings, "max_frames", DEFAULT_MAX_FRAMES) != DEFAULT_MAX_FRAMES)
        vl_note_unmet(self, VL_MOST_FRAMES, "max_frames", "is not the default; pass --max_frames");
}

static void read_image_settings(const vl_processor_file *self, const vl_model_config *config)
{
    const vl_qwen_processor *kind = config->family->details;
    /* All have Qwen2-VL's image processor, whose defaults fill the gaps in a file. */
    vl_read_image_colours(self, self->fields.object ? &vl_clip_colours : kind->colours);
    vl_require_filter(self->fields, &vl_bicubic_required);
    self->processor->images_unresized_by =
        read_sizes(self, &config->tower, VL_IMAGE_SIZE, &self->processor->image);
}

static void read_video_settings(const vl_processor_file *self, const vl_model_config *config)
{
    const vl_qwen_processor *kind = config->family->details;
    vl_processor_config *processor = self->processor;
    vl_compare_video_colours(self, kind->colours);
    compare_sampling(self, kind->budgets_clips);
    processor->video_unresized_by = read_sizes(self, &config->tower, VL_VIDEO_SIZE, &processor->video);
    if (kind->budgets_clips && !processor->video_unresized_by)
        read_clip_budget(self);
}

vl_status vl_qwen_read_processor(const vl_model_documents *documents, vl_model_config *config, vl_error *err)
{
    static const char source[] = "the family's default";
    const vl_qwen_processor *kind = config->family->details;
    config->processor.image = (vl_pixel_limits){kind->image_limits[0], kind->image_limits[1], source};
    config->processor.video = (vl_pixel_limits){kind->video_limits[0], kind->video_limits[1], source};
    VL_TRY(vl_read_processor_file(documents, false, read_image_settings, config, err));
    return vl_read_processor_file(documents, true, read_video_settings, config, err);
}

static json_t *processor_document(const vl_model_config *config, bool video)
{
    const vl_qwen_processor *kind = config->family->details;
    return json_pack("{s:s, s:s, s:i, s:i, s:i, s:o, s:o}", "processor_class", kind->class_name,
                     video ? "video_processor_type" : "image_processor_type",
                     video ? kind->video_class_name : "Qwen2VLImageProcessor", "patch_size",
                     config->tower.patch_size, "temporal_patch_size", config->tower.temporal_patch_size,
                     "merge_size", config->tower.merge_size, "image_mean",
                     vl_colour_document(config->processor.mean), "image_std",
                     vl_colour_document(config->processor.deviation));
}

/* Records pixel limits, and makes the file for them where there is none. Zero keeps a limit as it is. */
static void set_limits(vl_model_documents *documents, const vl_model_config *config, bool video,
                       int64_t min_pixels, int64_t max_pixels)
{
    const vl_qwen_processor *kind = config->family->details;
    if (!min_pixels && !max_pixels)
        return;
    const vl_pixel_limits *before = video ? &config->processor.video : &config->processor.image;
    json_int_t max = max_pixels ? max_pixels : before->max_pixels;
    json_int_t min = VL_MIN(min_pixels ? min_pixels : before->min_pixels, max);
    vl_document holder, own = video ? VL_VIDEO_PROCESSOR_FILE : VL_IMAGE_PROCESSOR_FILE;
    if (!vl_documents_processor(documents, video, &holder) || (holder != own && holder != VL_PROCESSOR_FILE))
        documents->files[own] = processor_document(config, video);

    /* Other limits than the file's came from flags, and those resize whatever the file says. */
    bool resizes_now = !video && config->processor.images_unresized_by &&
                       (min != before->min_pixels || max != before->max_pixels);
    /* Releases differ in which copy and which keys they read, so all that are there get the limits. */
    json_t *copies[] = {vl_documents_processor(documents, video, NULL), documents->files[own]};
    for (size_t i = 0; i < VL_COUNT(copies); i++) {
        if (!kind->budgets_clips || json_object_get(copies[i], "max_pixels") ||
            json_object_get(copies[i], "min_pixels")) {
            json_object_set_new(copies[i], "min_pixels", json_integer(min));
            json_object_set_new(copies[i], "max_pixels", json_integer(max));
        }
        json_object_set_new(copies[i], "size",
                            json_pack("{s:I, s:I}", "shortest_edge", min, "longest_edge", max));
        if (resizes_now)
            json_object_set_new(copies[i], "do_resize", json_true());
    }
}

enum { DEFAULT_FRAME_MIN_TOKENS = 128, DEFAULT_CLIP_TOKENS = 16384, VLLM_MAX_FPS = 30 };

/* A run's limits as qwen-vl-utils has them: on a frame's area, and on that times the pairs of frames. */
typedef struct {
    int64_t token, min, max, total; /* all in pixels */
    bool apply;                     /* or else the processor's own limits on a whole clip do */
} frame_limits;

static frame_limits limits_of(const vl_model_config *config, const vl_video_flags *flags)
{
    const vl_qwen_processor *kind = config->family->details;
    frame_limits limits = {(int64_t)vl_medium_side_multiple(config) * vl_medium_side_multiple(config)};
    limits.max = flags->max_pixels ? flags->max_pixels
                                   : VL_MAX(DEFAULT_FRAME_MAX_TOKENS * limits.token, flags->min_pixels);
    limits.min =
        flags->min_pixels ? flags->min_pixels : VL_MIN(DEFAULT_FRAME_MIN_TOKENS * limits.token, limits.max);
    limits.total = flags->total_pixels ? flags->total_pixels : DEFAULT_CLIP_TOKENS * limits.token;
    limits.apply = !kind->budgets_clips || flags->by_script || flags->min_pixels || flags->max_pixels;
    return limits;
}

/* Whether a long clip's frames can shrink at all. The budget never takes them below 1.05 times the least. */
static bool has_range(frame_limits limits)
{
    return limits.max * 100 >= limits.min * 105;
}

/* A default is written only over another value. Takes `value`. */
static void set_setting(json_t *file, const char *key, json_t *value, bool is_default)
{
    if (!is_default || json_object_get(file, key))
        json_object_set(file, key, value);
    json_decref(value);
}

/* Qwen2-VL's `do_sample_frames` stays off, since its callers pass frames that they have chosen. */
static void set_sampling(json_t *file, const vl_qwen_processor *kind, const vl_video_flags *flags)
{
    int64_t most = flags->max_frames ? flags->max_frames : DEFAULT_MAX_FRAMES;
    set_setting(file, "fps", flags->nframes ? json_null() : vl_rate_document(flags->fps),
                !flags->nframes && flags->fps == DEFAULT_FPS);
    set_setting(file, "num_frames", flags->nframes ? json_integer(flags->nframes) : json_null(),
                !flags->nframes);
    set_setting(file, "min_frames", json_integer(flags->min_frames), flags->min_frames == DEFAULT_MIN_FRAMES);
    set_setting(file, "max_frames", json_integer(most), most == DEFAULT_MAX_FRAMES);
    if (kind->budgets_clips)
        set_setting(file, "do_sample_frames", json_true(), true);
}

/* `max_video_tokens` caps a frame where `size` limits a clip. Otherwise, nine tenths of it cap the clip. */
static void set_cap(json_t *file, const vl_qwen_processor *kind, frame_limits limits)
{
    int64_t tokens = kind->budgets_clips ? VL_MAX(limits.max / limits.token, 1)
                                         : vl_divide_up(10 * limits.total, 9 * limits.token);
    json_object_set_new(file, "cap_pixels_per_frame", json_boolean(kind->budgets_clips || has_range(limits)));
    json_object_set_new(file, "max_video_tokens", json_integer(tokens));
    set_setting(file, "do_resize", json_true(), true);
}

static void record_video(vl_model_documents *documents, const vl_model_config *config,
                         const vl_media_settings *settings)
{
    const vl_qwen_processor *kind = config->family->details;
    frame_limits limits = limits_of(config, &settings->video);
    if (kind->budgets_clips && limits.apply)
        set_limits(documents, config, true, VL_MAX(VL_MIN(limits.min, limits.max * 100 / 105), 1),
                   limits.total * config->tower.temporal_patch_size);
    else
        set_limits(documents, config, true, settings->video_min_pixels, settings->video_max_pixels);
    json_t *copies[] = {vl_documents_processor(documents, true, NULL),
                        documents->files[VL_VIDEO_PROCESSOR_FILE]};
    for (size_t i = 0; i < VL_COUNT(copies); i++) {
        set_sampling(copies[i], kind, &settings->video);
        if (limits.apply)
            set_cap(copies[i], kind, limits);
    }
}

void vl_qwen_record_media(vl_model_documents *documents, const vl_model_config *config,
                          const vl_media_settings *settings)
{
    if (settings->has_videos)
        record_video(documents, config, settings);
    set_limits(documents, config, false, settings->min_pixels, settings->max_pixels);
}

/* Serving */

static void tell_frames(const vl_model_config *config, const vl_video_flags *flags, vl_vllm_media *media)
{
    frame_limits limits = limits_of(config, flags);
    int64_t most = flags->max_frames ? flags->max_frames : DEFAULT_MAX_FRAMES;
    if (limits.apply && !flags->max_frames && !flags->total_pixels) /* a long clip gave up frames */
        most = VL_MIN(most, VL_MAX(limits.total / VL_MAX(limits.min, 1) * config->tower.temporal_patch_size,
                                   flags->min_frames));
    json_int_t fewest = flags->nframes ? flags->nframes : flags->min_frames;
    most = flags->nframes ? flags->nframes : most;
    media->frames = json_pack("{s:o, s:I, s:I}", "fps", vl_rate_document(flags->fps), "min_frames", fewest,
                              "max_frames", (json_int_t)most);
    if (flags->fps > VLLM_MAX_FPS || most > DEFAULT_MAX_FRAMES)
        media->remark =
            "vLLM takes at most 30 frames a second and 768 of a clip, which is fewer than training did.";
}

static json_t *area_entries(int64_t min, int64_t max)
{
    return json_pack("{s:I, s:I}", "min_pixels", (json_int_t)min, "max_pixels", (json_int_t)max);
}

/* Qwen3-VL's processor samples again where vLLM has kept every frame, so it needs the rate too. */
static json_t *video_kwargs(const vl_qwen_processor *kind, const vl_media_settings *settings)
{
    if (!kind->budgets_clips)
        return area_entries(settings->video_min_pixels, settings->video_max_pixels);
    json_t *kwargs =
        json_pack("{s:{s:I, s:I}}", "size", "shortest_edge", (json_int_t)settings->video_min_pixels,
                  "longest_edge", (json_int_t)settings->video_max_pixels);
    if (settings->video.nframes)
        json_object_set_new(kwargs, "num_frames", json_integer(settings->video.nframes));
    else
        json_object_set_new(kwargs, "fps", vl_rate_document(settings->video.fps));
    return kwargs;
}

/* vLLM would apply flat keys to video too, so each kind of media gets its own. */
vl_vllm_media vl_qwen_tell_vllm(const vl_model_config *config, const vl_media_settings *settings)
{
    const vl_qwen_processor *kind = config->family->details;
    const vl_processor_config *files = &config->processor;
    json_t *images = area_entries(settings->min_pixels, settings->max_pixels);
    if (files->images_unresized_by &&
        (settings->min_pixels != files->image.min_pixels || settings->max_pixels != files->image.max_pixels))
        json_object_set_new(images, "do_resize", json_true());
    vl_vllm_media media = {.processor_kwargs = json_pack("{s:o}", "images_kwargs", images)};
    if (!settings->has_videos)
        return media;
    tell_frames(config, &settings->video, &media);
    json_object_set_new(media.processor_kwargs, "videos_kwargs", video_kwargs(kind, settings));
    /* The processor takes `max_video_tokens` from its file alone. A clip that met the budget fills most of
     * it. */
    frame_limits limits = limits_of(config, &settings->video);
    bool met_budget = has_range(limits) && 2 * settings->largest_tokens * limits.token >= limits.total;
    if (limits.apply && (kind->budgets_clips || met_budget))
        media.obstacle = "only a model's own files can limit both a frame and a clip";
    return media;
}

/* Presets */

/* In the order of their ids. */
static const char *const added_tokens[] = {
    "<|endoftext|>",  "<|im_start|>",   "<|im_end|>",     "<|object_ref_start|>", "<|object_ref_end|>",
    "<|box_start|>",  "<|box_end|>",    "<|quad_start|>", "<|quad_end|>",         "<|vision_start|>",
    "<|vision_end|>", "<|vision_pad|>", "<|image_pad|>",  "<|video_pad|>"};

static int first_added(const vl_preset *preset)
{
    enum { TINY_FIRST_ADDED = 992 };
    if (vl_preset_is_tiny(preset))
        return TINY_FIRST_ADDED;
    return preset->vocabulary == VL_QWEN3_5_VOCABULARY ? VL_QWEN3_5_FIRST_ADDED : VL_QWEN_FIRST_ADDED;
}

json_t *vl_qwen_root_entries(const vl_preset *preset, const char *model_type, const char *architecture)
{
    int first = first_added(preset);
    return vl_with_entries(vl_root_entries(preset, model_type, architecture),
                           json_pack("{s:i, s:i, s:i, s:i}", "vision_start_token_id", first + VISION_START,
                                     "vision_end_token_id", first + VISION_END, "image_token_id",
                                     first + IMAGE, "video_token_id", first + VIDEO));
}

json_t *vl_qwen_decoder_entries(const vl_preset *preset, int max_positions)
{
    int first = first_added(preset);
    return vl_decoder_entries(preset, max_positions, first + END_OF_TEXT, first + TURN_END);
}

json_t *vl_qwen_tower_entries(const vl_preset *preset, int patch_size, json_t *widths)
{
    if (!widths)
        widths = json_pack("{s:i, s:i, s:i}", "hidden_size", preset->tower.width, "intermediate_size",
                           preset->tower.mlp_width, "out_hidden_size", preset->decoder.width);
    return vl_with_entries(json_pack("{s:i, s:i, s:i, s:i, s:i}", "depth", preset->tower.layers, "num_heads",
                                     preset->tower.heads, "patch_size", patch_size, "spatial_merge_size", 2,
                                     "temporal_patch_size", 2),
                           widths);
}

vl_status vl_qwen_add_preset_files(const vl_preset *preset, vl_model_documents *documents, vl_error *err)
{
    vl_model_config config;
    VL_TRY(vl_model_config_parse(documents, &config, err));
    const vl_qwen_processor *kind = config.family->details;
    int first = first_added(preset);
    documents->files[VL_GENERATION_FILE] =
        json_pack("{s:i, s:i, s:[ii]}", "bos_token_id", first + END_OF_TEXT, "pad_token_id",
                  first + END_OF_TEXT, "eos_token_id", first + TURN_END, first + END_OF_TEXT);
    int64_t token = (int64_t)vl_medium_side_multiple(&config) * vl_medium_side_multiple(&config);
    bool tiny = vl_preset_is_tiny(preset);
    set_limits(documents, &config, false, tiny ? 4 * token : kind->image_limits[0],
               (tiny ? 256 : 16384) * token);
    if (kind->budgets_clips)
        set_limits(documents, &config, true, 4 * token, (tiny ? 2048 : 24576) * token);
    return VL_OK;
}

static json_t *tokenizer_file(const vl_model_config *config)
{
    return vl_letters_byte_level(added_tokens, VL_COUNT(added_tokens), config->tokens.video - VIDEO,
                                 json_pack("{s:s}", "type", "NFC"), vl_qwen_pre_tokenizer());
}

vl_status vl_qwen_write_tokenizer(const vl_model_config *config, const char *folder, vl_error *err)
{
    const char *template = config->family->chat_template;
    VL_TRY(vl_tokenizer_file_write(folder, "tokenizer.json", tokenizer_file(config), err));
    VL_TRY(vl_tokenizer_file_write(folder, "chat_template.json",
                                   json_pack("{s:s}", "chat_template", template), err));
    return vl_tokenizer_file_write(folder, "tokenizer_config.json",
                                   json_pack("{s:s, s:s, s:s, s:n, s:s}", "tokenizer_class", "Qwen2Tokenizer",
                                             "eos_token", "<|im_end|>", "pad_token", "<|endoftext|>",
                                             "unk_token", "chat_template", template),
                                   err);
}
