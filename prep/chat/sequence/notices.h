/* Notices: ways in which a usable sample differs from its record, or from what the model will be served. The
 * index counts them, and warns once of each. */
#pragma once

typedef enum {
    VL_NOTICE_REASONING,
    VL_NOTICE_EARLIER_REASONING,
    VL_NOTICE_PART_OF_TEXT,
    VL_NOTICE_OTHER_OPENING,
    VL_NOTICE_MEDIA_AS_TEXT,
    VL_NOTICE_TOOLS,
    VL_NOTICE_LATER_SYSTEM,
    VL_NOTICE_BOX_MARKS,
    VL_NOTICE_BOX_OUTSIDE,
    VL_NOTICE_BOX_HOLDS_PICTURE,
    VL_NOTICES,
} vl_notice;

const char *vl_notice_text(vl_notice notice);
