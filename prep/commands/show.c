/* `show`: one sample, with its trained tokens marked. */
#include "prep/commands/commands.h"
#include "prep/commands/sweep.h"
#include "prep/commands/view.h"
#include "prep/dataset/dataset.h"
#include "shared/base/log.h"
#include "shared/files/files.h"

#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

static vl_status present(const vl_view *view, const char *page_path, vl_error *err)
{
    if (view->sample->fault)
        return vl_fail(err, VL_BAD_DATA, "%s: %s", view->sample->place, view->sample->fault);
    vl_buffer text = {0}, page = {0};
    vl_view_text(view, isatty(STDOUT_FILENO) && !getenv("NO_COLOR"), &text);
    fwrite(text.data, 1, text.size, stdout);
    vl_status status = page_path ? vl_view_page(view, &page, err) : VL_OK;
    if (page_path && status == VL_OK)
        status = vl_file_write(page_path, page.data, page.size, err);
    vl_buffer_free(&page);
    vl_buffer_free(&text);
    return status;
}

vl_status vl_show_command(vl_settings *settings, vl_error *err)
{
    vl_dataset *dataset;
    VL_TRY(vl_dataset_open_leniently(settings, &dataset, err));
    vl_draft draft;
    vl_sample sample;
    vl_view view = {vl_dataset_processor(dataset), &vl_dataset_index(dataset)->summary, &draft, &sample};
    for (size_t i = 0; i < view.summary->warnings.count; i++)
        vl_warn("%s", view.summary->warnings.items[i]);
    vl_status status =
        vl_dataset_inspect(dataset, settings->command.record, vl_first_draw(settings), &draft, &sample, err);
    if (status == VL_OK)
        status = present(&view, settings->command.html, err);
    vl_sample_free(&sample);
    vl_draft_free(&draft);
    vl_dataset_close(dataset);
    return status;
}
