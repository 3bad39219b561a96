// Calls what `export.rs` exports, rightly and wrongly. With ON_GPU the tensors are copied to the first GPU.
#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "fixed.h"
#include "model.h"

#define CHECK(holds) ((holds) ? (void)0 : (printf("line %d: %s | %s\n", __LINE__, model_error(), fixed_error()), exit(1)))
#define REFUSED(call, words) CHECK((call) == TENWEFT_INVALID && strstr(model_error(), words))
enum { ROWS = 300, DEPTH = 40, WIDTH = 70 };

#if ON_GPU
#define DRIVER(name, ...) CHECK(((int (*)())dlsym(dlopen("libcuda.so.1", RTLD_NOW), #name))(__VA_ARGS__) == 0)

static void enter(void) {
    void *context;
    DRIVER(cuInit, 0);
    DRIVER(cuDevicePrimaryCtxRetain, &context, 0);
    DRIVER(cuCtxSetCurrent, context);
}
#endif

static size_t bytes(const DLTensor *tensor) { return 4 * tensor->shape[0] * (tensor->ndim > 1 ? tensor->shape[1] : 1); }

// Small whole numbers, so that every sum is exact.
static float value(int seed, int at) { return (at * 7 + seed * 3 + at / 11) % 5 - 2; }

static void fill(DLTensor *tensor, int seed) {
    float *values = malloc(bytes(tensor));
    for (size_t at = 0; at < bytes(tensor) / 4; at++) {
        if (tensor->dtype.code == kDLInt) ((int32_t *)values)[at] = (at * 5 + seed) % WIDTH + (seed < 0 ? 1000 : 0);
        else values[at] = value(seed, at);
    }
#if ON_GPU
    DRIVER(cuMemcpyHtoDAsync_v2, tensor->data, values, bytes(tensor), NULL);
#else
    memcpy(tensor->data, values, bytes(tensor));
#endif
    free(values);
}

static DLTensor make(int code, int rows, int columns, int seed) {
    int64_t *shape = memcpy(malloc(16), (int64_t[]){rows, columns}, 16);
    DLTensor tensor = {NULL, {ON_GPU ? kDLCUDA : kDLCPU, 0}, columns ? 2 : 1, {code, 32, 1}, shape, NULL, 0};
#if ON_GPU
    enter();
    // The simulator aligns an allocation's end.
    DRIVER(cuMemAlloc_v2, &tensor.data, (bytes(&tensor) + 255) / 256 * 256);
#else
    // Aligned for an element, and no more.
    tensor.data = (char *)malloc(bytes(&tensor) + 4) + 4;
#endif
    return fill(&tensor, seed), tensor;
}

// x has seed 1, picks 2, and the params `seed`.
static void check_result(DLTensor *y, int seed) {
    float *got = malloc(bytes(y));
#if ON_GPU
    DRIVER(cuMemcpyDtoHAsync_v2, got, y->data, bytes(y), NULL);
    DRIVER(cuStreamSynchronize, NULL);
#else
    memcpy(got, y->data, bytes(y));
#endif
    for (int at = 0; at < y->shape[0] * WIDTH; at++) {
        const int row = at / WIDTH, column = at % WIDTH;
        float want = value(seed, (row * 5 + 2) % WIDTH) + column;
        for (int k = 0; k < DEPTH; k++) want += value(1, row * DEPTH + k) * value(seed, column * DEPTH + k);
        CHECK(got[at] == want);
    }
    free(got), fill(y, 0);
}

static model_bound *bound;

static void *call_often(void *rows) {
    DLTensor x = make(kDLFloat, (intptr_t)rows, DEPTH, 1), picks = make(kDLInt, (intptr_t)rows, 0, 2), y = make(kDLFloat, (intptr_t)rows, WIDTH, 0);
    for (int round = 0; round < (ON_GPU ? 1 : 20); round++) {
        CHECK(model_run(bound, &x, &picks, &y) == 0), check_result(&y, 4);
        CHECK(fixed(&x, &picks, &y) == 0), check_result(&y, 3);
    }
    return NULL;
}

#if !ON_GPU
static void backwards(void *calls, int count, void (*work)(void *, int), void *job) {
    for (++*(int *)calls; count-- > 0;) work(job, count);
}
#endif

