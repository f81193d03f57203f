/* Checks or times the kernel tables. docs/kernels.md describes its use. */
#include "tests/kernels/harness/record.h"

#include "kernels/profile.h"
#include "shared/base/log.h"

#include <malloc.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static const char usage[] = "usage: harness [FLAG...] [WORD...]\n"
                            "Runs the cases whose names hold one of the words, or all.\n"
                            "  --cpu            check the CPU table alone, even if there is a GPU\n"
                            "  --gpu            check the GPU against the CPU, but not the CPU itself\n"
                            "  --quick          only the small cases, as for compute-sanitizer\n"
                            "  --time[=SECONDS] time the real models' shapes, each for so long (0.1)\n"
                            "  --deterministic  time the table that repeats bit for bit\n"
                            "  --portable       time the kernels that every supported card runs\n"
                            "  --profile        end with a profile of the CPU's checks\n";

static const kernel_case *const suites[] = {matmul_cases,   norm_cases,   layer_cases,      row_cases,
                                            training_cases, coding_cases, attention_cases,  recurrent_cases,
                                            gate_cases,     expert_cases, generation_cases, tile_cases};
static const char *const layout_names[LAYOUTS] = {"dense", "padded", "skewed"};

typedef struct {
    bool cpu_only, gpu_only, quick, profile;
    double timing_seconds;
    vl_kernel_settings timed;
    vl_strings words;
    vl_kernels *cpu, *threaded, *gpu, *deterministic, *portable;
} harness;

static bool parse(harness *h, int count, char **arguments)
{
    for (int i = 1; i < count; i++) {
        const char *word = arguments[i];
        if (strcmp(word, "--cpu") == 0)
            h->cpu_only = true;
        else if (strcmp(word, "--gpu") == 0)
            h->gpu_only = true;
        else if (strcmp(word, "--quick") == 0)
            h->quick = true;
        else if (strcmp(word, "--profile") == 0)
            h->profile = true;
        else if (strcmp(word, "--deterministic") == 0)
            h->timed.deterministic = true;
        else if (strcmp(word, "--portable") == 0)
            h->timed.portable = true;
        else if (strcmp(word, "--time") == 0)
            h->timing_seconds = 0.1;
        else if (vl_starts_with(word, "--time=") && strtod(word + strlen("--time="), NULL) > 0)
            h->timing_seconds = strtod(word + strlen("--time="), NULL);
        else if (word[0] == '-')
            return false;
        else
            vl_strings_add(&h->words, word);
    }
    return !(h->cpu_only && h->gpu_only);
}

static vl_status open_tables(harness *h, vl_error *err)
{
    h->cpu = vl_cpu_kernels(&(vl_kernel_settings){.threads = h->gpu_only || h->timing_seconds > 0 ? 0 : 1});
    h->threaded = vl_cpu_kernels(&(vl_kernel_settings){.threads = 3});
    if (h->profile)
        vl_profile_start(h->threaded);
    if (h->cpu_only || (!h->gpu_only && vl_gpu_count() == 0))
        return VL_OK;
    if (h->timing_seconds > 0)
        return vl_cuda_kernels(&h->timed, &h->gpu, err);
    VL_TRY(vl_cuda_kernels(&(vl_kernel_settings){0}, &h->gpu, err));
    VL_TRY(vl_cuda_kernels(&(vl_kernel_settings){.deterministic = true}, &h->deterministic, err));
    return vl_cuda_kernels(&(vl_kernel_settings){.portable = true}, &h->portable, err);
}

static void close_tables(harness *h)
{
    vl_kernels *tables[] = {h->cpu, h->threaded, h->gpu, h->deterministic, h->portable};
    for (size_t i = 0; i < VL_COUNT(tables); i++)
        if (tables[i]) {
            vl_profile_stop(tables[i]);
            tables[i]->destroy(tables[i]);
        }
}

static bool chosen(const harness *h, const kernel_case *test)
{
    bool named = h->words.count == 0;
    for (size_t i = 0; i < h->words.count; i++)
        named = named || strstr(test->name, h->words.items[i]);
    if (strstr(test->name, "fp8") && h->gpu && !h->gpu->has_fp8)
        return false;
    if (h->timing_seconds > 0)
        return named && test->kind == TIMED;
    return named && test->kind <= (h->quick ? QUICK : h->gpu ? LARGE : FULL);
}

