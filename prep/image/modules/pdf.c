/* A page of a PDF through Poppler, drawn on white with Cairo. */
#include "prep/image/formats/module.h"

#include <math.h>
#include <poppler.h>

enum { POINTS_PER_INCH = 72 };

/* Poppler leaves out text that it has no font for, and says so only in GLib's log. */
static _Thread_local char missing_font[256];

static void on_log(const char *domain, GLogLevelFlags level, const char *message, void *context)
{
    (void)domain, (void)level, (void)context;
    const char *found = strstr(message, "Couldn't find a font");
    found = found ? found : strstr(message, "Missing language pack");
    if (found)
        g_strlcpy(missing_font, found, sizeof missing_font);
}

static vl_status choose_page(PopplerDocument *document, int32_t wanted, PopplerPage **page, vl_error *err)
{
    int pages = poppler_document_get_n_pages(document);
    if (!wanted && pages > 1)
        return vl_fail(err, VL_BAD_DATA, "the PDF has %d pages; name one by adding #page=N to its path",
                       pages);
    if (wanted > pages)
        return vl_fail(err, VL_BAD_DATA, "the PDF has no page %d, since its last is %d", wanted, pages);
    *page = poppler_document_get_page(document, wanted ? wanted - 1 : 0);
    return *page ? VL_OK : vl_fail(err, VL_BAD_DATA, "the PDF's page is damaged");
}

/* The page holds its document. */
static vl_status open_page(vl_bytes file, int32_t wanted, PopplerPage **page, vl_error *err)
{
    GError *fault = NULL;
    GBytes *bytes = g_bytes_new_static(file.data, file.size);
    PopplerDocument *document = poppler_document_new_from_bytes(bytes, NULL, &fault);
    g_bytes_unref(bytes);
    if (!document) {
        vl_error_set(err, VL_BAD_DATA, "the PDF is unreadable (%s)", fault ? fault->message : "damaged");
        g_clear_error(&fault);
        return VL_BAD_DATA;
    }
    vl_status status = choose_page(document, wanted, page, err);
    g_object_unref(document);
    return status;
}

static int32_t to_pixels(double points, double dots_per_inch)
{
    return (int32_t)fmin(fmax(ceil(points * dots_per_inch / POINTS_PER_INCH), 0), INT32_MAX);
}

static vl_status read_header(vl_bytes file, vl_image_header *header, vl_error *err)
{
    PopplerPage *page;
    VL_TRY(open_page(file, header->page, &page, err));
    double width, height;
    poppler_page_get_size(page, &width, &height);
    g_object_unref(page);
    header->size =
        (vl_extent){to_pixels(height, header->dots_per_inch), to_pixels(width, header->dots_per_inch)};
    return VL_OK;
}

static cairo_status_t draw(PopplerPage *page, const vl_image_header *header, uint8_t *words)
{
    vl_extent size = header->size;
    cairo_surface_t *surface = cairo_image_surface_create_for_data(words, CAIRO_FORMAT_RGB24, size.width,
                                                                   size.height, size.width * 4);
    cairo_t *pen = cairo_create(surface);
    cairo_status_t status = cairo_status(pen);
    if (status == CAIRO_STATUS_SUCCESS) {
        cairo_scale(pen, header->dots_per_inch / POINTS_PER_INCH, header->dots_per_inch / POINTS_PER_INCH);
        poppler_page_render(page, pen);
        status = cairo_status(pen);
    }
    cairo_destroy(pen);
    cairo_surface_finish(surface);
    cairo_surface_destroy(surface);
    return status;
}

static vl_status decode(vl_bytes file, const vl_image_header *header, vl_raster *raster, vl_error *err)
{
    PopplerPage *page;
    VL_TRY(open_page(file, header->page, &page, err));
    size_t count = vl_extent_bytes(header->size) / 3;
    uint8_t *pixels = raster->pixels = memset(vl_pixels_allocate(count * 4), 255, count * 4);
    missing_font[0] = 0;
    cairo_status_t status = draw(page, header, pixels);
    g_object_unref(page);
    if (status != CAIRO_STATUS_SUCCESS)
        return vl_fail(err, VL_BAD_DATA, "the PDF's page cannot be drawn (%s)",
                       cairo_status_to_string(status));
    if (missing_font[0])
        return vl_fail(err, VL_BAD_DATA,
                       "the page's text cannot be drawn on this host (%s); install fonts "
                       "such as fonts-urw-base35 and fonts-noto-cjk, and poppler-data",
                       missing_font);
    for (size_t i = 0; i < count; i++) {
        uint32_t word;
        memcpy(&word, pixels + i * 4, sizeof word);
        memcpy(pixels + i * 3, (uint8_t[]){(uint8_t)(word >> 16), (uint8_t)(word >> 8), (uint8_t)word}, 3);
    }
    return VL_OK;
}

const vl_picture_module *vl_picture_module_start(void)
{
    static const vl_picture_module module = {VL_PICTURE_MODULE_VERSION, read_header, decode};
    g_log_set_handler("Poppler", G_LOG_LEVEL_MASK, on_log, NULL);
    return &module;
}
