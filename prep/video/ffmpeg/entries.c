#include "prep/video/ffmpeg/entries.h"

#include <libavutil/log.h>

const vl_video_module *vl_video_module_start(void)
{
    static const vl_video_module module = {VL_VIDEO_MODULE_VERSION, vl_ffmpeg_scan, vl_ffmpeg_decode,
                                           vl_ffmpeg_decode_picture};
    av_log_set_level(AV_LOG_QUIET); /* its lines name no file, and every failure gets a message of ours */
    return &module;
}
