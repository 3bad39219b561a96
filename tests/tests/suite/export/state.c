// Appends five rows to the cache of `stateful_model` in `export.rs`, and prints each call's totals.
// With ON_GPU the tensors are on the first GPU.
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "stateful.h"

#if ON_GPU
#define DRIVER(name, ...) (((int (*)())dlsym(dlopen("libcuda.so.1", RTLD_NOW), #name))(__VA_ARGS__) ? abort() : (void)0)
#endif

static DLTensor matrix_or_vector(int rank, int64_t *shape) {
    DLTensor tensor = {NULL, {ON_GPU ? kDLCUDA : kDLCPU, 0}, rank, {kDLFloat, 32, 1}, shape, NULL, 0};
    size_t bytes = sizeof(float) * shape[0] * (rank > 1 ? shape[1] : 1);
#if ON_GPU
    DRIVER(cuMemAlloc_v2, &tensor.data, (bytes + 255) / 256 * 256);
#else
    tensor.data = malloc(bytes);
#endif
    return tensor;
}

int main(void) {
#if ON_GPU
    void *context;
    DRIVER(cuInit, 0);
    DRIVER(cuDevicePrimaryCtxRetain, &context, 0);
    DRIVER(cuCtxSetCurrent, context);
#endif
    DLTensor row = matrix_or_vector(2, (int64_t[]){1, 4});
    DLTensor cache = matrix_or_vector(2, (int64_t[]){5, 4});
    DLTensor total = matrix_or_vector(1, (int64_t[]){4});
    for (int n = 0; n < 5; n++) {
        float values[] = {1, 2, 3, n};
#if ON_GPU
        DRIVER(cuMemcpyHtoDAsync_v2, row.data, values, sizeof values, NULL);
#else
        memcpy(row.data, values, sizeof values);
#endif
        if (stateful(n, &row, &cache, &total, &cache)) return puts(stateful_error()), 1;
#if ON_GPU
        DRIVER(cuMemcpyDtoHAsync_v2, values, total.data, sizeof values, NULL);
        DRIVER(cuStreamSynchronize, NULL);
#else
        memcpy(values, total.data, sizeof values);
#endif
        for (int at = 0; at < 4; at++) printf("%.0f ", values[at]);
    }
    if (stateful(5, &row, &cache, &total, &cache) != TENWEFT_INVALID) puts("a full cache took another row");
}
