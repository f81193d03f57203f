/* Scanners and X-ray exports store 8 or 12 bits in 16 without scaling them up. The high byte of such a
 * picture is black, so its brightest sample decides which 8 bits count. */
#include "prep/image/formats/format.h"

void vl_grey16_to_rgb(uint8_t *pixels, size_t count)
{
    uint16_t sample, used = 0;
    for (size_t i = 0; i < count; i++) {
        memcpy(&sample, pixels + i * sizeof sample, sizeof sample);
        used |= sample;
    }
    int shift = used < 1 << 8 ? 0 : used < 1 << 12 ? 4 : 8;
    for (size_t i = count; i-- > 0;) {
        memcpy(&sample, pixels + i * sizeof sample, sizeof sample);
        memset(pixels + i * 3, sample >> shift, 3);
    }
}
