/* A stand-in for libcuda.so.1: one device, which can be described and cannot compute. */
#include <string.h>

int cuInit(unsigned flags) { return 0; }
int cuDeviceGetCount(int *count) { *count = 1; return 0; }
int cuDeviceGet(int *device, int ordinal) { *device = ordinal; return 0; }
int cuDeviceGetName(char *name, int size, int device) { strncpy(name, "Stand-in", size); return 0; }
int cuDeviceTotalMem_v2(size_t *bytes, int device) { *bytes = (size_t)40 << 30; return 0; }

int cuDeviceGetAttribute(int *value, int attribute, int device) {
    static const int values[] = {[13] = 1410000, [16] = 108, [32] = 1, [36] = 1215000, [75] = 8, [76] = 0};
    *value = values[attribute];
    return 0;
}
