#include "shared/text/tokenizers/pre_tokenizer.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>
#include <stdlib.h>
#include <utf8proc.h>

enum { MAX_STEPS = 8 };

/* Every supported step comes down to a pattern, whose matches and the gaps between them are its pieces. */
struct vl_pre_tokenizer {
    pcre2_code *patterns[MAX_STEPS];
    size_t count;
};

/* Reading */

/* PCRE2's \s also takes U+180E, which Unicode and the tokenizers library do not call white space. */
static void append_exact_pattern(vl_buffer *out, const char *pattern)
{
    static const char spaces[] = "\\t-\\r\\x{85}\\p{Z}";
    bool in_class = false;
    for (const char *at = pattern; *at; at++) {
        if (at[0] == '\\' && (at[1] == 's' || (at[1] == 'S' && !in_class))) {
            at++;
            vl_buffer_printf(out, "%s%s%s",
                             in_class     ? ""
                             : *at == 'S' ? "[^"
                                          : "[",
                             spaces, in_class ? "" : "]");
        } else if (at[0] == '\\' && at[1]) {
            vl_buffer_append(out, at++, 2);
        } else {
            in_class = *at == '[' || (in_class && *at != ']');
            vl_buffer_append(out, at, 1);
        }
    }
}

static vl_status add_pattern(vl_pre_tokenizer *self, const char *pattern, vl_buffer *rules, vl_error *err)
{
    vl_buffer_printf(rules, "%s%s", self->count ? "\n" : "", pattern);
    vl_buffer exact = {0};
    append_exact_pattern(&exact, pattern);
    /* In the tokenizers library, ^ and $ match at every line. */
    const uint32_t syntax = PCRE2_UTF | PCRE2_UCP | PCRE2_MULTILINE | PCRE2_NEVER_BACKSLASH_C;
    int problem;
    size_t offset;
    pcre2_code *code = pcre2_compile((PCRE2_SPTR)exact.data, exact.size, syntax, &problem, &offset, NULL);
    vl_buffer_free(&exact);
    if (!code) {
        PCRE2_UCHAR cause[256];
        pcre2_get_error_message(problem, cause, sizeof cause);
        return vl_fail(err, VL_BAD_DATA, "the pre_tokenizer's pattern is malformed: %s", (char *)cause);
    }
    pcre2_jit_compile(code, PCRE2_JIT_COMPLETE); /* where that fails, matching is only slower */
    self->patterns[self->count++] = code;
    return VL_OK;
}

/* NULL for a step that is not supported. */
static const char *pattern_of(const json_t *step)
{
    if (vl_json_has_text(step, "type", "Digits"))
        return json_is_true(json_object_get(step, "individual_digits")) ? "\\p{N}" : "\\p{N}+";
    if (!vl_json_has_text(step, "behavior", "Isolated") || json_is_true(json_object_get(step, "invert")))
        return NULL;
    return json_string_value(json_object_get(json_object_get(step, "pattern"), "Regex"));
}

static vl_status refuse_step(size_t number, vl_error *err)
{
    return vl_fail(
        err, VL_BAD_DATA,
        "step %zu of the pre_tokenizer is not supported: the last must be ByteLevel without a prefix "
        "space, and up to %d before it may be Digits or an isolating Split by a Regex",
        number, MAX_STEPS - 1);
}

static vl_status read_steps(vl_pre_tokenizer *self, const json_t *description, vl_buffer *rules,
                            vl_error *err)
{
    static const char byte_level_pattern[] =
        "'s|'t|'re|'ve|'m|'ll|'d| ?\\p{L}+| ?\\p{N}+| ?[^\\s\\p{L}\\p{N}]+|\\s+(?!\\S)|\\s+";
    const json_t *steps = json_object_get(description, "pretokenizers");
    size_t count = VL_MAX(json_array_size(steps), 1);
    for (size_t i = 0; i + 1 < count; i++) {
        const char *pattern = pattern_of(json_array_get(steps, i));
        if (!pattern || !pattern[0] || i + 1 == MAX_STEPS)
            return refuse_step(i + 1, err);
        VL_TRY(add_pattern(self, pattern, rules, err));
    }
    const json_t *last = steps ? json_array_get(steps, count - 1) : description;
    if (!vl_json_has_text(last, "type", "ByteLevel") ||
        !json_is_false(json_object_get(last, "add_prefix_space")))
        return refuse_step(count, err);
    bool cuts = !json_is_false(json_object_get(last, "use_regex"));
    return cuts ? add_pattern(self, byte_level_pattern, rules, err) : VL_OK;
}

vl_status vl_pre_tokenizer_open(const json_t *description, vl_buffer *rules, vl_pre_tokenizer **out,
                                vl_error *err)
{
    vl_pre_tokenizer *self = vl_allocate(1, sizeof *self);
    vl_status status = read_steps(self, description, rules, err);
    if (status == VL_OK)
        *out = self;
    else
        vl_pre_tokenizer_close(self);
    return status;
}

