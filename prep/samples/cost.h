/* The FLOPs of a forward pass, by which samples are dealt to ranks. */
#pragma once

#include "shared/model/config.h"

double vl_decoder_cost(const vl_model_config *config, double tokens, double labels);
double vl_tower_cost(const vl_model_config *config, const vl_medium *medium);
