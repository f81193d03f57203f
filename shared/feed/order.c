#include "shared/feed/order.h"

vl_status vl_settle_order(vl_settings *settings, vl_error *err)
{
    vl_training_options *options = &settings->training;
    if (options->group_by_length && !options->shuffle)
        return vl_contradiction("--group_by_length", "--shuffle False", err);
    if (!options->group_by_length && options->shuffle)
        return VL_OK;
    vl_sampling_strategy implied = options->group_by_length ? VL_SAMPLE_BY_LENGTH : VL_SAMPLE_SEQUENTIAL;
    if (VL_GIVEN(settings, training.train_sampling_strategy) && options->train_sampling_strategy != implied)
        return vl_contradiction("--train_sampling_strategy",
                                options->group_by_length ? "--group_by_length" : "--shuffle False", err);
    options->train_sampling_strategy = implied;
    return VL_OK;
}

vl_ordering vl_training_ordering(const vl_training_options *options)
{
    static const vl_ordering orderings[] = {
        [VL_SAMPLE_RANDOM] = VL_SHUFFLED,
        [VL_SAMPLE_SEQUENTIAL] = VL_IN_ORDER,
        [VL_SAMPLE_BY_LENGTH] = VL_GROUPED_BY_LENGTH,
    };
    return orderings[options->train_sampling_strategy];
}
