#include "prep/chat/sequence/notices.h"

const char *vl_notice_text(vl_notice notice)
{
    static const char *const texts[VL_NOTICES] = {
        [VL_NOTICE_REASONING] =
            "the chat template leaves out the last answer's reasoning_content or <think> block, so that is "
            "not trained; to train it, use a thinking model, or pass its template as --chat_template",
        [VL_NOTICE_EARLIER_REASONING] =
            "the chat template leaves out an earlier answer's reasoning_content or <think> block, so that is "
            "not trained; a thinking model learns it from a record that ends with that answer",
        [VL_NOTICE_PART_OF_TEXT] = "the chat template leaves out part of a turn's text",
        [VL_NOTICE_OTHER_OPENING] =
            "the last answer does not start as the chat template's generation prompt ends, so the model will "
            "be prompted otherwise than it is trained; --chat_template_kwargs may switch thinking on or off",
        [VL_NOTICE_MEDIA_AS_TEXT] = "the chat template has no form for a picture or clip, so its placeholder "
                                    "is put into the turn's text; "
                                    "a server must do the same",
        [VL_NOTICE_TOOLS] = "the checkpoint's chat template has no form for tools, so the family's own "
                            "template writes them, and "
                            "is saved with the model",
        [VL_NOTICE_LATER_SYSTEM] = "a system turn after the first turn is trained on, but the chat template "
                                   "will leave it out when serving",
        [VL_NOTICE_BOX_MARKS] =
            "<bbox> or <ref-object> stays text, since the record has no \"objects\" to fill it",
        [VL_NOTICE_BOX_OUTSIDE] =
            "a box or point in the text lies outside the model's frame, which `show --html` names and draws; "
            "numbers in the text are never rescaled, but those in \"objects\" are",
        [VL_NOTICE_BOX_HOLDS_PICTURE] = "the text spells out a box or point, so its pictures are not cropped "
                                        "or flipped; those in \"objects\" "
                                        "would follow",
    };
    return texts[notice];
}
