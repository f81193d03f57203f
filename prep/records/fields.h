/* Questions about a record's fields, whichever container they came from. */
#pragma once

#include "prep/records/blob.h"
#include "shared/base/memory.h"

/* The object's member, or NULL if it is absent or null: tables fill their gaps with null. */
json_t *vl_member(const json_t *object, const char *key);
json_t *vl_either_member(const json_t *object, const char *key, const char *other_key);

bool vl_is_empty(const json_t *value); /* absent, null, or text, a list or an object with nothing in it */
bool vl_holds_blob(json_t *value);
const char *vl_kind_of(json_t *value); /* for messages: "text", "a number", "a list" and so on */

/* Adds the keys of the object's members that are neither empty nor `known`, each after `prefix` and once. */
void vl_add_other_keys(json_t *object, const char *const *known, const char *prefix, vl_strings *keys);

uint64_t vl_fields_hash(json_t *value, uint64_t seed);
