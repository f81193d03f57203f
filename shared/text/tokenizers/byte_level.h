/* Byte-level BPE as tokenizer.json describes it: NFC, a pre-tokenizer, and merges over bytes. */
#pragma once

#include "shared/files/json.h"
#include "shared/text/tokenizers/vocabulary.h"

typedef struct vl_byte_level vl_byte_level;

/* Fills `vocabulary`, which must outlive the result. Appends to `rules` whatever else decides ids. */
vl_status vl_byte_level_open(const json_t *file, vl_vocabulary *vocabulary, vl_buffer *rules,
                             vl_byte_level **out, vl_error *err);
void vl_byte_level_close(vl_byte_level *self);

/* Both take valid UTF-8. The first returns NULL if the text is normal already, or else a copy to free. */
char *vl_byte_level_normalise(const vl_byte_level *self, const char *text, size_t *size);
vl_status vl_byte_level_encode(const vl_byte_level *self, const char *text, size_t size, vl_tokens *tokens,
                               vl_error *err);

/* Appends bytes as tokenizer.json spells them, with a printable character for each. */
void vl_byte_level_spell(vl_buffer *out, const char *bytes, size_t size);
json_t *vl_special_token_entry(const char *text); /* as tokenizer files list it, without its id */
