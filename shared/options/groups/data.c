#include "shared/options/groups/data.h"

#define FIELD(name) offsetof(vl_data_options, name)

/* No row sets `changes_results`: the fingerprint guards a resume, by the values in force and by the files'
 * content, wherever the data is prepared. */
// clang-format off
static const vl_option rows[] = {
    {"data_path", VL_PATHS, FIELD(data_path), .help = "Training data: JSON, Parquet, tar or CSV files, folders, patterns such as 'part-*.jsonl', hf://datasets/OWNER/NAME, or s3:// addresses"},
    {"data_weights", VL_LIST, FIELD(data_weights), .help = "For each --data_path, how often its records appear in an epoch; 0.25 takes a seeded quarter, and '#500' exactly 500 records"},
    {"eval_path", VL_PATHS, FIELD(eval_path), .help = "Evaluation data, in the same forms"},
    {"max_samples", VL_INT, FIELD(max_samples), .minus_one_is_zero = true, .help = "Use only the first this many records of --data_path, and of --eval_path"},
    {"columns", VL_JSON, FIELD(columns), .help = "Other names for the records' fields, as {\"caption\": \"answer\"}; null drops a field"},
    {"val_size", VL_FLOAT, FIELD(val_size), "0", .help = "Hold out this share of the training records, or this many from 1 up; a media file stays on one side"},
    {"split_seed", VL_INT, FIELD(split_seed), "42", .help = "The seed of --val_size and --data_weights"},
    {"shuffle_window_mib", VL_FLOAT, FIELD(shuffle_window_mib), .max = 1 << 24, .help = "How much of Parquet's row groups is shuffled together, by default 1024; a host keeps twice that in memory"},
    {"image_folder", VL_PATH, FIELD(image_folder), .help = "Where relative media paths start; by default, the data file's folder"},
    {"eval_image_folder", VL_PATH, FIELD(eval_image_folder), .help = "The same for --eval_path, if it differs"},
    {"allow_http", VL_SWITCH, FIELD(allow_http), "false", .help = "Download media that records name by http or https address"},
    {"data_format", VL_TEXT, FIELD(data_format), "chat", .help = "How records are read: chat, or a recipe's own format, which has the recipe's name; qwen-vl-cls uses qwen-vl-finetune"},
    {"template", VL_TEXT, FIELD(template), .help = "A built-in template, to write conversations in place of the checkpoint's chat template"},
    {"chat_template", VL_PATH, FIELD(chat_template), .help = "A file with a Jinja chat template, to use and to save in place of the checkpoint's"},
    {"chat_template_kwargs", VL_JSON, FIELD(chat_template_kwargs), .help = "Variables for the chat template, such as '{\"enable_thinking\": false}'"},
    {"system", VL_TEXT, FIELD(system), .help = "A system turn for the records that start without one"},
    {"mask_history", VL_SWITCH, FIELD(mask_history), "false", .help = "Train only on what follows a chat's last user turn"},
    {"pixel_rule", VL_TEXT, FIELD(pixel_rule), .help = "How pictures and clips are sized; by default, as the model's family does it"},

    {"task", VL_CHOICE, FIELD(task), "sft", .choices = "sft|classify|dpo|grpo", .help = "Learn to write the answers, to give each record's label, to prefer the chosen answer of a pair, or to earn rewards"},
    {"labels", VL_LIST, FIELD(labels), .help = "The class names, in the order of their numbers; by default, the data's names in sorted order"},
    {"default_labels", VL_LIST, FIELD(default_labels), .help = "The class names if neither --labels nor the model's head gives any"},
    {"num_labels", VL_INT, FIELD(num_labels), .max = 1 << 20, .help = "The number of classes, by default from the data; 1 means regression"},
    {"default_prompt", VL_TEXT, FIELD(default_prompt), .help = "The question of a record that has none"},
    {"box_format", VL_TEXT, FIELD(box_format), .help = "How the boxes of a record's objects are written: tokens or list; by default, as the model's family does it"},
    {"answers_optional", VL_SWITCH, FIELD(answers_optional), "false", .help = "Accept records without a last answer or a label, as predict does"},
    {"keep_media_paths", VL_SWITCH, FIELD(keep_media_paths), "false", .help = "Let samples name their media's files, for a reward function's pictures, and for predict --output_format records from a prep host or a cache"},
    {"additional_special_tokens", VL_LIST, FIELD(additional_special_tokens), .help = "Tokens to add to the tokenizer and the model"},

    {"min_pixels", VL_INT, FIELD(min_pixels), .max = 1 << 27, .aliases = "image_min_pixels", .help = "Enlarge images to this area; by default, the checkpoint's limit"},
    {"max_pixels", VL_INT, FIELD(max_pixels), .max = 1 << 27, .aliases = "image_max_pixels", .help = "Shrink images to this area; by default, the checkpoint's limit"},
    {"longest_edge", VL_INT, FIELD(longest_edge), .min = 1, .max = 4096, .help = "SmolVLM: bring each image's longer side to this before it is cut into tiles; by default, the checkpoint's"},
    {"do_image_splitting", VL_SWITCH, FIELD(do_image_splitting), .help = "SmolVLM: show each image as tiles and as a whole, or if false only as a whole; by default, as the checkpoint says"},
    {"image_resized_width", VL_INT, FIELD(image_resized_width), .max = 1 << 14, .help = "With the next, size every image as if it were this wide"},
    {"image_resized_height", VL_INT, FIELD(image_resized_height), .max = 1 << 14, .help = "And this high"},
    {"video_resized_width", VL_INT, FIELD(video_resized_width), .max = 1 << 14, .help = "With the next, size every frame as if it were this wide"},
    {"video_resized_height", VL_INT, FIELD(video_resized_height), .max = 1 << 14, .help = "And this high"},
    {"ignore_exif", VL_SWITCH, FIELD(ignore_exif), "false", .help = "Keep an image's stored orientation"},
    {"drop_alpha", VL_SWITCH, FIELD(drop_alpha), "false", .help = "Keep the colours under transparency, in place of laying it on white"},
    {"allow_cut_off_images", VL_SWITCH, FIELD(allow_cut_off_images), "false", .help = "Use what there is of a cut-off JPEG or PNG, with a warning"},
    {"pdf_dpi", VL_INT, FIELD(pdf_dpi), .min = 1, .max = 2400, .help = "Draw a PDF's page with this many pixels to the inch, before it is sized as any image is; by default 144"},
    {"random_crop", VL_FLOAT, FIELD(random_crop), "0", .max = 1, .help = "If above 0, crop each training image at random, keeping at least this share of its area"},
    {"random_flip", VL_SWITCH, FIELD(random_flip), "false", .help = "Mirror half of the training images"},
    {"rand_augment", VL_SWITCH, FIELD(rand_augment), "false", .help = "Apply up to two of RandAugment's changes to each training image"},
    {"fps", VL_FLOAT, FIELD(fps), "2", .min = 0.0001, .max = 1000, .help = "Frames taken from each second of video, and the rate of a list of frames; SmolVLM2's default is the checkpoint's"},
    {"min_frames", VL_INT, FIELD(min_frames), "4", .min = 1, .max = 1 << 16, .help = "Take at least this many frames of a clip that has them; SmolVLM2's default is 1"},
    {"max_frames", VL_INT, FIELD(max_frames), .max = 1 << 16, .minus_one_is_zero = true, .help = "Take at most this many frames of a clip; by default 768, or what fits in 16,384 tokens; SmolVLM2's default is the checkpoint's"},
    {"nframes", VL_INT, FIELD(nframes), .max = 1 << 16, .minus_one_is_zero = true, .help = "Take this many frames of every clip, whatever its length"},
    {"video_min_pixels", VL_INT, FIELD(video_min_pixels), .max = 1 << 27, .help = "Enlarge frames to this area; by default 128 tokens' worth"},
    {"video_max_pixels", VL_INT, FIELD(video_max_pixels), .max = 1 << 27, .help = "Shrink frames to this area; by default 768 tokens' worth"},
    {"video_total_pixels", VL_INT, FIELD(video_total_pixels), .max = 1e10, .help = "A clip's budget, as frame area times pairs of frames; by default 16,384 tokens' worth"},

    {"model_max_length", VL_INT, FIELD(model_max_length), "32768", .min = 2, .max = 1 << 22, .aliases = "max_length", .help = "The most tokens in a sample, or in a prompt with either answer of its pair"},
    {"on_overlength", VL_CHOICE, FIELD(on_overlength), "error", .choices = "error|skip|truncate", .help = "What becomes of a longer sample; truncate cuts text from the end, never part of an image"},
    {"on_bad_record", VL_CHOICE, FIELD(on_bad_record), "error", .choices = "error|skip", .help = "What becomes of a record that cannot be used"},
    {"max_bad_records", VL_INT, FIELD(max_bad_records), .min = 1, .help = "Stop if more bad records than this are skipped; by default 100 or 5% of the records, whichever is more"},

    {"threads", VL_INT, FIELD(threads), "0", .max = 4096, .help = "CPU threads; 0 means one for each CPU"},
    {"index_dir", VL_PATH, FIELD(index_dir), .help = "Where indexes are kept, which hosts may share; by default, ~/.cache/vltune/index"},
};
// clang-format on

const vl_option_group vl_data_group = {rows, VL_COUNT(rows)};
