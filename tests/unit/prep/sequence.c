#include "prep/chat/sequence/sequence.h"

#include "shared/files/files.h"

#include <setjmp.h>
#include <string.h>
#include <sys/mman.h>

#include <cmocka.h>

/* Its only token is the letter "a". */
static vl_tokenizer *one_letter_tokenizer(void)
{
    static const char file[] = "{\"model\": {\"type\": \"BPE\", \"vocab\": {\"a\": 0}, \"merges\": []},"
                               " \"pre_tokenizer\": {\"type\": \"ByteLevel\", \"add_prefix_space\": false}}";
    vl_tokenizer *tokenizer;
    vl_error err;
    assert_int_equal(vl_file_write("tokenizer.json", file, strlen(file), &err), VL_OK);
    assert_int_equal(vl_tokenizer_open(".", &tokenizer, &err), VL_OK);
    return tokenizer;
}

/* Only the start of the text can be read, so tokenizing more of it is a segmentation fault. */
static void a_far_too_long_text_is_refused_without_reading_it_all(void **state)
{
    (void)state;
    enum { SIZE = 4 * VL_MIB, READABLE = SIZE / 16 };
    char *text = mmap(NULL, SIZE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    assert_int_equal(mprotect(text, READABLE, PROT_READ | PROT_WRITE), 0);
    memset(text, 'a', READABLE);

    vl_tokenizer *tokenizer = one_letter_tokenizer();
    vl_framing framing = {0};
    vl_sequence sequence = {tokenizer, &framing, .limit = 32768, .pending = {text, SIZE, SIZE}};
    vl_error err;
    assert_int_equal(vl_sequence_finish(&sequence, &err), VL_BAD_DATA);
    assert_true(sequence.is_over_limit);

    sequence.pending = (vl_buffer){0};
    vl_sequence_free(&sequence);
    vl_tokenizer_close(tokenizer);
    munmap(text, SIZE);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_far_too_long_text_is_refused_without_reading_it_all),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
