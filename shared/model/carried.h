/* What an output says about how its data was prepared. The family writes that in transformers' terms, as
 * nearly as they allow. The flags themselves go under "vltune_flags" in the settings for pictures, and are
 * the defaults of whatever vltune later does with that model. */
#pragma once

#include "shared/data/summary.h"
#include "shared/model/family.h"

vl_media_settings vl_media_settings_of(const vl_summary *summary, const vl_model_config *config);

/* Data without video leaves the source's flags for video as they are. */
void vl_carried_flags_write(const vl_summary *summary, vl_model_documents *documents);
/* Gives the model's flags to options that nothing has set, with a note. Does nothing without a model. */
vl_status vl_carried_flags_presume(vl_settings *settings, vl_error *err);
