/* Preloaded, it makes a read fail once its file has been replaced, as NFS does on other hosts. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <sys/stat.h>
#include <unistd.h>

ssize_t read(int descriptor, void *buffer, size_t size) {
    ssize_t (*real)(int, void *, size_t) = dlsym(RTLD_NEXT, "read");
    struct stat info;
    if (fstat(descriptor, &info) || !S_ISREG(info.st_mode)) return real(descriptor, buffer, size);
    usleep(500); /* the way to the server */
    if (fstat(descriptor, &info) || info.st_nlink) return real(descriptor, buffer, size);
    errno = ESTALE;
    return -1;
}
