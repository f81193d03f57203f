#include "train/loop/schedule.h"

#include <jansson.h>
#include <math.h>
#include <string.h>

/* Reads the arguments one by one. What is left at the end is unknown to the schedule. */
typedef struct {
    json_t *left;
    const char *wrong; /* the first whose value cannot be used */
} arguments;

static double take_number(arguments *given, const char *name, double fallback)
{
    json_t *value = json_object_get(given->left, name);
    double number = json_is_number(value) ? json_number_value(value) : fallback;
    if (value && !json_is_null(value) && (!json_is_number(value) || number < 0))
        given->wrong = name;
    json_object_del(given->left, name);
    return number;
}

static vl_curve take_curve(arguments *given, const char *name, vl_curve fallback)
{
    static const char *const names[] = {"linear", "cosine", "1-sqrt"};
    json_t *value = json_object_get(given->left, name);
    if (!value)
        return fallback;
    vl_curve curve = 0;
    while (curve < VL_COUNT(names) &&
           !(json_is_string(value) && strcmp(json_string_value(value), names[curve]) == 0))
        curve++;
    if (curve == VL_COUNT(names))
        given->wrong = name;
    json_object_del(given->left, name);
    return curve;
}

static vl_status take_floor(arguments *given, double highest_rate, vl_schedule *s, vl_error *err)
{
    double rate = take_number(given, "min_lr", NAN), share = take_number(given, "min_lr_rate", NAN);
    if (isnan(rate) == isnan(share))
        return vl_fail(err, VL_USAGE, "this schedule needs either min_lr or min_lr_rate");
    s->last_share = isnan(share) ? rate / highest_rate : share;
    s->cycles = take_number(given, "num_cycles", 0.5);
    if (s->kind == VL_COSINE_WARMUP_WITH_MIN_LR)
        s->first_share = take_number(given, "warmup_lr_rate", NAN);
    return VL_OK;
}

static vl_status take_stages(arguments *given, vl_schedule *s, vl_error *err)
{
    double after_warmup = s->total_steps - s->warmup_steps,
           stable = take_number(given, "num_stable_steps", NAN);
    s->decay_steps = take_number(given, "num_decay_steps", after_warmup - stable);
    s->stable_steps = isnan(stable) ? after_warmup - s->decay_steps : stable;
    s->warmup_curve = take_curve(given, "warmup_type", VL_LINEAR_CURVE);
    s->decay_curve = take_curve(given, "decay_type", VL_COSINE_CURVE);
    s->last_share = take_number(given, "min_lr_ratio", 0);
    s->cycles = take_number(given, "num_cycles", 0.5);
    return isnan(s->decay_steps) ? vl_fail(err, VL_USAGE, "this schedule needs num_decay_steps") : VL_OK;
}

static vl_status take_arguments(arguments *given, double highest_rate, vl_schedule *s, vl_error *err)
{
    switch (s->kind) {
    case VL_COSINE:
    case VL_COSINE_WITH_RESTARTS:
        s->cycles = take_number(given, "num_cycles", s->kind == VL_COSINE ? 0.5 : 1);
        return VL_OK;
    case VL_POLYNOMIAL:
        s->last_share = take_number(given, "lr_end", 1e-7) / highest_rate;
        s->power = take_number(given, "power", 1);
        return s->last_share < 1 ? VL_OK : vl_fail(err, VL_USAGE, "lr_end must be below --learning_rate");
    case VL_INVERSE_SQRT:
        s->timescale = take_number(given, "timescale", s->warmup_steps > 0 ? s->warmup_steps : 10000);
        return s->timescale > 0 ? VL_OK : vl_fail(err, VL_USAGE, "timescale must be above 0");
    case VL_COSINE_WITH_MIN_LR:
    case VL_COSINE_WARMUP_WITH_MIN_LR:
        return take_floor(given, highest_rate, s, err);
    case VL_WARMUP_STABLE_DECAY:
        return take_stages(given, s, err);
    default:
        return VL_OK;
    }
}

