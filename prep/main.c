/* vltune-prep: turns data files into samples and packs. */
#include "prep/cache/cache.h"
#include "prep/commands/commands.h"
#include "prep/serve/commands.h"
#include "shared/model/adapted.h"
#include "shared/model/carried.h"
#include "shared/options/program/program.h"

#define SAMPLES VL_SAMPLE_TOPICS "|augmentation"
#define CLASSES "labels|default_labels|num_labels"
#define COMMON "|model_name_or_path|data_path|image_folder|columns|max_pixels|model_max_length|threads|config"
#define EXAMPLE "--model_name_or_path Qwen/Qwen2-VL-2B-Instruct --data_path chat.jsonl"

static vl_status find_model(vl_settings *settings, vl_error *err)
{
    VL_TRY(vl_adapter_find_base(settings, err));
    return vl_carried_flags_presume(settings, err);
}

// clang-format off
static const vl_command commands[] = {
    {"check", "Decode every record; list the bad ones, then counts and lengths", vl_check_command, SAMPLES, CLASSES,
     COMMON, EXAMPLE, .required = "model_name_or_path", .find_model = find_model},
    {"show", "Print one sample with its trained tokens marked", vl_show_command, SAMPLES, CLASSES "|record|html|seed",
     "record|html" COMMON, EXAMPLE " --record 0", .required = "model_name_or_path", .find_model = find_model},
    {"serve", "Serve packs to any number of trainers", vl_serve_command, SAMPLES "|serve|keys", CLASSES "|lmdb|prefetch_mib",
     "bind|keys|lmdb" COMMON, EXAMPLE, .find_model = find_model},
    {"dump", "Write each record's tensors, as transformers takes them", vl_dump_command, SAMPLES, CLASSES "|record|seed",
     "output_dir|record" COMMON, EXAMPLE " --output_dir dump", .required = "model_name_or_path|output_dir", .find_model = find_model},
    {"bench", "Measure how fast this host makes samples", vl_bench_command, SAMPLES, CLASSES "|seconds|samples|shuffle",
     "seconds|samples" COMMON, EXAMPLE " --threads 1", .required = "model_name_or_path", .find_model = find_model},
    {"cache", "Build or complete the LMDB cache, or a part of it", vl_cache_command, SAMPLES "|cache", CLASSES,
     "lmdb|shard|cache_pixels" COMMON, EXAMPLE " --lmdb cache", .required = "model_name_or_path|lmdb", .find_model = find_model},
    {"keygen", "Make the keys that a non-loopback address needs", vl_keygen_command,
     .example = "--output_dir keys", .required = "output_dir"},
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
