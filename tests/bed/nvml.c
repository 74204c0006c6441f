/* A stand-in for libnvidia-ml.so.1. It reports what the file $STAND_IN_GPUS says, a line each:
 *   driver VERSION | init-error CODE | crash | hang | gpu UUID TOTAL_MIB USED_MIB LOST CAPABILITY PARENT NAME
 *   process GPU_INDEX PID C-or-G MIB
 * MIG instances come last, and have their GPU's index as PARENT; a whole GPU has -1.
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { SUCCESS = 0, NOT_FOUND = 6, INSUFFICIENT_SIZE = 7, GPU_IS_LOST = 15 };

typedef struct { char uuid[96], name[96]; unsigned long long total, used; int lost, major, minor, parent; } Gpu;
typedef struct { unsigned pid; unsigned long long used; unsigned instance, compute; } Process;

static char driver[80];
static Gpu gpus[16];
static struct { int gpu; unsigned pid; char type; unsigned long long mib; } processes[64];
static unsigned gpu_count, process_count;

int nvmlInitWithFlags(unsigned flags) {
    FILE *file = fopen(getenv("STAND_IN_GPUS"), "r");
    char line[256];
    int error = SUCCESS;
    while (fgets(line, sizeof line, file)) {
        Gpu *g = &gpus[gpu_count];
        __typeof__(&processes[0]) p = &processes[process_count];
        if (!strncmp(line, "crash", 5)) abort();
        if (!strncmp(line, "hang", 4)) pause();
        sscanf(line, "driver %79s", driver);
        sscanf(line, "init-error %d", &error);
        gpu_count += 8 == sscanf(line, "gpu %95s %llu %llu %d %d.%d %d %95[^\n]",
                                 g->uuid, &g->total, &g->used, &g->lost, &g->major, &g->minor, &g->parent, g->name);
        process_count += 4 == sscanf(line, "process %d %u %c %llu", &p->gpu, &p->pid, &p->type, &p->mib);
    }
    fclose(file);
    return error;
}

const char *nvmlErrorString(int code) { return "stand-in error"; }
int nvmlSystemGetDriverVersion(char *text, unsigned size) { strncpy(text, driver, size); return SUCCESS; }
static unsigned count_under(int parent) {
    unsigned count = 0;
    for (unsigned i = 0; i < gpu_count; i++) count += gpus[i].parent == parent;
    return count;
}

int nvmlDeviceGetMigDeviceHandleByIndex(Gpu *gpu, unsigned slot, Gpu **instance) {
    for (*instance = gpus; *instance < gpus + gpu_count; ++*instance)
        if ((*instance)->parent == gpu - gpus && slot-- == 0) return SUCCESS;
    return NOT_FOUND;
}

int nvmlDeviceGetCount_v2(unsigned *count) { *count = count_under(-1); return SUCCESS; }
int nvmlDeviceGetMigMode(Gpu *gpu, unsigned *now, unsigned *next) { *now = *next = count_under(gpu - gpus) > 0; return SUCCESS; }
int nvmlDeviceGetMaxMigDeviceCount(Gpu *gpu, unsigned *count) { *count = 7; return SUCCESS; }
int nvmlDeviceGetCudaComputeCapability(Gpu *gpu, int *major, int *minor) { *major = gpu->major; *minor = gpu->minor; return SUCCESS; }
int nvmlDeviceGetUUID(Gpu *gpu, char *text, unsigned size) { strncpy(text, gpu->uuid, size); return SUCCESS; }
int nvmlDeviceGetName(Gpu *gpu, char *text, unsigned size) { strncpy(text, gpu->name, size); return SUCCESS; }

int nvmlDeviceGetHandleByIndex_v2(unsigned index, Gpu **gpu) {
    *gpu = &gpus[index];
    return gpus[index].lost ? GPU_IS_LOST : SUCCESS;
}

int nvmlDeviceGetMemoryInfo(Gpu *gpu, unsigned long long total_free_used[3]) {
    total_free_used[0] = gpu->total << 20;
    total_free_used[1] = (gpu->total - gpu->used) << 20;
    total_free_used[2] = gpu->used << 20;
    return SUCCESS;
}

static int list(Gpu *gpu, char type, unsigned *count, Process *out) {
    unsigned room = *count;
    *count = 0;
    for (unsigned i = 0; i < process_count; i++)
        if (&gpus[processes[i].gpu] == gpu && processes[i].type == type && ++*count <= room)
            out[*count - 1] = (Process){processes[i].pid, processes[i].mib << 20, -1, -1};
    return *count > room ? INSUFFICIENT_SIZE : SUCCESS;
}

int nvmlDeviceGetComputeRunningProcesses_v3(Gpu *gpu, unsigned *n, Process *out) { return list(gpu, 'C', n, out); }
int nvmlDeviceGetGraphicsRunningProcesses_v3(Gpu *gpu, unsigned *n, Process *out) { return list(gpu, 'G', n, out); }
