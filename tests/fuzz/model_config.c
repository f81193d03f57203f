/* A model's JSON files. The input stands for all of them at once. */
#include "shared/model/documents.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    json_t *file = json_loadb((const char *)data, size, JSON_ALLOW_NUL, NULL);
    vl_model_documents documents = {{file, file, file, file, file}};
    vl_model_config config;
    vl_error err;
    if (json_is_object(file) && vl_model_config_parse(&documents, &config, &err) == VL_OK) {
        int32_t side = vl_medium_smallest_side(&config);
        VL_ASSERT(vl_medium_tokens(&config, &(vl_medium){.frames = 1, .height = side, .width = side}) > 0);
        VL_ASSERT(config.decoder.head_size > 0 && config.tower.head_size > 0);
    }
    json_decref(file);
    return 0;
}
