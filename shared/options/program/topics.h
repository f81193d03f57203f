/* The topics by which --help, the man page and the flag reference arrange the options. */
#pragma once

#include "shared/options/catalog.h"

typedef struct {
    const char *name, *title;
    const char
        *starts;      /* "a|b": each of these rows is the topic's, with those after it until another start */
    const char *page; /* in docs/ */
} vl_topic;

/* In the order in which they are shown, until a NULL name. */
extern const vl_topic vl_topics[];

/* NULL for an option that only the programs themselves pass. */
const vl_topic *vl_topic_of(vl_catalog_entry entry);
