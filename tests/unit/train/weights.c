/* Loading by range, and what an export does that no flag of plain training asks for. */
#include "shared/files/files.h"
#include "shared/options/program/program.h"
#include "shared/text/chat_files.h"
#include "shared/text/tokenizer.h"
#include "train/objectives/objective.h"
#include "train/weights/commands.h"
#include "train/weights/export.h"

#include <setjmp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <cmocka.h>

enum { TOKENS = 1006, WIDTH = 128, ROWS = TOKENS + 2 }; /* of qwen2-vl-tiny, and with two more tokens */

typedef struct {
    char folder[32];
    vl_settings settings;
    vl_model_config config;
    vl_companions companions;
    vl_parameters *parameters;
    vl_model *model;
    vl_loader *loader;
    vl_error err;
} fixture;

static int set_up(void **state)
{
    fixture *self = *state = vl_allocate(1, sizeof *self);
    snprintf(self->folder, sizeof self->folder, "/tmp/vltune-weights-XXXXXX");
    assert_non_null(mkdtemp(self->folder));
    vl_settings_init(&self->settings);
    char *flags[] = {"--preset", "qwen2-vl-tiny", "--output_dir", self->folder};
    assert_int_equal(vl_settings_parse(&self->settings, VL_COUNT(flags), flags, &self->err), VL_OK);
    assert_int_equal(vl_init_command(&self->settings, &self->err), VL_OK);
    assert_int_equal(vl_model_config_read(self->folder, &self->config, &self->err), VL_OK);
    assert_int_equal(vl_companions_read(self->folder, NULL, &self->companions, &self->err), VL_OK);
    vl_model_config_add_tokens(&self->config, TOKENS, 2, true);
    self->parameters = vl_parameters_create();
    vl_model_design design = {&self->config, vl_sft_objective.head, &self->settings.tuning};
    assert_int_equal(vl_model_create(&design, self->parameters, &self->model, &self->err), VL_OK);
    vl_load_request request = {.folder = self->folder, .config = &self->config};
    assert_int_equal(vl_loader_open(&request, self->parameters, &self->loader, &self->err), VL_OK);
    return 0;
}

static int tear_down(void **state)
{
    fixture *self = *state;
    vl_loader_close(self->loader);
    vl_model_destroy(self->model);
    vl_parameters_destroy(self->parameters);
    vl_companions_free(&self->companions);
    vl_settings_free(&self->settings);
    vl_remove_tree(self->folder, &self->err);
    free(self);
    return 0;
}

static void assert_cuts_do_not_matter(const vl_loader *loader)
{
    const vl_piece *table = vl_loader_find(loader, "model.language_model.embed_tokens.weight")->piece;
    const int64_t elements = ROWS * WIDTH, cut = 77;
    assert_int_equal(vl_piece_elements(table), elements);
    uint16_t *whole = vl_allocate(elements, sizeof *whole), *parts = vl_allocate(elements, sizeof *parts);
    vl_error err;
    assert_int_equal(vl_loader_read(loader, table, 0, elements, whole, VL_BF16, &err), VL_OK);
    for (int64_t first = 0; first < elements; first += cut)
        assert_int_equal(
            vl_loader_read(loader, table, first, VL_MIN(cut, elements - first), parts + first, VL_BF16, &err),
            VL_OK);
    assert_memory_equal(whole, parts, elements * sizeof *whole);
    assert_memory_not_equal(whole, whole + (ROWS - 1) * WIDTH, WIDTH * sizeof *whole);
    free(whole);
    free(parts);
}

static void values_do_not_depend_on_how_ranges_are_cut(void **state)
{
    fixture *self = *state;
    assert_cuts_do_not_matter(self->loader);
    vl_loader *random;
    assert_int_equal(
        vl_loader_open(&(vl_load_request){.config = &self->config}, self->parameters, &random, &self->err),
        VL_OK);
    assert_cuts_do_not_matter(random);
    vl_loader_close(random);
}

static void an_export_records_trimmed_tables_the_end_token_and_the_template(void **state)
{
    fixture *self = *state;
    char *folder = vl_path_join(self->folder, "out"), *template;
    vl_strings added = {(char *[]){"<|recipient|>", "<|diff_marker|>"}, 2};
    vl_export export = {
        self->loader, .companions = &self->companions,
        .settings = {.added_tokens = &added, .end_token = added.items[1], .chat_template = "{{ own }}"}};
    assert_int_equal(vl_export_write(&export, folder, &self->err), VL_OK);

    vl_model_config config;
    assert_int_equal(vl_model_config_read(folder, &config, &self->err), VL_OK);
    assert_int_equal(config.decoder.vocabulary, ROWS);
    assert_int_equal(config.tokens.end_count, 1);
    assert_int_equal(config.tokens.ends[0], ROWS - 1);
    vl_tokenizer *tokenizer;
    assert_int_equal(vl_tokenizer_open(folder, &tokenizer, &self->err), VL_OK);
    assert_int_equal(vl_tokenizer_find(tokenizer, "<|recipient|>"), TOKENS);
    assert_int_equal(vl_chat_template_read(folder, &template, &self->err), VL_OK);
    assert_string_equal(template, "{{ own }}");
    vl_tokenizer_close(tokenizer);
    free(template);
    free(folder);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(values_do_not_depend_on_how_ranges_are_cut),
        cmocka_unit_test(an_export_records_trimmed_tables_the_end_token_and_the_template),
    };
    return cmocka_run_group_tests(tests, set_up, tear_down);
}
