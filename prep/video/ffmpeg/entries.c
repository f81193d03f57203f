#include "prep/video/ffmpeg/entries.h"

#include <libavutil/log.h>

/* Its lines name no file, and every failure gets a message of ours. */
__attribute__((constructor)) static void silence_ffmpeg(void)
{
    av_log_set_level(AV_LOG_QUIET);
}

const vl_video_module *vl_video_module_start(void)
{
    static const vl_video_module module = {VL_VIDEO_MODULE_VERSION, vl_ffmpeg_scan, vl_ffmpeg_decode};
    return &module;
}

const vl_picture_module *vl_picture_module_start(void)
{
    static const vl_picture_module module = {VL_PICTURE_MODULE_VERSION, NULL, vl_ffmpeg_decode_picture};
    return &module;
}
