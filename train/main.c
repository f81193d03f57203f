/* vltune-train: the program that owns the model and the device. */
#include "kernels/kernels.h"
#include "shared/model/adapted.h"
#include "shared/options/program/program.h"
#include "train/checkpoint/result.h"
#include "train/inference/inference.h"
#include "train/loop/commands.h"
#include "train/page/report.h"
#include "train/weights/commands.h"

#define RUNNING "device|pack_tokens|memory_limit_gib|zero_stage|ddp_timeout|fp8|seed|output_dir"
#define GENERATING                                                                 \
    "metrics|max_new_tokens|do_sample|temperature|top_k|top_p|repetition_penalty|" \
    "max_num_seqs|kv_cache_tokens"
#define PREDICTING \
    "num_return_sequences|logprobs|output_file|output_format|allow_changes|dump_logits|prompt|image|video"

enum { MODEL_AND_DATA = VL_MODEL_OPTIONS | VL_DATA_OPTIONS | VL_SERVICE_OPTIONS | VL_TUNING_OPTIONS };

static const vl_command commands[] = {
    {"", "Train a model, or resume the run in --output_dir", vl_train_command, VL_ALL_OPTIONS,
     .options = "preset|" GENERATING, .find_model = vl_adapter_find_base},
    {"eval", "Print a model's loss and metrics on the data", vl_eval_command,
     (vl_option_groups)MODEL_AND_DATA,
     .options = RUNNING "|loss_reduction|per_device_eval_batch_size|html|" GENERATING,
     .required = "model_name_or_path", .find_model = vl_find_tuned_model},
    {"predict", "Print a model's answers or classes for the data, as JSON lines", vl_predict_command,
     (vl_option_groups)MODEL_AND_DATA,
     .options = "device|pack_tokens|memory_limit_gib|fp8|profile|seed|output_dir|" GENERATING "|" PREDICTING,
     .required = "model_name_or_path", .find_model = vl_find_tuned_model, .implies = "answers_optional"},
    {"init", "Write a model with random weights and a working tokenizer", vl_init_command,
     .options = "preset|decoder_layers|tower_layers|output_dir|seed", .required = "preset|output_dir"},
    {"merge", "Fold an adapter into its model", vl_merge_command, VL_MODEL_OPTIONS, .options = "output_dir",
     .required = "model_name_or_path|adapter|output_dir", .find_model = vl_adapter_find_base},
    {"report", "Write one page about the run in a folder: report DIR", vl_report_command, .options = "html",
     .required = "output_dir", .operand = "output_dir"},
};

int main(int argc, char **argv)
{
    vl_program program = {"vltune-train", "Fine-tunes vision-language models",
                          vl_cuda_built() ? "CPU, CUDA" : "CPU", commands, VL_COUNT(commands)};
    vl_tune_allocator();
    return vl_program_main(&program, argc, argv);
}
