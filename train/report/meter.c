#include "train/report/meter.h"

#include "shared/base/log.h"

static const double FADING = 0.9, TERMINAL_PAUSE_SECONDS = 0.2, LONGEST_SILENCE_SECONDS = 60;

static void add_effort(vl_effort *sum, double kept, vl_effort step)
{
    *sum = (vl_effort){sum->steps * kept + step.steps, sum->seconds * kept + step.seconds,
                       sum->tokens * kept + step.tokens, sum->flops * kept + step.flops,
                       sum->waited_seconds * kept + step.waited_seconds};
}

void vl_meter_add(vl_meter *meter, vl_effort step)
{
    add_effort(&meter->unlogged, 1, step);
    /* The first step also warms up, so it says nothing about the next. */
    add_effort(&meter->recent, meter->steps++ == 1 ? 0 : FADING, step);
}

void vl_meter_log(vl_meter *meter, json_t *entry)
{
    const vl_effort *effort = &meter->unlogged;
    json_object_set_new(entry, "tokens_per_second", vl_json_number(effort->tokens / effort->seconds));
    json_object_set_new(entry, "data_wait_seconds", vl_json_number(effort->waited_seconds));
    json_object_set_new(entry, "seconds", vl_json_number(effort->seconds));
    json_object_set_new(entry, "tokens", json_integer((json_int_t)effort->tokens));
    json_object_set_new(entry, "tflops", vl_json_number(effort->flops / effort->seconds / 1e12));
    meter->unlogged = (vl_effort){0};
}

void vl_meter_show(vl_meter *meter, vl_standing now, bool logged)
{
    double pause = vl_log_is_terminal() ? TERMINAL_PAUSE_SECONDS : LONGEST_SILENCE_SECONDS;
    if (!logged && meter->steps > 1 && vl_seconds() - meter->shown_at < pause)
        return;
    meter->shown_at = vl_seconds();
    const vl_effort *recent = &meter->recent;
    vl_buffer line = {0};
    vl_buffer_printf(&line, "step %lld/%lld  epoch %.2f  loss %.4f", (long long)now.step,
                     (long long)now.total_steps, now.epochs, now.loss);
    for (const char *const *key = (const char *const[]){"reward", "rewards/accuracies", NULL}; *key; key++)
        if (json_is_number(json_object_get(now.entry, *key)))
            vl_buffer_printf(&line, "  %s %.3f", *key, json_number_value(json_object_get(now.entry, *key)));
    vl_buffer_printf(&line, "  %.0f tokens/s", recent->tokens / recent->seconds);
    if (meter->peak_flops > 0)
        vl_buffer_printf(&line, "  %.0f%% of peak",
                         100 * recent->flops / recent->seconds / meter->peak_flops);
    vl_buffer_printf(
        &line, "  data wait %.1f%%  %s left", 100 * recent->waited_seconds / recent->seconds,
        vl_duration((double)(now.total_steps - now.step) * recent->seconds / recent->steps).text);
    if (logged)
        vl_log("%s", line.data);
    else
        vl_log_transient("%s", line.data);
    vl_buffer_free(&line);
}
