/* Opens the model's folder, configuration and tokenizer to the Python tests. It takes the programs' flags. */
#include "shared/model/folder.h"
#include "shared/options/program/program.h"
#include "shared/text/tokenizer.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

static vl_status print_folder(const vl_settings *settings, vl_model_files files, vl_error *err)
{
    char *folder;
    VL_TRY(vl_model_folder(&settings->model, files, &folder, err));
    puts(folder);
    free(folder);
    return VL_OK;
}

static vl_status small_files(vl_settings *settings, vl_error *err)
{
    return print_folder(settings, VL_WITHOUT_WEIGHTS, err);
}

static vl_status all_files(vl_settings *settings, vl_error *err)
{
    return print_folder(settings, VL_WITH_WEIGHTS, err);
}

static void print_line(json_t *value)
{
    json_dumpf(value, stdout, JSON_COMPACT);
    putchar('\n');
    json_decref(value);
}

/* A request is {"text": ..., "except": [an id], "none": bool}, or {"ids": [...]} to decode, or {"add": ...}.
 */
static vl_status answer(vl_tokenizer *tokenizer, const json_t *request, vl_error *err)
{
    const json_t *text = json_object_get(request, "text"), *given = json_object_get(request, "ids");
    const json_t *except = json_object_get(request, "except"), *added = json_object_get(request, "add");
    int32_t excepted = (int32_t)json_integer_value(json_array_get(except, 0));
    vl_honoured honoured = {json_is_true(json_object_get(request, "none")), &excepted, except != NULL};
    vl_tokens tokens = {0};
    for (size_t i = 0; i < json_array_size(given); i++)
        VL_PUSH(&tokens, (int32_t)json_integer_value(json_array_get(given, i)));
    if (added)
        VL_PUSH(&tokens, vl_tokenizer_add(tokenizer, json_string_value(added)));
    clock_t start = clock();
    vl_status status = vl_tokenizer_encode(tokenizer, json_string_value(text), json_string_length(text),
                                           honoured, &tokens, err);
    double seconds = (double)(clock() - start) / CLOCKS_PER_SEC;

    json_t *ids = json_array();
    for (size_t i = 0; i < tokens.count; i++)
        json_array_append_new(ids, json_integer(tokens.items[i]));
    vl_buffer decoded = {0};
    vl_tokenizer_decode_text(tokenizer, tokens.items, tokens.count, true, &decoded);
    print_line(
        json_pack("{s:o, s:s%, s:f}", "ids", ids, "text", decoded.data, decoded.size, "seconds", seconds));
    vl_buffer_free(&decoded);
    free(tokens.items);
    return status;
}

/* Answers each request of a JSON list on standard input with a line, and ends with the size and the hash. */
static vl_status tokenize(vl_settings *settings, vl_error *err)
{
    vl_tokenizer *tokenizer;
    VL_TRY(vl_tokenizer_open(settings->model.model_name_or_path, &tokenizer, err));
    json_t *requests = json_loadf(stdin, JSON_ALLOW_NUL, NULL);
    vl_status status = VL_OK;
    for (size_t i = 0; i < json_array_size(requests) && status == VL_OK; i++)
        status = answer(tokenizer, json_array_get(requests, i), err);
    printf("{\"size\": %d, \"hash\": %" PRIu64 "}\n", vl_tokenizer_size(tokenizer),
           vl_tokenizer_hash(tokenizer));
    json_decref(requests);
    vl_tokenizer_close(tokenizer);
    return status;
}

int main(int argc, char **argv)
{
    static const vl_command commands[] = {
        {"small_files", "Prints the folder, without fetching weights", small_files, "model"},
        {"all_files", "Prints the folder", all_files, "model"},
        {"tokenize", "Encodes and decodes", tokenize, "model"},
    };
    return vl_program_main(&(vl_program){"model_files", "", "", commands, VL_COUNT(commands)}, argc, argv);
}
