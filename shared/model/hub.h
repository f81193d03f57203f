/* Which files of a model on the hub are fetched. */
#pragma once

#include "shared/model/folder.h"

/* vl_model_folder, for a name on the hub. */
vl_status vl_model_fetch(const vl_model_options *options, vl_model_files files, char **folder, vl_error *err);
