#include "prep/video/module.h"

#include "shared/files/files.h"

#include <dlfcn.h>
#include <pthread.h>
#include <stdlib.h>

/* A process loads a library once, so these are per process. They never change after load(). */
static const vl_video_module *loaded;
static vl_error failure;

static vl_status open_module(const char *path, vl_error *err)
{
    void *library = dlopen(path, RTLD_NOW | RTLD_LOCAL);
    void *start = library ? dlsym(library, "vl_video_module_start") : NULL;
    if (!start)
        return vl_fail(err, VL_FAILED,
                       "video, GIF and BMP need the FFmpeg module (%s); install libavformat-dev, "
                       "libavcodec-dev and libswscale-dev, and build again",
                       dlerror());
    const vl_video_module *module = ((const vl_video_module *(*)(void))start)();
    if (module->version != VL_VIDEO_MODULE_VERSION)
        return vl_fail(err, VL_FAILED, "%s belongs to another version of vltune; install both again", path);
    loaded = module;
    return VL_OK;
}

static void load(void)
{
    char *path = vl_path_beside_program("../lib/vltune/libvltune-video.so");
    open_module(path, &failure);
    free(path);
}

vl_status vl_video_module_get(const vl_video_module **module, vl_error *err)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, load);
    *module = loaded;
    return loaded ? VL_OK : vl_fail(err, VL_FAILED, "%s", failure.message);
}
