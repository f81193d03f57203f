/* A standard template is one that writes what the family's built-in template does. Runs, caches and indexes
 * that were made with the built-in one then stay valid. */
#pragma once

#include "prep/chat/writer.h"

/* Whether it is, byte for byte, one of the texts that the family's models are published with. The built-in
 * template writes in its place, which takes less time. */
bool vl_is_published_standard(const vl_template *built_in, const char *text);

/* Whether the writer's two templates give the same tokens and labels on a range of small chats. */
bool vl_writes_as_built_in(const vl_chat_writer *writer);
