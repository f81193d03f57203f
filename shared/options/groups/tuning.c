#include "shared/options/groups/tuning.h"

#define FIELD(name) offsetof(vl_tuning_options, name)

// clang-format off
static const vl_option rows[] = {
    {"freeze_llm", VL_SWITCH, FIELD(freeze_llm), "false", .changes_results = true,
     .help = "Keep the decoder, its embedding and its output layer as they are; true by default with --lora_enable"},
    {"freeze_vision_tower", VL_SWITCH, FIELD(freeze_vision_tower), "false", .changes_results = true,
     .help = "Keep the vision tower, without its merger, as it is; true by default with --lora_enable"},
    {"freeze_merger", VL_SWITCH, FIELD(freeze_merger), "false", .changes_results = true,
     .help = "Keep the layers between tower and decoder as they are; true by default with --lora_enable"},
    {"unfreeze_topk_llm", VL_INT, FIELD(unfreeze_topk_llm), "0", .changes_results = true,
     .help = "Train this many last layers of a frozen decoder"},
    {"unfreeze_topk_vision", VL_INT, FIELD(unfreeze_topk_vision), "0", .changes_results = true,
     .help = "Train this many last blocks of a frozen tower"},
    {"modules_to_save", VL_PATTERNS, FIELD(modules_to_save), .changes_results = true,
     .help = "Modules to train in full although their part is frozen, by name or pattern"},

    {"lora_enable", VL_SWITCH, FIELD(lora_enable), "false", .changes_results = true,
     .help = "Train low-rank adapters, and save them in peft's format"},
    {"lora_rank", VL_INT, FIELD(lora_rank), "16", .min = 1, .max = 4096, .aliases = "lora_r", .changes_results = true,
     .help = "The adapters' rank"},
    {"lora_alpha", VL_FLOAT, FIELD(lora_alpha), .changes_results = true,
     .help = "An adapter's output is scaled by alpha / rank; twice the rank by default"},
    {"use_rslora", VL_SWITCH, FIELD(use_rslora), "false", .changes_results = true,
     .help = "Scale an adapter's output by alpha / sqrt(rank) instead"},
    {"loraplus_lr_ratio", VL_FLOAT, FIELD(loraplus_lr_ratio), "0", .changes_results = true,
     .help = "LoRA+: the adapters' B matrices, and any trained vectors, learn at this many times the rate; 0 is off"},
    {"loraplus_lr_embedding", VL_FLOAT, FIELD(loraplus_lr_embedding), "1e-6", .changes_results = true,
     .help = "With --loraplus_lr_ratio, the learning rate of an embedding's adapter"},
    {"lora_dropout", VL_FLOAT, FIELD(lora_dropout), "0", .max = 0.99, .changes_results = true,
     .help = "Dropout on the adapters' inputs"},
    {"lora_target_modules", VL_PATTERNS, FIELD(lora_target_modules), .changes_results = true,
     .help = "Modules to adapt: ends of names, patterns, all-linear or all; by default the layers' projections"},
    {"lora_exclude_modules", VL_LIST, FIELD(lora_exclude_modules), .aliases = "lora_namespan_exclude", .changes_results = true,
     .help = "Adapt no module whose name contains one of these"},
    {"num_lora_modules", VL_INT, FIELD(num_lora_modules), "-1", .min = -1, .changes_results = true,
     .help = "If positive, adapt only the last so many targets"},
    {"lora_bias", VL_CHOICE, FIELD(lora_bias), "none", .choices = "none|all|lora_only", .changes_results = true,
     .help = "Which biases train beside the adapters"},
    {"vision_lora", VL_SWITCH, FIELD(vision_lora), "false", .changes_results = true,
     .help = "Adapt the vision tower and its merger too"},
    {"lora_anywhere", VL_SWITCH, FIELD(lora_anywhere), "false", .changes_results = true,
     .help = "Let a target reach every module of its name, as in peft; unlike --vision_lora, the tower need have none"},
    {"use_dora", VL_UNUSED, .choices = "false", .help = "DoRA is not supported"},

    {"bits", VL_INT, FIELD(bits), "16", .min = 4, .max = 16, .changes_results = true,
     .help = "4 or 8 quantises the decoder's frozen projections while loading"},
    {"quant_type", VL_CHOICE, FIELD(quant_type), "nf4", .choices = "nf4|fp4", .changes_results = true,
     .help = "The code of --bits 4"},
    {"double_quant", VL_SWITCH, FIELD(double_quant), "true", .changes_results = true,
     .help = "With --bits 4, quantise the blocks' scales too"},
    {"quantize_vision_tower", VL_SWITCH, FIELD(quantize_vision_tower), "false", .changes_results = true,
     .help = "Let --bits quantise the frozen projections of the tower's blocks too"},

    {"label_smoothing_factor", VL_FLOAT, FIELD(label_smoothing_factor), "0", .max = 1, .changes_results = true,
     .help = "Spread this share of each target over all tokens or classes"},
    {"router_aux_loss_coef", VL_FLOAT, FIELD(router_aux_loss_coef), "0", .changes_results = true,
     .help = "The weight of the loss that spreads each sample's tokens evenly over a mixture's experts"},
    {"loss_type", VL_LIST, FIELD(loss_names),
     .help = "For classify: cross_entropy, focal_loss, class_balanced_cross_entropy or class_balanced_focal_loss. "
             "For dpo: one or more of sigmoid, ipo, bco_pair, simpo, orpo and sft. For grpo: dapo, grpo or dr_grpo. The first is the default"},
    {"focal_alpha", VL_LIST, FIELD(focal_alpha), .changes_results = true,
     .help = "A weight for each class, for focal_loss"},
    {"focal_gamma", VL_FLOAT, FIELD(focal_gamma), "0", .changes_results = true,
     .help = "The focal losses scale a sample by (1 - p) to this power"},
    {"class_balanced_beta", VL_FLOAT, FIELD(class_balanced_beta), "0.999", .max = 0.999999999, .changes_results = true,
     .help = "The balanced losses weigh a class of n samples by (1 - beta) / (1 - beta^n)"},
    {"mlp_head_dim", VL_INT, FIELD(mlp_head_dim), "0", .max = 1 << 20, .changes_results = true,
     .help = "The width of a hidden layer in the classification head; 0 means none"},
    {"mlp_head_dropout", VL_FLOAT, FIELD(mlp_head_dropout), "0", .max = 0.99, .changes_results = true,
     .help = "Dropout after that hidden layer"},
};
// clang-format on

const vl_option_group vl_tuning_group = {rows, VL_COUNT(rows)};

const char *vl_lora_bias_name(vl_lora_bias bias)
{
    static const char *const names[] = {"none", "all", "lora_only"};
    return names[bias];
}

const char *vl_quant_type_name(vl_quant_type type)
{
    return type == VL_QUANT_FP4 ? "fp4" : "nf4";
}
