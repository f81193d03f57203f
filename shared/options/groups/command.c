#include "shared/options/groups/command.h"

#define FIELD(name) offsetof(vl_command_options, name)

// clang-format off
static const vl_option rows[] = {
    {"config", VL_PATH, FIELD(config), .aliases = "c", .help = "A YAML or JSON file of options; flags override it, and ${key} stands for another key's value"},
    {"recipe", VL_TEXT, FIELD(recipe), .help = "Take another project's flags and data: llama-factory, ms-swift, aguvis, streaming-vlm, qwen-vl-finetune, qwen-vl-cls, olmocr or mplug-owl"},
    {"print_config", VL_SWITCH, FIELD(print_config), "false", .help = "Print the merged configuration, and the flags that it comes to, and stop"},
    {"record", VL_INT, FIELD(record), "0", .help = "The record, counted from 0"},
    {"html", VL_PATH, FIELD(html), .help = "The page to write; that of show has the images as the model sees them, and that of eval the worst answers"},
    {"seconds", VL_FLOAT, FIELD(seconds), "5", .help = "How long to measure"},
    {"samples", VL_INT, FIELD(samples), .help = "Measure this many samples instead, however long that takes"},
    {"preset", VL_TEXT, FIELD(preset), .help = "The family and size, such as qwen2-vl-2b or qwen2-vl-tiny"},
    {"decoder_layers", VL_INT, FIELD(decoder_layers), "0", .max = 1024, .help = "Give the decoder this many layers; 0 keeps the preset's"},
    {"tower_layers", VL_INT, FIELD(tower_layers), "0", .max = 1024, .help = "Give the vision tower this many layers; 0 keeps the preset's"},
    {"max_new_tokens", VL_INT, FIELD(max_new_tokens), "512", .min = 1, .max = 1 << 17, .aliases = "max_completion_length", .help = "The longest answer, in tokens"},
    {"max_num_seqs", VL_INT, FIELD(max_num_seqs), "0", .max = 4096, .help = "The most answers that are generated at once; 0 means 256 on a GPU and 32 on the CPU, as far as memory allows"},
    {"kv_cache_tokens", VL_INT, FIELD(kv_cache_tokens), "0", .max = 1 << 30, .help = "The KV cache's size in tokens, but no less than one answer needs; 0 leaves it to the memory plan"},
    {"do_sample", VL_SWITCH, FIELD(do_sample), "false", .help = "Draw each token at random, by --seed, in place of taking the likeliest"},
    {"temperature", VL_FLOAT, FIELD(temperature), "1", .min = 1e-6, .help = "Divide the logits by this before drawing"},
    {"top_k", VL_INT, FIELD(top_k), "50", .minus_one_is_zero = true, .help = "Draw among this many likeliest tokens; 0 means all, and is the default of --task grpo"},
    {"top_p", VL_FLOAT, FIELD(top_p), "1", .max = 1, .help = "Draw among the likeliest tokens that together reach this probability"},
    {"repetition_penalty", VL_FLOAT, FIELD(repetition_penalty), .min = 1e-6, .help = "Above 1, makes tokens that have appeared less likely; by default the model's, or 1"},
    {"num_return_sequences", VL_INT, FIELD(num_return_sequences), "1", .min = 1, .max = 1024, .help = "Draw this many answers to each record, a line for each"},
    {"logprobs", VL_SWITCH, FIELD(logprobs), "false", .help = "Add each answer's token ids and their log-probabilities"},
    {"output_file", VL_PATH, FIELD(output_file), .help = "Write the lines here; the same command continues a run that stopped"},
    {"output_format", VL_CHOICE, FIELD(output_format), "answers", .choices = "answers|records", .help = "With records, each line is the prompt and its answer as training data"},
    {"dump_logits", VL_PATH, FIELD(dump_logits), .help = "Write each answer's ids and logits to RECORD-SEQUENCE.safetensors in this folder"},
    {"prompt", VL_TEXT, FIELD(prompt), .help = "Ask this one question in place of reading data, and print the answer as it is written"},
    {"image", VL_PATHS, FIELD(image), .help = "The pictures of --prompt"},
    {"video", VL_PATHS, FIELD(video), .help = "The clips of --prompt"},
};
// clang-format on

const vl_option_group vl_command_group = {rows, VL_COUNT(rows)};
