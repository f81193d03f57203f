/* Random changes to a training picture. Each is a pure function of its key (shared/base/random.h). */
#pragma once

#include "prep/image/resample/resize.h"

typedef struct {
    double min_scale; /* the least share of the area that the crop keeps; 0 means no crop */
    bool flip;        /* left to right, half of the time */
    bool rand_augment;
    bool keeps_places; /* RandAugment may not shear, shift or turn */
    vl_box kept;       /* what every crop must hold; may be empty */
} vl_augment_rule;

/* Widens `kept` to hold this box too. */
void vl_augment_keep(vl_augment_rule *rule, vl_box box);

/* The part to keep of a picture of this size. */
vl_box vl_augment_crop(const vl_augment_rule *rule, vl_extent size, uint64_t key);
bool vl_augment_flips(const vl_augment_rule *rule, uint64_t key);
/* What follows the crop and its resize, with the same key: the flip, then RandAugment. */
void vl_image_augment(vl_image *image, const vl_augment_rule *rule, uint64_t key);