void vl_pre_tokenizer_close(vl_pre_tokenizer *self)
{
    for (size_t i = 0; self && i < self->count; i++)
        pcre2_code_free(self->patterns[i]);
    free(self);
}

/* Cutting */

typedef struct {
    const vl_pre_tokenizer *steps;
    const char *text; /* all of it, for messages */
    pcre2_match_data *match;
    vl_word_taker *take;
    void *context;
    vl_error *err;
} cutting;

static vl_status cut(const cutting *job, size_t step, const char *piece, size_t size)
{
    if (size && step == job->steps->count) {
        job->take(job->context, piece, size);
        return VL_OK;
    }
    const size_t *bounds = pcre2_get_ovector_pointer(job->match);
    for (size_t at = 0; at < size;) {
        int found = pcre2_match(job->steps->patterns[step], (PCRE2_SPTR)piece, size, at,
                                PCRE2_NO_UTF_CHECK | PCRE2_NOTEMPTY, job->match, NULL);
        if (found == PCRE2_ERROR_NOMATCH)
            return cut(job, step + 1, piece + at, size - at);
        size_t first = bounds[0], end = bounds[1]; /* the next step reuses `bounds` */
        if (found < 0 || first < at || end <= first)
            return vl_fail(job->err, VL_BAD_DATA, "the tokenizer's pattern cannot cut the text at byte %zu",
                           (size_t)(piece - job->text) + at);
        if (first > at)
            VL_TRY(cut(job, step + 1, piece + at, first - at));
        VL_TRY(cut(job, step + 1, piece + first, end - first));
        at = end;
    }
    return VL_OK;
}

vl_status vl_pre_tokenize(const vl_pre_tokenizer *self, const char *text, size_t size, vl_word_taker *take,
                          void *context, vl_error *err)
{
    cutting job = {self, text, pcre2_match_data_create(1, NULL), take, context, err};
    VL_ASSERT(job.match);
    vl_status status = cut(&job, 0, text, size);
    pcre2_match_data_free(job.match);
    return status;
}

/* Normalisation */

enum { LONGEST_DECOMPOSITION = 4, LONGEST_UTF8 = 4, JUNGSEONG_O_YAE = 0x11a7 };
static const utf8proc_option_t options = UTF8PROC_STABLE | UTF8PROC_COMPOSE;

typedef struct {
    int32_t character, combining_class;
    size_t place;
} mark;

static int by_class(const void *a, const void *b)
{
    const mark *left = a, *right = b;
    if (left->combining_class != right->combining_class)
        return left->combining_class - right->combining_class;
    return (left->place > right->place) - (left->place < right->place);
}

/* utf8proc's own ordering takes time with the square of a run, so that one record could stall a host. */
static void order_marks(int32_t *characters, size_t count)
{
    VL_LIST(mark) run = {0};
    for (size_t at = 0; at <= count; at++) {
        int32_t combining_class = at < count ? utf8proc_get_property(characters[at])->combining_class : 0;
        if (combining_class) {
            VL_PUSH(&run, (mark){characters[at], combining_class, at});
            continue;
        }
        if (run.count > 1)
            qsort(run.items, run.count, sizeof(mark), by_class);
        for (size_t i = 0; i < run.count; i++)
            characters[at - run.count + i] = run.items[i].character;
        run.count = 0;
    }
    free(run.items);
}

/* Returns the size of the UTF-8. utf8proc would swallow U+11A7 after a Hangul syllable. Nothing composes with
 * that character, so the text is composed in parts that start there. */
static size_t compose(int32_t *characters, size_t count, uint8_t *text)
{
    size_t size = 0;
    for (size_t start = 0, end = 0; start < count; start = end) {
        for (end++; end < count && characters[end] != JUNGSEONG_O_YAE;)
            end++;
        ssize_t composed = utf8proc_normalize_utf32(characters + start, (ssize_t)(end - start), options);
        for (ssize_t i = 0; i < composed; i++)
            size += (size_t)utf8proc_encode_char(characters[start + (size_t)i], text + size);
    }
    return size;
}

char *vl_nfc(const char *text, size_t *size)
{
    size_t count = 0, capacity = 0;
    int32_t *characters = vl_grow(NULL, &capacity, *size + 1, sizeof *characters);
    for (size_t at = 0; at < *size;) {
        int32_t character;
        at += (size_t)utf8proc_iterate((const uint8_t *)text + at, (ssize_t)(*size - at), &character);
        characters = vl_grow(characters, &capacity, count + LONGEST_DECOMPOSITION, sizeof *characters);
        ssize_t parts =
            utf8proc_decompose_char(character, characters + count, LONGEST_DECOMPOSITION, options, NULL);
        VL_ASSERT(parts >= 0 && parts <= LONGEST_DECOMPOSITION);
        count += (size_t)parts;
    }
    order_marks(characters, count);
    uint8_t *normal = vl_allocate_raw(count + 1, LONGEST_UTF8);
    *size = compose(characters, count, normal);
    free(characters);
    return (char *)normal;
}
