#include "shared/files/module.h"

#include "shared/files/files.h"

#include <dlfcn.h>
#include <pthread.h>
#include <stdlib.h>

static void load(vl_lazy_module *module)
{
    char *name = vl_format("../lib/vltune/%s", module->file), *path = vl_path_beside_program(name);
    void *library = dlopen(path, RTLD_NOW | RTLD_LOCAL);
    void *start = library ? dlsym(library, module->symbol) : NULL;
    const int *version = start ? ((const void *(*)(void))start)() : NULL;
    if (!version)
        module->failure = vl_format("%s, and build again (%s)", module->advice, dlerror());
    else if (*version != module->version)
        module->failure = vl_format("%s belongs to another version of vltune; install both again", path);
    else
        module->entries = version;
    free(path);
    free(name);
}

vl_status vl_module_get(vl_lazy_module *module, const void **entries, vl_error *err)
{
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    pthread_mutex_lock(&lock);
    if (!module->entries && !module->failure)
        load(module);
    pthread_mutex_unlock(&lock);
    *entries = module->entries;
    return *entries ? VL_OK : vl_fail(err, VL_FAILED, "%s", module->failure);
}
