/* Errors that reach the user: a status for the program, and one sentence that says where, what,
 * and what to do. Broken invariants are not errors; they abort through VL_ASSERT. */
#pragma once

typedef enum {
    VL_OK = 0,
    VL_FAILED,   /* anything without a status of its own */
    VL_USAGE,    /* wrong flags */
    VL_BAD_DATA, /* the content is at fault, and would be on any host: a record may be skipped for it */
    VL_IO,       /* the host is at fault: worth a retry, never a reason to skip a record */
    VL_STOPPED,  /* asked to stop, and the work so far is saved */
} vl_status;

typedef struct {
    vl_status status;
    char message[2048];
} vl_error;

#define VL_PRINTF(format_at) __attribute__((format(printf, format_at, (format_at) + 1)))
#define VL_VPRINTF(format_at) __attribute__((format(printf, format_at, 0)))

void vl_error_set(vl_error *err, vl_status status, const char *format, ...) VL_PRINTF(3);

/* Fills `err` and yields `status`. A macro, so that static analysis sees the value; it reads `status` twice.
 */
#define vl_fail(err, status, ...) (vl_error_set(err, status, __VA_ARGS__), (vl_status)(status))

/* Puts a place, such as "train.jsonl:912", and a colon before the message. Returns the error's status. */
vl_status vl_error_locate(vl_error *err, const char *format, ...) VL_PRINTF(2);

/* Adds "; " and advice after the message. Returns the error's status. */
vl_status vl_error_advise(vl_error *err, const char *format, ...) VL_PRINTF(2);

/* 0 done, 1 failed, 2 wrong usage, 75 saved and stopped early. */
int vl_exit_code(vl_status status);

/* Returns from the calling function if `call` fails. For functions that hold nothing to release. */
#define VL_TRY(call)               \
    do {                           \
        vl_status tried_ = (call); \
        if (tried_ != VL_OK)       \
            return tried_;         \
    } while (0)

__attribute__((noreturn)) void vl_panic(const char *file, int line, const char *what);
#define VL_ASSERT(condition) ((condition) ? (void)0 : vl_panic(__FILE__, __LINE__, #condition))
