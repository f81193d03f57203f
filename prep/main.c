/* vltune-prep: turns data files into samples and packs. */
#include "prep/cache/cache.h"
#include "prep/commands/commands.h"
#include "prep/serve/commands.h"
#include "shared/model/adapted.h"
#include "shared/model/carried.h"
#include "shared/options/program/program.h"

#define MODEL_AND_DATA (VL_MODEL_OPTIONS | VL_DATA_OPTIONS)

static vl_status find_model(vl_settings *settings, vl_error *err)
{
    VL_TRY(vl_adapter_find_base(settings, err));
    return vl_carried_flags_presume(settings, err);
}

// clang-format off
static const vl_command commands[] = {
    {"serve", "Serve packs to any number of trainers", vl_serve_command, MODEL_AND_DATA | VL_SERVICE_OPTIONS, .find_model = find_model},
    {"check", "Decode every record; list the bad ones, then counts and lengths", vl_check_command, MODEL_AND_DATA, .required = "model_name_or_path", .find_model = find_model},
    {"show", "Print one sample with its trained tokens marked", vl_show_command, MODEL_AND_DATA, "record|html|seed", "model_name_or_path", .find_model = find_model},
    {"dump", "Write each record's tensors, as transformers takes them", vl_dump_command, MODEL_AND_DATA, "output_dir|record|seed", "model_name_or_path|output_dir", .find_model = find_model},
    {"bench", "Measure how fast this host makes samples", vl_bench_command, MODEL_AND_DATA, "seconds", "model_name_or_path", .find_model = find_model},
    {"cache", "Build or complete the LMDB cache, or a part of it", vl_cache_command, MODEL_AND_DATA | VL_SERVICE_OPTIONS, .required = "model_name_or_path|lmdb", .find_model = find_model},
    {"keygen", "Make the keys that a non-loopback address needs", vl_keygen_command, 0, "output_dir", "output_dir"},
};
// clang-format on

int main(int argc, char **argv)
{
    static const vl_program program = {"vltune-prep",
                                       "Turns data files into packed samples for vltune-train.", "cpu",
                                       commands, VL_COUNT(commands)};
    vl_tune_allocator();
    return vl_program_main(&program, argc, argv);
}
