/* Preloaded, it makes file locks fail under $NO_LOCKS_UNDER, as on Lustre mounted without them. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static int refuses(int descriptor) {
    char link[64], path[4096] = "";
    const char *top = getenv("NO_LOCKS_UNDER");
    snprintf(link, sizeof link, "/proc/self/fd/%d", descriptor);
    if (!top || readlink(link, path, sizeof path - 1) < 0 || strncmp(path, top, strlen(top))) return 0;
    errno = ENOSYS;
    return 1;
}

int flock(int descriptor, int operation) {
    int (*real)(int, int) = dlsym(RTLD_NEXT, "flock");
    return refuses(descriptor) ? -1 : real(descriptor, operation);
}

int fcntl64(int descriptor, int command, ...) {
    int (*real)(int, int, ...) = dlsym(RTLD_NEXT, "fcntl64");
    int locks = command == F_SETLK || command == F_SETLKW || command == F_OFD_SETLK || command == F_OFD_SETLKW;
    __builtin_va_list rest;
    __builtin_va_start(rest, command);
    void *argument = __builtin_va_arg(rest, void *);
    __builtin_va_end(rest);
    return locks && refuses(descriptor) ? -1 : real(descriptor, command, argument);
}
