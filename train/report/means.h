/* Running means of named numbers: a JSON object that has a sum and a weight for each name. */
#pragma once

#include <jansson.h>

/* `values` is an object of numbers. A null among them gives its name a place, but no weight. */
void vl_means_add(json_t *means, json_t *values, double weight);
/* Adds each mean to `entry`, under its name after `prefix`. */
void vl_means_report(json_t *means, const char *prefix, json_t *entry);