int main(void) {
    DLTensor x = make(kDLFloat, ROWS, DEPTH, 1), picks = make(kDLInt, ROWS, 0, 2), y = make(kDLFloat, ROWS, WIDTH, 0);
    DLTensor w = make(kDLFloat, WIDTH, DEPTH, 4), table = make(kDLFloat, WIDTH, 0, 4), bad;
    CHECK(model(&x, &picks, &w, &table, &y) == 0), check_result(&y, 4);
    bad = (DLTensor){.ndim = 3, .shape = (int64_t[3]){0}};
    CHECK(model_shapes(&x, &picks, &w, &table, &bad) == TENWEFT_OK && bad.ndim == 2 && bad.shape[0] == ROWS && bad.shape[1] == WIDTH);
    bad.data = y.data;
    CHECK(fixed(&x, &picks, &bad) == 0), check_result(&y, 3);
    bad.ndim = 1;
    REFUSED(model_shapes(&x, &picks, &w, &table, &bad), "room for 2 sizes");
    CHECK(model_bind(&w, &table, &bound) == 0);
    fill(&w, 5), fill(&table, 5);
    pthread_t threads[4];
    for (intptr_t n = 0; n < 4; n++) pthread_create(&threads[n], NULL, call_often, (void *)(1 + n * 90));
    for (int n = 0; n < 4; n++) pthread_join(threads[n], NULL);

#define WITH_X(change) (bad = x, change, model_run(bound, &bad, &picks, &y))
    CHECK(WITH_X((bad.strides = (int64_t[]){DEPTH, 1})) == 0), check_result(&y, 4);
    CHECK(WITH_X((bad.data = (char *)x.data - 64, bad.byte_offset = 64)) == 0), check_result(&y, 4);
    REFUSED(WITH_X((bad.shape = (int64_t[]){ROWS, 41})), "input `x` must be f32[B, 40] (with B = 300), but is f32[300, 41]");
    REFUSED(WITH_X((bad.shape = (int64_t[]){-1, DEPTH})), "but is f32[-1, 40]");
    REFUSED(WITH_X((bad.shape = (int64_t[]){INT64_MAX, DEPTH})), "larger than any memory");
    REFUSED(WITH_X((bad.shape = (int64_t[]){2, DEPTH})), "`picks` must be i32[B] (with B = 2)");
    REFUSED(WITH_X((bad.strides = (int64_t[]){1, ROWS})), "must be contiguous");
    REFUSED(WITH_X(bad.ndim = 1), "but is f32[300]");
    REFUSED(WITH_X(bad.dtype.bits = 64), "but is f64[300, 40]");
    REFUSED(WITH_X(bad.dtype.lanes = 4), "4 lanes");
    REFUSED(WITH_X(bad.device.device_type = ON_GPU ? kDLCPU : kDLCUDA), "the library is for");
    REFUSED(WITH_X(bad.byte_offset = ON_GPU ? 4 : 1), "must start on a multiple of");
    REFUSED(WITH_X(bad.data = NULL), "has no data");
    REFUSED(WITH_X(bad.data = y.data), "output `y` overlaps input `x`");
    REFUSED(model_run(bound, &x, NULL, &y), "`picks` is NULL");
    REFUSED(model_run(NULL, &x, &picks, &y), "is NULL");
    REFUSED(model_run(bound, &x, &picks, &x), "output `y` must be");
    bad = make(kDLInt, ROWS, 0, -1);
    REFUSED(model_run(bound, &x, &bad, &y), "out of range: `picks` holds 1");
    model_bound *other;
    REFUSED(model_bind(&table, &table, &other), "param `w` must be");
    CHECK(!other && !*fixed_error());

#if !ON_GPU
    model_set_threads(3, NULL, NULL);
    call_often((void *)ROWS);
    const pid_t child = fork();
    if (child == 0) call_often((void *)ROWS), exit(0);
    int status, calls = 0;
    CHECK(waitpid(child, &status, 0) == child && status == 0);
    model_set_threads(5, backwards, &calls);
    call_often((void *)ROWS);
    CHECK(calls > 0);
#endif
    model_free(bound);
    return 0;
}
