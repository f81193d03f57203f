/* Lists the data set on the hub that --model_name_or_path names, fetches all of it, and prints its folder. */
#include "shared/hub/repository.h"
#include "shared/options/program/program.h"

#include <stdio.h>

static vl_status fetch(vl_settings *settings, vl_error *err)
{
    vl_repository *dataset;
    vl_repository_name name = {VL_HUB_DATASET, settings->model.model_name_or_path};
    VL_TRY(vl_repository_open(&name, &dataset, err));
    vl_strings files = {0};
    vl_status status = vl_repository_list(dataset, &files, err);
    if (status == VL_OK)
        status = vl_repository_fetch(dataset, &files, VL_FETCH_ALL, err);
    puts(vl_repository_folder(dataset));
    vl_strings_free(&files);
    vl_repository_close(dataset);
    return status;
}

int main(int argc, char **argv)
{
    static const vl_command commands[] = {{"dataset", "Prints the folder", fetch, "model", .example = ""}};
    return vl_program_main(&(vl_program){"repository", "", "", commands, VL_COUNT(commands)}, argc, argv);
}
