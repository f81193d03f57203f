/* PDF: a file's two ends are read here, and the PDF module does the rest. */
#include "prep/image/formats/module.h"

enum { START_BYTES = VL_KIB, END_BYTES = 4 * VL_KIB }; /* readers allow stray bytes around both marks */

static vl_lazy_module poppler = {"libvltune-pdf.so", "vl_picture_module_start", VL_PICTURE_MODULE_VERSION,
                                 "PDF needs the PDF module; install libpoppler-glib-dev"};

static bool matches(vl_bytes file)
{
    return file.size && memmem(file.data, VL_MIN(file.size, START_BYTES), "%PDF-", 5);
}

/* Poppler would mend a cut-off file, and draw what is left of a page without a word. */
static vl_status read_header(vl_bytes file, vl_image_header *header, vl_error *err)
{
    size_t end = VL_MIN(file.size, END_BYTES);
    if (!memmem(file.data + file.size - end, end, "%%EOF", 5))
        return vl_fail(err, VL_BAD_DATA, "the PDF is cut off");
    return vl_module_read_header(&poppler, file, header, err);
}

static vl_status decode(vl_bytes file, const vl_image_header *header, vl_raster *raster, vl_error *err)
{
    return vl_module_decode(&poppler, file, header, raster, err);
}

const vl_image_format vl_pdf_format = {matches, read_header, NULL, decode, .has_pages = true};
