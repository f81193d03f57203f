/* A model family: all that sets it apart from the others. Each has a file in shared/families/, and a row in
 * the table there. Other code reads these fields and the configuration, and never asks which family it has.
 */
#pragma once

#include "shared/model/documents.h"
#include "shared/model/fields.h"

/* Tensors whose names begin with `stored` in a file begin with `in_memory` in transformers 5. */
typedef struct {
    const char *stored, *in_memory;
} vl_rename;

typedef struct {
    int layers, width, mlp_width, heads;
} vl_stack_sizes;

/* The sizes of a published model, or of a tiny one. */
typedef struct {
    const char *name;
    vl_stack_sizes decoder;
    int key_value_heads, vocabulary;
    bool tied;
    vl_stack_sizes tower;
    const void *details; /* for the family's `describe_preset` */
} vl_preset;

/* The flags that chose and sized a run's frames. One that has no default is 0 unless it was given. */
typedef struct {
    double fps;
    int64_t nframes, min_frames, max_frames;
    int64_t min_pixels, max_pixels, total_pixels;
    bool by_script; /* the pixel rule is not the family's own */
} vl_video_flags;

/* How a run prepared pictures and video. Zero keeps what the processor's files say. */
typedef struct {
    int64_t min_pixels, max_pixels, video_min_pixels, video_max_pixels;
    vl_tiling_config tiling; /* all of it counts, if it has a longest edge */
    bool has_videos;
    vl_video_flags video;
    int64_t largest_tokens; /* of any sample */
} vl_media_settings;

/* What vLLM must be told, to prepare media as a run did. Each may be NULL; the JSON is the caller's. */
typedef struct {
    json_t *frames;           /* for its video loader, which reads no processor file */
    json_t *processor_kwargs; /* for an adapter, whose processor files it does not read */
    const char *obstacle;     /* what those cannot say, to follow "since" */
    const char *remark;       /* a sentence on what it cannot do at all */
} vl_vllm_media;

/* How transformers' model takes `pixel_values`. */
typedef enum { VL_PIXELS_AS_PATCHES, VL_PIXELS_AS_FRAMES } vl_pixel_layout;

/* How a model gives places in a picture. */
typedef struct {
    const char *description; /* to follow "coordinates" */
    int32_t scale;           /* what a whole side measures; 0 means its pixels as the model sees it */
    const char *format;      /* a row of the table in prep/samples/boxes.c */
} vl_coordinates;

enum { VL_USUAL_BOX_SCALE = 1000 }; /* of a record's "objects", in a family without coordinates */

struct vl_family {
    const char *name, *model_type;

    /* Fills the decoder, the tower and the tokens from config.json. `text` is its part for the decoder. */
    void (*read)(vl_fields root, vl_fields text, vl_model_config *config);
    /* Then fills `config->processor`. An error names the file. */
    vl_status (*read_processor)(const vl_model_documents *documents, vl_model_config *config, vl_error *err);
    /* Writes a run's settings into the processor's files. NULL if they hold none. */
    void (*record_media)(vl_model_documents *documents, const vl_model_config *config,
                         const vl_media_settings *settings);

    /* Rows of the tables in train/model/towers/, prep/samples/pixels/ and prep/chat/. The
     * built-in template may be NULL. */
    const char *tower, *pixel_rule, *media_form, *template;
    vl_pixel_layout pixel_layout;
    const char *chat_template; /* in Jinja, for folders that lack one; if NULL, a folder's is not used */

    const char *decoder_prefix, *head_name;
    const vl_rename *renames; /* the first that fits applies; ends with {0}; may be NULL */
    bool publishes_stored_names;
    const char *unused_prefix; /* of stored tensors that training only copies to its output; may be NULL */

    const vl_preset *presets; /* ends with {0} */
    /* Makes a preset's config.json and the files beside it. */
    vl_status (*describe_preset)(const vl_family *family, const vl_preset *preset,
                                 vl_model_documents *documents, vl_error *err);
    vl_status (*write_preset_tokenizer)(const vl_model_config *config, const char *folder, vl_error *err);

    const vl_coordinates *coordinates; /* NULL if they are not known */
    /* NULL if vLLM does not serve the family. */
    vl_vllm_media (*tell_vllm)(const vl_model_config *config, const vl_media_settings *settings);

    const void *details; /* for functions that several families share */
};

extern const vl_family *const vl_families[]; /* ends with NULL */
