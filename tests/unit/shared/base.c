#include "shared/base/dtype.h"
#include "shared/base/log.h"
#include "shared/base/pool.h"
#include "shared/base/random.h"
#include "shared/files/files.h"
#include "shared/files/yaml.h"

#include <math.h>
#include <setjmp.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include <cmocka.h>

/* The first outputs of Vigna's splitmix64.c from the seed 1234567. */
static void random_is_splitmix64(void **state)
{
    (void)state;
    assert_true(vl_random(1234567, 0) == 6457827717110365317u);
    assert_true(vl_random(1234567, 1) == 3203168211198807973u);
    assert_true(vl_random(1234567, 2) == 9817491932198370423u);
}

static uint16_t narrow(float value, vl_dtype dtype)
{
    uint16_t bits = 0;
    vl_convert(&bits, dtype, &value, VL_F32, 1);
    return bits;
}

static void narrowing_rounds_ties_to_even(void **state)
{
    (void)state;
    assert_int_equal(narrow(1 + 0x1p-8f, VL_BF16), 0x3f80);
    assert_int_equal(narrow(1 + 0x3p-8f, VL_BF16), 0x3f82);
    assert_int_equal(narrow(1 + 0x1p-11f, VL_F16), 0x3c00);
    assert_int_equal(narrow(1 + 0x3p-11f, VL_F16), 0x3c02);
    assert_int_equal(narrow(0x1p-24f, VL_F16), 0x0001);
    assert_int_equal(narrow(65520, VL_F16), 0x7c00);
    assert_true((narrow(NAN, VL_BF16) & 0x7fff) > 0x7f80);
}

static void every_half_survives_widening(void **state)
{
    (void)state;
    for (uint32_t code = 0; code <= UINT16_MAX; code++) {
        uint16_t bits = (uint16_t)code;
        float wide = 0;
        vl_convert(&wide, VL_F32, &bits, VL_F16, 1);
        if (!isnan(wide))
            assert_int_equal(narrow(wide, VL_F16), bits);
    }
}

static void count_visit(void *context, int64_t item, int worker)
{
    atomic_int *visits = context;
    visits[item] += worker < 3 ? 1 : 100;
}

static void pool_runs_each_item_once(void **state)
{
    (void)state;
    atomic_int visits[1000] = {0};
    vl_pool *pool = vl_pool_create(3);
    for (int round = 0; round < 20; round++)
        vl_pool_run(pool, VL_COUNT(visits), count_visit, visits);
    vl_pool_destroy(pool);
    for (size_t i = 0; i < VL_COUNT(visits); i++)
        assert_int_equal(visits[i], 20);
}

static void files_appear_whole_and_errors_name_them(void **state)
{
    (void)state;
    vl_error err;
    vl_buffer text = {0};
    vl_strings names = {0};
    assert_int_equal(vl_folder_make("a/b", &err), VL_OK);
    assert_int_equal(vl_file_write("a/b/file", "12345", 5, &err), VL_OK);
    assert_int_equal(vl_folder_list("a/b", &names, &err), VL_OK);
    assert_int_equal(names.count, 1);
    assert_int_equal(vl_file_read("a/b/file", 5, &text, &err), VL_OK);
    assert_string_equal(text.data, "12345");
    assert_int_not_equal(vl_file_read("a/b/file", 4, &text, &err), VL_OK);
    assert_int_equal(vl_remove_tree("a", &err), VL_OK);
    assert_int_equal(vl_file_read("a/b/file", 5, &text, &err), VL_BAD_DATA);
    assert_non_null(strstr(err.message, "a/b/file"));
    vl_strings_free(&names);
    vl_buffer_free(&text);
}

static void text_cannot_drive_a_terminal(void **state)
{
    (void)state;
    const char text[] = "caf\xc3\xa9\x1b[2J\r\xc2\x9b";
    vl_buffer shown = {0};
    vl_append_printable(&shown, text, sizeof text - 1);
    assert_true(vl_starts_with(shown.data, "caf\xc3\xa9"));
    assert_null(strpbrk(shown.data, "\x1b\r\x9b"));
    vl_buffer_free(&shown);
}

static vl_status read_yaml(const char *text, json_t **out, vl_error *err)
{
    assert_int_equal(vl_file_write("x.yaml", text, strlen(text), err), VL_OK);
    return vl_yaml_read("x.yaml", out, err);
}

static void yaml_keeps_text_and_follows_merges(void **state)
{
    (void)state;
    vl_error err;
    json_t *read = NULL;
    assert_int_equal(read_yaml("a: &a {x: 3e-4, y: no}\nb: {y: [1, ~], <<: *a}\n", &read, &err), VL_OK);
    json_t *expected = json_pack("{s:[s,n], s:s}", "y", "1", "x", "3e-4");
    assert_true(json_equal(json_object_get(read, "b"), expected));
    json_decref(expected);
    json_decref(read);
}

static void bad_yaml_is_refused_with_its_line(void **state)
{
    (void)state;
    vl_error err;
    json_t *read = NULL;
    assert_int_equal(read_yaml("a: 1\nb: [2\nc: }\n", &read, &err), VL_BAD_DATA);
    assert_true(vl_starts_with(err.message, "x.yaml:3: not valid YAML"));
    assert_int_equal(read_yaml("a: &a [*a]\n", &read, &err), VL_BAD_DATA);
    assert_non_null(strstr(err.message, "nested"));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(random_is_splitmix64),
        cmocka_unit_test(narrowing_rounds_ties_to_even),
        cmocka_unit_test(every_half_survives_widening),
        cmocka_unit_test(pool_runs_each_item_once),
        cmocka_unit_test(files_appear_whole_and_errors_name_them),
        cmocka_unit_test(text_cannot_drive_a_terminal),
        cmocka_unit_test(yaml_keeps_text_and_follows_merges),
        cmocka_unit_test(bad_yaml_is_refused_with_its_line),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
