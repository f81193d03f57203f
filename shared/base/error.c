#include "shared/base/error.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static void append(vl_error *err, const char *text)
{
    size_t used = strlen(err->message);
    size_t size = strnlen(text, sizeof err->message - 1 - used);
    memcpy(err->message + used, text, size);
    err->message[used + size] = '\0';
}

void vl_error_set(vl_error *err, vl_status status, const char *format, ...)
{
    char message[sizeof err->message]; /* the arguments may point into the old message */
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    err->status = status;
    err->message[0] = '\0';
    append(err, message);
}

vl_status vl_error_locate(vl_error *err, const char *format, ...)
{
    vl_error cause = *err;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(err->message, sizeof err->message / 2, format, arguments);
    va_end(arguments);
    append(err, ": ");
    append(err, cause.message);
    return err->status;
}

vl_status vl_error_advise(vl_error *err, const char *format, ...)
{
    append(err, "; ");
    size_t used = strlen(err->message);
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(err->message + used, sizeof err->message - used, format, arguments);
    va_end(arguments);
    return err->status;
}

int vl_exit_code(vl_status status)
{
    switch (status) {
    case VL_OK:
        return 0;
    case VL_USAGE:
        return 2;
    case VL_STOPPED:
        return 75;
    default:
        return 1;
    }
}

void vl_panic(const char *file, int line, const char *what)
{
    fprintf(stderr, "vltune: internal error at %s:%d: %s\n", file, line, what);
    abort();
}
