/* The memory that a plan may take of a card that other programs use. */
#include "train/session/device.h"

#include <setjmp.h>
#include <stdarg.h>

#include <cmocka.h>

static int64_t free_mib;

static int64_t free_bytes(const vl_kernels *k)
{
    (void)k;
    return free_mib * VL_MIB;
}

static void a_nearly_full_card_has_no_room_and_never_less(void **state)
{
    (void)state;
    vl_kernels card = {.is_gpu = true, .free_bytes = free_bytes};
    vl_launch alone = {.size = 1};
    free_mib = 1000;
    assert_int_equal(vl_device_budget(&card, &alone), 552 * VL_MIB);
    free_mib = 70;
    assert_int_equal(vl_device_budget(&card, &alone), 0);
}

int main(void)
{
    const struct CMUnitTest tests[] = {cmocka_unit_test(a_nearly_full_card_has_no_room_and_never_less)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
