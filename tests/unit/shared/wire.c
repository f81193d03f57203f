/* Version 1 of the wire, as protoc wrote it, and messages that must be refused. */
#include "shared/files/files.h"
#include "shared/wire/message.h"

#include <math.h>
#include <setjmp.h>
#include <stdlib.h>
#include <string.h>

#include <cmocka.h>

static const uint8_t pixels[48] = {1, [47] = 2};

static vl_buffer fixture(const char *name)
{
    char *path = vl_format("%s/tests/fixtures/wire-1/%s", getenv("VLTUNE_ROOT"), name);
    vl_buffer bytes = {0};
    vl_error err;
    assert_int_equal(vl_file_read(path, VL_MIB, &bytes, &err), VL_OK);
    free(path);
    return bytes;
}

static vl_status read_reply(const vl_buffer *header, size_t size, vl_reply *reply)
{
    vl_error err;
    return vl_reply_read((vl_frame[]){{header->data, size}, {pixels, sizeof pixels}}, 2, reply, &err);
}

static void assert_same_bytes(vl_buffer *first, vl_buffer *second)
{
    assert_int_equal(first->size, second->size);
    assert_memory_equal(first->data, second->data, first->size);
    vl_buffer_free(first);
    vl_buffer_free(second);
}

static void request_of_version_1(void **state)
{
    (void)state;
    vl_buffer stored = fixture("request.bin"), written = {0}, again = {0};
    vl_address address = {VL_EVAL_SPLIT,
                          VL_GROUPED_BY_LENGTH,
                          .seed = 42,
                          .epoch = 3,
                          .first_sample = 96,
                          .micro_batch = 4,
                          .accumulation = 2,
                          .ranks = 6,
                          .reduction = VL_BY_RANK,
                          .class_weight_count = 2,
                          .class_weights = (double[]){0.5, 2},
                          .limits = {8, 4096, 1024, 16384},
                          .rank = 5,
                          .pass = 1};
    vl_request request;
    vl_error err;
    assert_int_equal(vl_request_read((vl_frame){stored.data, stored.size}, &request, &err), VL_OK);
    vl_request_write(&request, &again);
    vl_request_free(&request);
    assert_same_bytes(&stored, &again);
    stored = fixture("request.bin");
    vl_request_write(&(vl_request){VL_PACK, 77, 1234567890123, address}, &written);
    assert_same_bytes(&stored, &written);
}

static void reply_of_version_1(void **state)
{
    (void)state;
    vl_buffer stored = fixture("reply.bin"), written = {0};
    vl_reply reply;
    assert_int_equal(read_reply(&stored, stored.size, &reply), VL_OK);
    assert_true(reply.kind == VL_PACK && reply.id == 77 && reply.pack.passes == 2 && reply.pack.count == 2);
    const vl_pack_entry *entry = reply.pack.entries;
    assert_true(entry->ordinal == 97 && entry->loss_weight == 2 && entry->loss_share == 0.25);
    const vl_sample *sample = &entry->sample;
    assert_true(sample->record == 9 && sample->tokens == 3 && sample->prompt_tokens == 2 &&
                sample->target == 1);
    assert_true(sample->ids[2] == 7 && sample->roles[1] == VL_TOKEN_MEDIA && sample->positions[5] == 2.5f &&
                !sample->fault);
    const vl_medium *clip = sample->media;
    assert_true(clip->is_video && clip->frames == 2 && clip->height == 2 && clip->width == 4 &&
                clip->seconds_per_grid == 0.5f);
    assert_memory_equal(clip->pixels, pixels, sizeof pixels);
    assert_string_equal(entry[1].sample.place, "a.jsonl:4");
    assert_string_equal(entry[1].sample.fault, "cut off");
    vl_reply_write(&reply, &written);
    vl_reply_free(&reply);
    assert_same_bytes(&stored, &written);
}

static bool spoil(vl_pack *pack, int way)
{
    vl_sample *sample = &pack->entries[0].sample;
    // clang-format off
    switch (way) {
    case 0: pack->passes = 0; return true;
    case 1: pack->entries[0].loss_weight = NAN; return true;
    case 2: pack->entries[0].loss_share = -1; return true;
    case 3: sample->record = -1; return true;
    case 4: sample->tokens = 0; return true;
    case 5: sample->prompt_tokens = 4; return true;
    case 6: sample->roles[0] = VL_TOKEN_LABEL; return true;
    case 7: sample->roles[2] = 3; return true;
    case 8: sample->positions[8] = INFINITY; return true;
    case 9: sample->media[0].height = 3; return true;
    case 10: sample->media[0].height = -2, sample->media[0].width = -4; return true;
    case 11: sample->media[0].frames = sample->media[0].height = sample->media[0].width = INT32_MAX; return true;
    case 12: sample->media[0].seconds_per_grid = NAN; return true;
    case 13: sample->fault = vl_copy_text("with tokens"); return true;
    default: return false;
    }
    // clang-format on
}

static void spoiled_packs_are_refused(void **state)
{
    (void)state;
    vl_buffer stored = fixture("reply.bin");
    bool spoiled = true;
    for (int way = 0; spoiled; way++) {
        vl_reply reply;
        vl_buffer written = {0};
        assert_int_equal(read_reply(&stored, stored.size, &reply), VL_OK);
        spoiled = spoil(&reply.pack, way);
        vl_reply_write(&reply, &written);
        vl_reply_free(&reply);
        assert_int_equal(read_reply(&written, written.size, &reply), spoiled ? VL_FAILED : VL_OK);
        vl_reply_free(&reply);
        vl_buffer_free(&written);
    }
    vl_buffer_free(&stored);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(request_of_version_1),
        cmocka_unit_test(reply_of_version_1),
        cmocka_unit_test(spoiled_packs_are_refused),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
