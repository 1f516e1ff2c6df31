/* UCXX logs through libucs without linking it, so libucp must supply ucs_log_dispatch.
 * It is written in C because Rust cannot define variadic functions. */

#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdarg.h>
#include <stdio.h>
#include <unistd.h>

typedef void dispatch(const char *file, unsigned line, const char *function, unsigned level, void *component,
                      const char *format, ...);

/* Passes the message to the real libucs if the program has one, so that its log settings still apply. */
void memferry_log_dispatch(const char *file, unsigned line, const char *function, unsigned level, void *component,
                           const char *format, ...) {
    char message[4096];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);

    dispatch *real = (dispatch *)dlsym(RTLD_NEXT, "ucs_log_dispatch");
    if (real)
        real(file, line, function, level, component, "%s", message);
    else
        fprintf(stderr, "[%d] %s:%u: %s\n", (int)getpid(), file, line, message);
}
