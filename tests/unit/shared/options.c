#include "shared/files/files.h"
#include "shared/options/catalog.h"
#include "shared/options/program/program.h"

#include <setjmp.h>
#include <string.h>

#include <cmocka.h>

/* `line` holds the arguments between '~'. */
static vl_status parse(vl_settings *settings, const char *line, vl_error *err)
{
    vl_strings words = {0};
    vl_strings_split(&words, line, "~");
    vl_settings_init(settings);
    vl_status status = vl_settings_parse(settings, (int)words.count, words.items, err);
    vl_strings_free(&words);
    return status;
}

static void every_spelling_of_a_flag_works(void **state)
{
    (void)state;
    vl_settings settings;
    vl_error err;
    const char *line =
        "--max-pixels=100_352~--min_pixels~1e4~--freeze_llm~--freeze_merger~False~--no_shuffle~"
        "--max_steps~-1~--data_path~a,b.json~c.json~--lora_target_modules~['q_proj', \"a,b\"]";
    assert_int_equal(parse(&settings, line, &err), VL_OK);
    json_t *read = vl_settings_to_json(&settings, VL_ALL_OPTIONS, VL_EVERY_OPTION);
    json_t *expected =
        json_pack("{s:i, s:i, s:b, s:b, s:b, s:i, s:[s,s], s:[s,s]}", "max_pixels", 100352, "min_pixels",
                  10000, "freeze_llm", 1, "freeze_merger", 0, "shuffle", 0, "max_steps", -1, "data_path",
                  "a,b.json", "c.json", "lora_target_modules", "q_proj", "a,b");
    const char *name = NULL;
    json_t *value = NULL;
    json_object_foreach (expected, name, value)
        assert_true(json_equal(json_object_get(read, name), value));
    json_decref(expected);
    json_decref(read);
    vl_settings_free(&settings);
}

static void flags_override_the_file_wherever_it_is_named(void **state)
{
    (void)state;
    vl_settings settings;
    vl_error err;
    const char *file = "max_pixels: 5000\nmin-pixels: 4000\noutput_dir: null\ndata_path: ['a \"b\".json']\n";
    assert_int_equal(vl_file_write("run.yaml", file, strlen(file), &err), VL_OK);
    assert_int_equal(parse(&settings, "--max_pixels~6000~--config~run.yaml", &err), VL_OK);
    assert_int_equal(settings.data.max_pixels, 6000);
    assert_int_equal(settings.data.min_pixels, 4000);
    assert_string_equal(settings.data.data_path.items[0], "a \"b\".json");
    assert_false(VL_GIVEN(&settings, training.output_dir));
    vl_settings_free(&settings);
}

static void a_child_gets_the_same_values(void **state)
{
    (void)state;
    vl_settings parent, child;
    vl_error err;
    vl_strings flags = {0};
    assert_int_equal(
        parse(&parent, "--data_path=--odd \\\"\xff.json~[b~--fps~0.1~--on_bad_record~SKIP", &err), VL_OK);
    vl_settings_to_flags(&parent, VL_DATA_OPTIONS, VL_PRESET, &flags);
    vl_settings_init(&child);
    assert_int_equal(vl_settings_parse(&child, (int)flags.count, flags.items, &err), VL_OK);
    assert_int_equal(flags.count, 3);
    assert_string_equal(child.data.data_path.items[0], "--odd \\\"\xff.json");
    assert_string_equal(child.data.data_path.items[1], "[b");
    assert_true(child.data.fps == 0.1);
    assert_int_equal(child.data.on_bad_record, parent.data.on_bad_record);
    vl_strings_free(&flags);
    vl_settings_free(&child);
    vl_settings_free(&parent);
}

static void mistakes_are_named(void **state)
{
    (void)state;
    static const char *const cases[][2] = {
        {"--lerning_rate~1", "--lerning_rate: unknown option; the nearest is --learning_rate"},
        {"--epochs~1", "--epochs: unknown option; the nearest is --num_train_epochs"},
        {"--max_steps~1.5", "--max_steps: '1.5' is not a whole number"},
        {"--learning_rate~nan", "--learning_rate: 'nan' is not a number"},
        {"--learning_rate~-1", "--learning_rate: -1 is below the least value, 0"},
        {"--freeze_llm~maybe", "--freeze_llm: 'maybe' is neither true nor false"},
        {"--on_bad_record~x", "--on_bad_record: 'x' is not one of error|skip"},
        {"--output_dir", "--output_dir: needs a value"},
        {"--output_dir~a~b", "--output_dir: takes one value, but got 2"},
        {"stray", "'stray' follows no flag"},
    };
    for (size_t i = 0; i < VL_COUNT(cases); i++) {
        vl_settings settings;
        vl_error err;
        assert_int_equal(parse(&settings, cases[i][0], &err), VL_USAGE);
        assert_string_equal(err.message, cases[i][1]);
        vl_settings_free(&settings);
    }
}

static void every_name_means_one_option_with_help(void **state)
{
    (void)state;
    vl_catalog_entry entry;
    for (size_t i = 0; (entry = vl_catalog_at(i)).row; i++) {
        vl_strings names = {0};
        vl_strings_add(&names, entry.row->name);
        vl_strings_split(&names, entry.row->aliases ? entry.row->aliases : "", "|");
        for (size_t j = 0; j < names.count; j++)
            if (vl_catalog_find(names.items[j]).row != entry.row)
                fail_msg("--%s stands twice", names.items[j]);
        if (!entry.row->help && entry.row->type != VL_UNUSED)
            fail_msg("--%s has no help", entry.row->name);
        vl_strings_free(&names);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_spelling_of_a_flag_works),
        cmocka_unit_test(flags_override_the_file_wherever_it_is_named),
        cmocka_unit_test(a_child_gets_the_same_values),
        cmocka_unit_test(mistakes_are_named),
        cmocka_unit_test(every_name_means_one_option_with_help),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
