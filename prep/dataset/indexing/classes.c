#include "prep/dataset/indexing/classes.h"

#include "shared/text/json_text.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

enum { MAX_CLASSES = 1 << 20 };

static uint64_t key_of(const char *name)
{
    return XXH3_64bits(name, strlen(name));
}

/* Returns the number that the name has or gets. */
static uint32_t add_name(vl_classes *classes, const char *name)
{
    uint32_t number = vl_map_keep_first(&classes->numbers, key_of(name), (uint32_t)classes->names.count);
    if (number == classes->names.count)
        vl_strings_add(&classes->names, name);
    return number;
}

/* A head may get new names, but its own in another order would swap its answers. */
static vl_status check_order(const vl_strings *names, const vl_strings *inherited, vl_error *err)
{
    for (size_t i = 0; names->count == inherited->count && i < names->count; i++) {
        int64_t known = vl_strings_find(inherited, names->items[i]);
        if (known >= 0 && known != (int64_t)i)
            return vl_fail(err, VL_USAGE,
                           "--labels makes %s class %zu, but the model's head learned it as class %" PRId64
                           "; leave --labels out",
                           names->items[i], i, known);
    }
    return VL_OK;
}

static const vl_strings *choose_names(const vl_data_options *options, const vl_strings *inherited)
{
    if (options->labels.count)
        return &options->labels;
    bool fits = !options->num_labels || options->num_labels == (int64_t)inherited->count;
    return inherited->count && fits ? inherited : &options->default_labels;
}

vl_status vl_classes_start(vl_classes *classes, const vl_data_options *options, const vl_strings *inherited,
                           vl_error *err)
{
    const vl_strings *names = choose_names(options, inherited);
    VL_TRY(check_order(&options->labels, inherited, err));
    if (names->count && options->num_labels && options->num_labels != (int64_t)names->count)
        return vl_fail(err, VL_USAGE, "--labels names %zu classes, but --num_labels is %" PRId64,
                       names->count, options->num_labels);
    if (options->labels.count == 1)
        return vl_fail(err, VL_USAGE, "--labels must name at least two classes");

    classes->wanted = options->num_labels;
    classes->is_regression = options->num_labels == 1 || names->count == 1;
    classes->is_closed = classes->is_regression || names->count;
    for (size_t i = 0; i < names->count && !classes->is_regression; i++)
        if (add_name(classes, names->items[i]) != i)
            return vl_fail(err, VL_USAGE, "--labels names %s twice", names->items[i]);
    return VL_OK;
}

static vl_status number_name(vl_classes *classes, const char *name, int32_t *number, vl_error *err)
{
    uint32_t found;
    if (vl_map_find(&classes->numbers, key_of(name), &found)) {
        *number = (int32_t)found;
        return VL_OK;
    }
    if (classes->is_closed) {
        char *names = vl_strings_join(&classes->names, ", ");
        vl_error_set(err, VL_BAD_DATA,
                     "the class \"%.100s\" is unknown; the classes are %.300s; --labels names others", name,
                     names);
        free(names);
        return VL_BAD_DATA;
    }
    if (classes->numbered)
        return vl_fail(err, VL_BAD_DATA,
                       "the label \"%.100s\" is a name, but earlier ones are numbers, and no "
                       "--labels tells which is which",
                       name);
    if (classes->names.count == MAX_CLASSES)
        return vl_fail(err, VL_BAD_DATA, "over the limit of %d classes", MAX_CLASSES);
    *number = (int32_t)add_name(classes, name);
    return VL_OK;
}

static vl_status number_number(vl_classes *classes, double label, int32_t *number, vl_error *err)
{
    int64_t count = classes->is_closed ? (int64_t)classes->names.count : classes->wanted;
    count = count ? count : MAX_CLASSES;
    if (label != floor(label))
        return vl_fail(err, VL_BAD_DATA,
                       "the label %g is no class number (for regression, pass --num_labels 1)", label);
    if (label < 0 || label >= (double)count)
        return vl_fail(err, VL_BAD_DATA, "the class %.0f is unknown; the classes are 0 to %" PRId64, label,
                       count - 1);
    if (!classes->is_closed && classes->names.count)
        return vl_fail(err, VL_BAD_DATA,
                       "the label %.0f is a number, but earlier ones are names, and no --labels "
                       "tells which is which",
                       label);
    *number = (int32_t)label;
    classes->numbered = VL_MAX(classes->numbered, *number + 1);
    return VL_OK;
}

vl_status vl_classes_number(vl_classes *classes, const json_t *label, int32_t *number, vl_error *err)
{
    *number = 0;
    if (classes->is_regression)
        return json_is_number(label)
                   ? VL_OK
                   : vl_fail(err, VL_BAD_DATA, "in a regression, \"label\" must be a number");
    if (json_is_string(label))
        return number_name(classes, json_string_value(label), number, err);
    if (!json_is_number(label) && !json_is_boolean(label))
        return vl_fail(err, VL_BAD_DATA, "\"label\" must be one class number or name");
    return number_number(classes, json_is_true(label) ? 1 : json_number_value(label), number, err);
}

static void sort_names(vl_classes *classes, vl_record_size *sizes, int64_t count)
{
    vl_strings met = classes->names, sorted = {0};
    for (size_t i = 0; i < met.count; i++)
        vl_strings_add(&sorted, met.items[i]);
    vl_strings_sort(&sorted);
    classes->names = (vl_strings){0};
    vl_map_free(&classes->numbers);
    for (size_t i = 0; i < sorted.count; i++)
        add_name(classes, sorted.items[i]);
    for (int64_t i = 0; met.count && i < count; i++)
        if (sizes[i].tokens)
            sizes[i].class_number = (int32_t)add_name(classes, met.items[sizes[i].class_number]);
    vl_strings_free(&sorted);
    vl_strings_free(&met);
}

vl_status vl_classes_close(vl_classes *classes, vl_record_size *sizes, int64_t count, vl_error *err)
{
    if (classes->is_closed)
        return VL_OK;
    classes->is_closed = true;
    int64_t named = (int64_t)classes->names.count;
    if (named && classes->wanted && named != classes->wanted)
        return vl_fail(err, VL_USAGE,
                       "the data names %" PRId64 " classes, but --num_labels is %" PRId64
                       "; list them with --labels",
                       named, classes->wanted);
    if (named == 1)
        return vl_fail(err, VL_BAD_DATA,
                       "every record has the class \"%.100s\"; list all classes with --labels",
                       classes->names.items[0]);
    sort_names(classes, sizes, count);
    int64_t numbered = classes->wanted ? classes->wanted : VL_MAX(classes->numbered, 2);
    for (int64_t i = 0; !named && i < numbered; i++) {
        char *name = vl_format("%" PRId64, i);
        add_name(classes, name);
        free(name);
    }
    return VL_OK;
}

void vl_classes_describe(const vl_classes *classes, vl_summary *summary)
{
    json_t *names = json_array();
    for (size_t i = 0; i < classes->names.count; i++) {
        vl_strings_add(&summary->classes, classes->names.items[i]);
        json_array_append_new(names, vl_json_text(classes->names.items[i]));
    }
    vl_buffer text = {0};
    vl_json_append(&text, names);
    vl_fingerprint_set(&summary->fingerprint, "labels", "%s", text.data);
    vl_fingerprint_set(&summary->fingerprint, "num_labels", "%zu", VL_MAX(classes->names.count, 1));
    vl_buffer_free(&text);
    json_decref(names);
}

void vl_classes_free(vl_classes *classes)
{
    vl_strings_free(&classes->names);
    vl_map_free(&classes->numbers);
}
