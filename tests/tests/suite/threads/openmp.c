// Calls the exported library `twice` from a program that uses OpenMP, and prints how many cores each worker may use.
#define _GNU_SOURCE
#include <dirent.h>
#include <omp.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "twice.h"

int main(void) {
    int64_t shape[] = {1 << 20};
    DLTensor x = {calloc(shape[0], 4), {kDLCPU, 0}, 1, {kDLFloat, 32, 1}, shape, NULL, 0};
    DLTensor y = x;
    y.data = calloc(shape[0], 4);
    if (omp_get_proc_bind() == omp_proc_bind_false || twice(&x, &y) != 0) return 1;
    DIR *threads = opendir("/proc/self/task");
    for (struct dirent *entry; (entry = readdir(threads));) {
        const int thread = atoi(entry->d_name);
        cpu_set_t cores;
        if (thread == 0 || thread == getpid() || sched_getaffinity(thread, sizeof cores, &cores) != 0) continue;
        printf("%d\n", CPU_COUNT(&cores));
    }
    return 0;
}
