/* The commands that look at data. */
#pragma once

#include "shared/options/settings.h"

vl_status vl_check_command(vl_settings *settings, vl_error *err);
vl_status vl_show_command(vl_settings *settings, vl_error *err);
vl_status vl_dump_command(vl_settings *settings, vl_error *err);
vl_status vl_bench_command(vl_settings *settings, vl_error *err);
