/* Readers for what the processor files of all families say, as transformers 5.17 reads it. */
#pragma once

#include "shared/model/documents.h"
#include "shared/model/fields.h"

/* The settings for pictures or for video. */
typedef struct {
    vl_fields fields;
    const char *file;
    vl_processor_config *processor;
} vl_processor_file;

typedef void vl_processor_reader(const vl_processor_file *self, const vl_model_config *config);

/* Has `read` fill `config->processor` from one of the two. An error names the file. */
vl_status vl_read_processor_file(const vl_model_documents *documents, bool video, vl_processor_reader *read,
                                 vl_model_config *config, vl_error *err);

/* To transformers, a null is off, and only an absent key has the default. */
bool vl_setting_is_on(vl_fields settings, const char *key, bool by_default);
/* `key` may be NULL. The first one stays. */
void vl_note_unmet(const vl_processor_file *self, vl_media_aspect aspect, const char *key, const char *cause);
/* A key that repeats a size of config.json must agree with it. */
void vl_check_repeated_size(vl_fields settings, const char *key, int32_t expected);

typedef struct {
    float mean[3], deviation[3];
} vl_colours;

extern const vl_colours vl_clip_colours, vl_half_colours;

void vl_read_image_colours(const vl_processor_file *self, const vl_colours *fallback);
/* The trainer normalises all media alike, so this notes where video's colours differ from pictures'. */
void vl_compare_video_colours(const vl_processor_file *self, const vl_colours *fallback);
json_t *vl_colour_document(const float colour[3]);

/* One of Pillow's filters, as the only one that a family resizes with. */
typedef struct {
    int number;
    const char *cause; /* of refusing any other */
} vl_required_filter;

extern const vl_required_filter vl_bicubic_required;

bool vl_has_filter(vl_fields settings, const vl_required_filter *filter);
void vl_require_filter(vl_fields settings, const vl_required_filter *filter);

json_t *vl_rate_document(double fps); /* an integer, if it is whole */

/* For a tower that takes frames of one size. */
void vl_set_fixed_limits(vl_model_config *config);
