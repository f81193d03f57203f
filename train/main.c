/* vltune-train: the program that owns the model and the device. */
#include "kernels/kernels.h"
#include "shared/model/adapted.h"
#include "shared/options/program/program.h"
#include "train/checkpoint/result.h"
#include "train/inference/inference.h"
#include "train/loop/commands.h"
#include "train/page/report.h"
#include "train/weights/commands.h"

#define MODEL_AND_DATA VL_SAMPLE_TOPICS "|hosts|keys|generation"
#define RUNNING \
    "lmdb|bits|quant_type|double_quant|device|pack_tokens|memory_limit_gib|fp8|seed|output_dir|metrics"

// clang-format off
static const vl_command commands[] = {
    {"", "Train a model, or resume the run in --output_dir", vl_train_command,
     MODEL_AND_DATA "|augmentation|training|optimizer|freezing|lora|loss|classes|preferences|rewards|memory|planning|sharding|logging|"
     "evaluation|saving|accepted",
     .options = "preset|lmdb",
     .common = "model_name_or_path|data_path|output_dir|val_size|max_pixels|lora_enable|bits|freeze_vision_tower|"
               "learning_rate|num_train_epochs|per_device_train_batch_size|metrics|task|dry_run|config|recipe",
     .example = "--model_name_or_path Qwen/Qwen2-VL-2B-Instruct --data_path chat.jsonl --output_dir out\n"
                "--config run.yaml --lora_enable --dry_run --gpu rtx4090",
     .find_model = vl_adapter_find_base},
    {"eval", "Print a model's loss and metrics on the data", vl_eval_command, MODEL_AND_DATA "|preferences|rewards",
     .options = RUNNING "|zero_stage|ddp_timeout|loss_reduction|per_device_eval_batch_size|html|labels|num_labels|"
                "loss_type|label_smoothing_factor",
     .common = "model_name_or_path|adapter|data_path|metrics|max_new_tokens|html|max_samples|bits|device|config",
     .example = "--model_name_or_path out --data_path test.jsonl --metrics exact_match,anls",
     .required = "model_name_or_path", .find_model = vl_find_tuned_model},
    {"predict", "Print a model's answers or classes for the data, as JSON lines", vl_predict_command,
     MODEL_AND_DATA "|predict", .options = RUNNING "|profile|allow_changes",
     .common = "model_name_or_path|adapter|data_path|output_file|image|video|prompt|max_new_tokens|do_sample|"
               "temperature|metrics|bits|device|config",
     .example = "--model_name_or_path out --data_path test.jsonl --output_file answers.jsonl\n"
                "--model_name_or_path out --image a.jpg --prompt 'Who is this?'",
     .required = "model_name_or_path", .find_model = vl_find_tuned_model, .implies = "answers_optional"},
    {"init", "Write a model with random weights and a working tokenizer", vl_init_command,
     .options = "preset|decoder_layers|tower_layers|output_dir|seed", .required = "preset|output_dir",
     .example = "--preset qwen3-vl-tiny --output_dir tiny"},
    {"merge", "Fold an adapter into its model", vl_merge_command, "model", .options = "output_dir|save_precision",
     .example = "--adapter lora --output_dir merged",
     .required = "model_name_or_path|adapter|output_dir", .find_model = vl_adapter_find_base},
    {"report", "Write one page about the run in a folder: report DIR", vl_report_command, .options = "html",
     .example = "out", .required = "output_dir", .operand = "output_dir"},
};
// clang-format on

int main(int argc, char **argv)
{
    vl_program program = {"vltune-train", "Fine-tunes vision-language models",
                          vl_cuda_built() ? "CPU, CUDA" : "CPU", commands, VL_COUNT(commands)};
    vl_tune_allocator();
    return vl_program_main(&program, argc, argv);
}
