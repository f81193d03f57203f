/* Prints an index as JSON: `index FLAGS...` that of a data set, `index FILE` a stored one. */
#include "prep/dataset/dataset.h"
#include "prep/dataset/indexing/index_file.h"
#include "shared/base/log.h"
#include "shared/options/program/program.h"

static void print_index(const vl_index *index)
{
    vl_buffer out = {0};
    vl_buffer_append_text(&out, "{\"summary\": ");
    vl_summary_write(&index->summary, &out);
    for (int split = 0; split < VL_SPLITS; split++) {
        vl_buffer_printf(&out, ", \"%s\": [", split ? "eval" : "train");
        for (int64_t i = 0; i < index->summary.splits[split].samples; i++)
            vl_buffer_printf(&out, "%s%u", i ? ", " : "", index->members[split][i]);
        vl_buffer_append_text(&out, "]");
    }
    vl_buffer_append_text(&out, ", \"sizes\": [");
    for (int64_t i = 0; i < index->summary.records; i++) {
        const vl_record_size *size = &index->sizes[i];
        vl_buffer_printf(&out,
                         "%s{\"tokens\": %d, \"labels\": %d, \"patches\": %d, \"class\": %d, \"length\": %d, "
                         "\"cost\": %.0f}",
                         i ? ", " : "", size->tokens, size->labels, size->patches, size->class_number,
                         size->length, size->cost);
    }
    printf("%s]}\n", out.data);
    vl_buffer_free(&out);
}

static vl_status print_stored(const char *path, vl_error *err)
{
    vl_index_file store = {.path = vl_copy_text(path), .lock = -1};
    vl_index_file_part part = VL_PART_STAMPS;
    vl_buffer bytes = {0};
    bool sound = vl_index_file_begin_reading(&store);
    while (sound && part != VL_PART_INDEX)
        sound = vl_index_file_read(&store, &part, &bytes);
    vl_index index = {0};
    vl_status status =
        sound ? vl_index_read(bytes.data, bytes.size, &index, err) : vl_fail(err, VL_FAILED, "unreadable");
    if (status == VL_OK)
        print_index(&index);
    vl_index_free(&index);
    vl_buffer_free(&bytes);
    vl_index_file_close(&store);
    return status;
}

static vl_status print_built(int count, char **arguments, vl_error *err)
{
    vl_settings settings;
    vl_dataset *dataset = NULL;
    vl_settings_init(&settings);
    vl_status status = vl_settings_parse(&settings, count, arguments, err);
    if (status == VL_OK)
        status = vl_dataset_open(&settings, &dataset, err);
    if (status == VL_OK)
        print_index(vl_dataset_index(dataset));
    vl_dataset_close(dataset);
    vl_settings_free(&settings);
    return status;
}

int main(int argc, char **argv)
{
    vl_error err;
    vl_status status = argc == 2 ? print_stored(argv[1], &err) : print_built(argc - 1, argv + 1, &err);
    if (status != VL_OK)
        vl_log_error(&err);
    return vl_exit_code(status);
}