static vl_status read_arguments(const vl_training_options *options, vl_schedule *s, vl_error *err)
{
    arguments given = {
        json_loads(options->lr_scheduler_kwargs ? options->lr_scheduler_kwargs : "{}", 0, NULL)};
    vl_status status = json_is_object(given.left) ? take_arguments(&given, options->learning_rate, s, err)
                                                  : vl_fail(err, VL_USAGE, "expected a JSON object");
    if (given.wrong)
        status = vl_fail(err, VL_USAGE, "%s has a value that the schedule cannot use", given.wrong);
    else if (status == VL_OK && json_object_size(given.left))
        status = vl_fail(err, VL_USAGE, "this --lr_scheduler_type takes no %s",
                         json_object_iter_key(json_object_iter(given.left)));
    else if (status == VL_OK && !isfinite(s->last_share))
        status = vl_fail(err, VL_USAGE, "min_lr needs a --learning_rate above 0");
    json_decref(given.left);
    return status;
}

vl_status vl_schedule_make(const vl_training_options *options, int64_t total_steps, vl_schedule *schedule,
                           vl_error *err)
{
    double share = options->warmup_steps > 0 ? options->warmup_steps : options->warmup_ratio;
    *schedule = (vl_schedule){
        .kind = options->lr_scheduler_type,
        .warmup_steps =
            options->warmup_steps >= 1 ? floor(options->warmup_steps) : ceil((double)total_steps * share),
        .total_steps = (double)total_steps,
    };
    return read_arguments(options, schedule, err) == VL_OK ? VL_OK
                                                           : vl_error_locate(err, "--lr_scheduler_kwargs");
}

static double cosine(double cycles, double progress)
{
    return 0.5 * (1 + cos(M_PI * cycles * 2 * progress));
}

static double above_floor(const vl_schedule *s, double share)
{
    return fmax(0, share * (1 - s->last_share) + s->last_share);
}

static double warm_up(const vl_schedule *s, double step)
{
    double progress = step / fmax(1, s->warmup_steps);
    if (s->kind == VL_COSINE_WARMUP_WITH_MIN_LR)
        return isnan(s->first_share)
                   ? (step + 1) / fmax(1, s->warmup_steps)
                   : s->first_share + (1 - s->first_share) * step / fmax(1, s->warmup_steps - 1);
    if (s->kind != VL_WARMUP_STABLE_DECAY)
        return progress;
    return above_floor(s, s->warmup_curve == VL_LINEAR_CURVE   ? progress
                          : s->warmup_curve == VL_COSINE_CURVE ? 0.5 * (1 - cos(M_PI * progress))
                                                               : 1 - sqrt(1 - progress));
}

static double stay_then_decay(const vl_schedule *s, double since_warmup)
{
    if (since_warmup < s->stable_steps)
        return 1;
    if (since_warmup >= s->stable_steps + s->decay_steps)
        return s->last_share;
    double progress = (since_warmup - s->stable_steps) / fmax(1, s->decay_steps);
    return above_floor(s, s->decay_curve == VL_LINEAR_CURVE   ? 1 - progress
                          : s->decay_curve == VL_COSINE_CURVE ? cosine(s->cycles, progress)
                                                              : 1 - sqrt(progress));
}

double vl_schedule_share(const vl_schedule *schedule, int64_t steps_done)
{
    const vl_schedule *s = schedule;
    double step = (double)steps_done;
    if (s->kind != VL_CONSTANT_RATE && step < s->warmup_steps)
        return warm_up(s, step);
    double since_warmup = step - s->warmup_steps, span = fmax(1, s->total_steps - s->warmup_steps);
    switch (s->kind) {
    case VL_LINEAR:
        return fmax(0, (s->total_steps - step) / span);
    case VL_COSINE:
    case VL_COSINE_WITH_MIN_LR:
        return above_floor(s, cosine(s->cycles, since_warmup / span));
    case VL_COSINE_WARMUP_WITH_MIN_LR:
        return above_floor(s, cosine(s->cycles, (since_warmup + 1) / span));
    case VL_COSINE_WITH_RESTARTS:
        return cosine(0.5, fmod(s->cycles * (since_warmup / span), 1));
    case VL_POLYNOMIAL:
        return above_floor(s, pow(1 - since_warmup / span, s->power));
    case VL_INVERSE_SQRT:
        return 1 / sqrt((since_warmup + s->timescale) / s->timescale);
    case VL_WARMUP_STABLE_DECAY:
        return stay_then_decay(s, since_warmup);
    default:
        return 1;
    }
}