/* Prints the trial's failures, frees it, and returns whether it had none. */
static bool conclude(trial *t, const char *table, trial_layout layout)
{
    bool passed = t->failures.size == 0;
    if (!passed)
        printf("FAILED %s, %s, %s:\n%s", t->test->name, table, layout_names[layout], t->failures.data);
    trial_free(t);
    return passed;
}

static bool check_cpu(const harness *h, const trial *reference, trial_layout layout)
{
    trial t = {h->threaded, reference->test, layout};
    trial_run(&t);
    judge_identical(&t, reference);
    return conclude(&t, "three threads against one", layout);
}

static bool check_gpu(const vl_kernels *k, const char *table, const trial *reference, trial_layout layout,
                      double *used)
{
    trial t = {k, reference->test, layout};
    trial_run(&t);
    double share = judge_close(&t, reference);
    *used = VL_MAX(*used, share);
    return conclude(&t, table, layout);
}

static bool check_repeats(const harness *h, const trial *reference)
{
    trial first = {h->deterministic, reference->test, DENSE}, second = first;
    trial_run(&first);
    trial_run(&second);
    judge_close(&first, reference);
    judge_identical(&second, &first);
    bool passed = conclude(&first, "deterministic", DENSE);
    return conclude(&second, "deterministic, repeated", DENSE) && passed;
}

static bool check(const harness *h, const kernel_case *test)
{
    trial reference = {h->cpu, test, DENSE};
    trial_run(&reference);
    bool passed = true, of_cpu = !h->gpu_only && test->kind != LARGE;
    double used = 0;
    if (of_cpu)
        judge_gradients(&reference);
    for (trial_layout layout = DENSE; layout < (test->kind == LARGE ? PADDED : LAYOUTS); layout++) {
        if (of_cpu)
            passed &= check_cpu(h, &reference, layout);
        if (h->gpu)
            passed &= check_gpu(h->gpu, "GPU", &reference, layout, &used);
    }
    if (h->gpu) {
        passed &= check_gpu(h->portable, "portable", &reference, PADDED, &used);
        passed &= check_repeats(h, &reference);
    }
    passed &= conclude(&reference, "CPU", DENSE);
    if (passed && h->gpu)
        printf("ok %-52s %3.0f%% of its tolerance\n", test->name, 100 * used);
    else if (passed)
        printf("ok %s\n", test->name);
    return passed;
}

static bool time_case(const harness *h, const kernel_case *test)
{
    trial t = {h->gpu ? h->gpu : h->cpu, test, DENSE, .timing_seconds = h->timing_seconds};
    trial_run(&t);
    return conclude(&t, "timing", DENSE);
}

static vl_status run_cases(const harness *h, vl_error *err)
{
    int cases = 0, failures = 0;
    for (size_t suite = 0; suite < VL_COUNT(suites); suite++)
        for (const kernel_case *test = suites[suite]; test->name; test++)
            if (chosen(h, test)) {
                cases++;
                failures += !(h->timing_seconds > 0 ? time_case(h, test) : check(h, test));
            }
    if (h->profile) {
        vl_buffer report = {0};
        VL_TRY(vl_profile_report(h->threaded, &report, err));
        printf("%s", report.data ? report.data : "");
        vl_buffer_free(&report);
    }
    printf("%d cases on %s, %d failed\n", cases, h->gpu ? h->gpu->name : "the CPU", failures);
    if (cases == 0)
        return vl_fail(err, VL_USAGE, "no case has such a name");
    return failures ? vl_fail(err, VL_FAILED, "%d of %d cases failed", failures, cases) : VL_OK;
}

int main(int count, char **arguments)
{
    setvbuf(stdout, NULL, _IOLBF, 0);
    /* Every run of a case takes the same memory again, and fresh pages cost more than the kernels do. */
    mallopt(M_MMAP_MAX, 0);
    mallopt(M_TRIM_THRESHOLD, VL_GIB);
    harness h = {0};
    vl_error err = {0};
    vl_status status =
        parse(&h, count, arguments) ? open_tables(&h, &err) : vl_fail(&err, VL_USAGE, "%s", usage);
    if (status == VL_OK)
        status = run_cases(&h, &err);
    if (status != VL_OK)
        vl_log_error(&err);
    close_tables(&h);
    vl_strings_free(&h.words);
    return vl_exit_code(status);
}
