#include "train/report/estimate.h"

#include "shared/base/memory.h"

#include <ctype.h>
#include <string.h>

/* From NVIDIA's data sheets. The first `driver` that matches counts. */
// clang-format off
static const vl_card cards[] = {
    {"h100", "H100 80GB", 989, 3.35, 78, true, true},
    {"h100-pcie", "H100 PCIe", 756, 2.0, 78, true, true},
    {"h200", "H200", 989, 4.8, 138, true, true},
    {"a100-40gb", "A100-SXM4-40GB", 312, 1.55, 38},
    {"a100", "A100", 312, 2.04, 78},
    {"l40s", "L40S", 362, 0.864, 43, true},
    {"l4", "NVIDIA L4", 121, 0.3, 21, true},
    {"a10", "NVIDIA A10", 125, 0.6, 21},
    {"a6000", "RTX A6000", 155, 0.768, 46},
    {"rtx3090", "RTX 3090", 71, 0.936, 22.5},
    {"rtx4090", "RTX 4090", 165, 1.008, 22.5, true},
    {"rtx5090", "RTX 5090", 209, 1.792, 30, true},
};
// clang-format on

/* The shares of its peak that each kind of kernel reaches on an H100 under load. Attention's are those of
 * docs/attention.md, whose backward pass counts as 2.5 forward ones. */
static const double MATMUL_SHARE = 0.66, FP8_SHARE = 1.1, MEMORY_SHARE = 0.8;
static const double HOPPER_FORWARD_SHARE = 0.54, HOPPER_BACKWARD_SHARE = 0.38;
static const double PORTABLE_FORWARD_SHARE = 0.5,
                    PORTABLE_BACKWARD_SHARE = 0.35; /* of an older card's peak */
static const double CALL_SECONDS = 4e-6, HOST_BYTES_PER_SECOND = 25e9;

const vl_card *vl_measured_card(void)
{
    return cards;
}

/* In any letter case, and whatever stands between letters and digits. */
static bool is_same_name(const char *typed, const char *name)
{
    for (;; typed++, name++) {
        typed += strspn(typed, " -_");
        name += strspn(name, "-");
        if (!*name || tolower((unsigned char)*typed) != *name)
            return !*name && !*typed;
    }
}

vl_status vl_card_named(const char *name, const vl_card **card, vl_error *err)
{
    for (*card = cards; *card < cards + VL_COUNT(cards); ++*card)
        if (is_same_name(name, (*card)->name))
            return VL_OK;
    vl_buffer names = {0};
    for (size_t i = 0; i < VL_COUNT(cards); i++)
        vl_buffer_printf(&names, "%s%s", i ? "|" : "", cards[i].name);
    vl_error_set(err, VL_USAGE, "--gpu: '%s' is not one of %s; --memory_limit_gib plans for any size", name,
                 names.data);
    vl_buffer_free(&names);
    return VL_USAGE;
}

const vl_card *vl_card_of_device(const char *driver_name)
{
    for (const vl_card *card = cards; card < cards + VL_COUNT(cards); card++) {
        const char *found = strstr(driver_name, card->driver);
        if (found && !isalnum((unsigned char)found[strlen(card->driver)]) && !strstr(driver_name, "MIG"))
            return card;
    }
    return NULL;
}

double vl_work_seconds(const vl_card *card, const vl_work *work)
{
    double forward = card->is_hopper ? HOPPER_FORWARD_SHARE : PORTABLE_FORWARD_SHARE;
    double backward = card->is_hopper ? HOPPER_BACKWARD_SHARE : PORTABLE_BACKWARD_SHARE;
    double flops_at_peak = work->matmul_flops / MATMUL_SHARE + work->fp8_flops / FP8_SHARE +
                           work->attention_flops / forward + work->attention_backward_flops / backward;
    return flops_at_peak / (card->teraflops * 1e12) + work->bytes / (MEMORY_SHARE * card->terabytes * 1e12) +
           work->calls * CALL_SECONDS;
}

/* Gradients are read for their norm and again for the update. State is read and written. */
double vl_update_seconds(const vl_card *card, double gradient_bytes, double state_bytes, double host_bytes)
{
    return 2 * (gradient_bytes + state_bytes) / (MEMORY_SHARE * card->terabytes * 1e12) +
           host_bytes / HOST_BYTES_PER_SECOND;
}
