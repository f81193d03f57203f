/* How pictures are cut into tiles of the tower's image_size, and video is sampled, in a family that does so.
 */
#pragma once

#include <stdbool.h>
#include <stdint.h>

/* All 0 in other families. */
typedef struct {
    int32_t longest_edge; /* a picture's longer side is brought to this first, even upwards */
    bool keeps_size;      /* that first step is left out */
    bool splits_images;   /* or else a picture is one tile */
    /* A frame of video is brought to this edge, and then to one tile. All 0 if the model takes no video. */
    int32_t video_longest_edge, max_frames;
    double fps;
} vl_tiling_config;
