// NVIDIA's GPUs as devices, through the driver, which is loaded at the first call. `cpu.h` defines the same names.

#define DEVICE_TYPE kDLCUDA
#define DEVICES 64
// When a process ends, the driver may be gone before this library is.
#define CAN_UNLOAD 0
#define SLOT_ALIGNMENT 256

// The driver's numbers for these.
enum { MAX_DYNAMIC_SHARED_SIZE_BYTES = 8, POOL_RELEASE_THRESHOLD = 4, MEMORY_POOLS_SUPPORTED = 115, UNSUPPORTED_PTX_VERSION = 222 };

#define DRIVER_FUNCTIONS(F) \
    F(cuInit, unsigned) \
    F(cuDriverGetVersion, int *) \
    F(cuGetErrorString, int, const char **) \
    F(cuDeviceGet, int *, int) \
    F(cuDeviceGetAttribute, int *, int, int) \
    F(cuDevicePrimaryCtxRetain, void **, int) \
    F(cuDeviceGetMemPool, void **, int) \
    F(cuMemPoolSetAttribute, void *, int, void *) \
    F(cuCtxGetCurrent, void **) \
    F(cuCtxSetCurrent, void *) \
    F(cuModuleLoadData, void **, const void *) \
    F(cuModuleGetFunction, void **, void *, const char *) \
    F(cuFuncSetAttribute, void *, int, int) \
    F(cuMemAlloc_v2, char **, size_t) \
    F(cuMemFree_v2, char *) \
    F(cuMemAllocAsync, char **, size_t, void *) \
    F(cuMemFreeAsync, char *, void *) \
    F(cuMemcpyHtoDAsync_v2, char *, const void *, size_t, void *) \
    F(cuMemcpyDtoHAsync_v2, void *, const char *, size_t, void *) \
    F(cuMemcpyDtoDAsync_v2, char *, const char *, size_t, void *) \
    F(cuStreamSynchronize, void *) \
    F(cuLaunchKernel, void *, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, void *, void **, void **)

#define MEMBER(name, ...) int (*name)(__VA_ARGS__);
static struct { DRIVER_FUNCTIONS(MEMBER) } driver;

typedef struct { void *context, *modules[UNITS + 1], *functions[KERNELS + 1]; int has_pools; bool is_open; } Gpu;
typedef struct { int device; void *context_before; } Call;

static Gpu gpus[DEVICES];
static pthread_mutex_t opening = PTHREAD_MUTEX_INITIALIZER;
static _Thread_local void *stream;

void tenweft_set_stream(void *own) { stream = own; }

static int outcome(int status, const char *action, int result) {
    const char *cause = NULL;
    if (result == 0) return OK;
    driver.cuGetErrorString(result, &cause);
    return FAIL(status, "CUDA cannot %s: %s (%d)", action, cause ? cause : "unknown error", result);
}

static int start_driver(void) {
    void *library = dlopen("libcuda.so.1", RTLD_NOW);
    if (!library) return FAIL(UNAVAILABLE, "no CUDA driver: libcuda.so.1 was not found; install %s", needed_driver);
#define LOAD(name, ...) if (!(driver.name = dlsym(library, #name))) return FAIL(UNAVAILABLE, "the CUDA driver lacks " #name "; install %s", needed_driver);
    DRIVER_FUNCTIONS(LOAD)
    // It counts 12.4 as 12040. Machine code loads on any driver of the major version that compiled it.
    int version;
    if (driver.cuDriverGetVersion(&version) == 0 && version / 1000 < nvrtc.major) {
        return FAIL(UNAVAILABLE, "NVRTC %d.%d compiled this library, and the driver supports only CUDA %d.%d; install %s",
                    nvrtc.major, nvrtc.minor, version / 1000, version % 1000 / 10, needed_driver);
    }
    return outcome(UNAVAILABLE, "start", driver.cuInit(0));
}

// By default the pool gives all free memory back at each wait, and is slow to get it again.
static int keep_free_memory(int device) {
    void *pool;
    uint64_t kept = UINT64_MAX;
    TRY(outcome(UNAVAILABLE, "find the GPU's memory pool", driver.cuDeviceGetMemPool(&pool, device)));
    return outcome(SYSTEM, "keep memory", driver.cuMemPoolSetAttribute(pool, POOL_RELEASE_THRESHOLD, &kept));
}

static int open_context(Gpu *gpu, int number) {
    static bool is_started;
    if (!is_started) TRY(start_driver());
    is_started = true;
    int device;
    TRY(outcome(UNAVAILABLE, "find the GPU", driver.cuDeviceGet(&device, number)));
    TRY(outcome(UNAVAILABLE, "describe the GPU", driver.cuDeviceGetAttribute(&gpu->has_pools, MEMORY_POOLS_SUPPORTED, device)));
    if (gpu->has_pools) TRY(keep_free_memory(device));
    return outcome(UNAVAILABLE, "open the GPU", driver.cuDevicePrimaryCtxRetain(&gpu->context, device));
}

#define LOADING "load kernels for " TARGET " on this GPU"

// A unit has machine code for one architecture, and PTX for later ones.
static int load_unit(Gpu *gpu, int unit) {
    if (gpu->modules[unit] || driver.cuModuleLoadData(&gpu->modules[unit], package + images[unit][0].start) == 0) return OK;
    const int result = driver.cuModuleLoadData(&gpu->modules[unit], package + images[unit][1].start);
    if (result != UNSUPPORTED_PTX_VERSION) return outcome(UNAVAILABLE, LOADING, result);
    return FAIL(UNAVAILABLE, "this GPU runs kernels for " TARGET " through PTX, for which its driver is too old; "
                "install a driver from NVIDIA that supports CUDA %d.%d", nvrtc.major, nvrtc.minor);
}

static int load_kernels(Gpu *gpu) {
    for (int unit = 0; unit < UNITS; unit++) TRY(load_unit(gpu, unit));
    for (int number = 0; number < KERNELS; number++) {
        const Kernel *kernel = &kernels[number];
        TRY(outcome(SYSTEM, LOADING, driver.cuModuleGetFunction(&gpu->functions[number], gpu->modules[kernel->unit], kernel->symbol)));
        const int shared = formula(kernel->scratch, NULL);
        if (outcome(UNAVAILABLE, LOADING, driver.cuFuncSetAttribute(gpu->functions[number], MAX_DYNAMIC_SHARED_SIZE_BYTES, shared)) != OK) {
            say("; %s needs %d bytes of shared memory", kernel->symbol, shared);
            return UNAVAILABLE;
        }
    }
    return gpu->is_open = true, OK;
}

static void leave(Call *call) { driver.cuCtxSetCurrent(call->context_before); }

static int enter_locked(Call *call, Gpu *gpu) {
    if (!gpu->context) TRY(open_context(gpu, call->device));
    TRY(outcome(SYSTEM, "read the thread's context", driver.cuCtxGetCurrent(&call->context_before)));
    TRY(outcome(SYSTEM, "use the GPU", driver.cuCtxSetCurrent(gpu->context)));
    const int status = gpu->is_open ? OK : load_kernels(gpu);
    if (status != OK) leave(call);
    return status;
}

static int enter(Call *call) {
    pthread_mutex_lock(&opening);
    const int status = enter_locked(call, &gpus[call->device]);
    pthread_mutex_unlock(&opening);
    return status;
}

// From a pool it comes in the order of the stream, so that calls in other streams never share it.
static int allocate(Call *call, size_t bytes, bool is_temporary, char **memory) {
    const bool has_pools = gpus[call->device].has_pools;
    const int result = has_pools ? driver.cuMemAllocAsync(memory, bytes, stream) : driver.cuMemAlloc_v2(memory, bytes);
    return outcome(SYSTEM, "allocate temporary arrays", result);
}

static void release(Call *call, char *memory, bool is_temporary) {
    if (gpus[call->device].has_pools) {
        driver.cuMemFreeAsync(memory, stream);
    } else {
        // Kernels that use the memory may still be queued, and cuMemFree does not promise to wait for them.
        driver.cuStreamSynchronize(stream);
        driver.cuMemFree_v2(memory);
    }
}

static int finish(Call *call) { return outcome(SYSTEM, "finish its work", driver.cuStreamSynchronize(stream)); }

static int copy(Call *call, char *to, const char *from, size_t bytes) {
    return outcome(SYSTEM, "copy an array", driver.cuMemcpyDtoDAsync_v2(to, from, bytes, stream));
}

static int read_bytes(Call *call, void *to, const char *from, size_t bytes) {
    TRY(outcome(SYSTEM, "copy from the GPU", driver.cuMemcpyDtoHAsync_v2(to, from, bytes, stream)));
    return finish(call);
}

static int upload(Call *call, const void *from, size_t bytes, char **memory) {
    TRY(allocate(call, bytes, false, memory));
    const int status = outcome(SYSTEM, "copy to the GPU", driver.cuMemcpyHtoDAsync_v2(*memory, from, bytes, stream));
    if (status != OK) release(call, *memory, false), *memory = NULL;
    return status;
}

static int place_values(Call *call, char **values) {
    const size_t bytes = value_span.end - value_span.start;
    if (bytes > 0) TRY(upload(call, package + value_span.start, bytes, values));
    return finish(call);
}

// A block's scratch is shared memory.
static int64_t scratch_stride(int64_t bytes) { return 0; }
static int64_t scratch_total(int64_t stride, int64_t tasks) { return 0; }

static int launch(Call *call, const Launch *own, char **buffers, const int64_t *sizes, int64_t tasks, char *scratch, size_t stride) {
    const Kernel *kernel = &kernels[own->kernel];
    if (tasks > INT32_MAX) return FAIL(INVALID, "%s needs %lld blocks, more than a GPU's grid has", kernel->symbol, (long long)tasks);
    const int count = own->arguments.count + kernel->sizes.count;
    int64_t words[count + 1];
    void *parameters[count + 1];
    memcpy(words, buffers, own->arguments.count * sizeof *words);
    for (int n = 0; n < kernel->sizes.count; n++) words[own->arguments.count + n] = sizes[kernel->sizes.at[n]];
    for (int n = 0; n < count; n++) parameters[n] = &words[n];
    char *table = NULL;
    if (count > MAX_GPU_PARAMETERS) {
        TRY(upload(call, words, count * sizeof *words, &table));
        parameters[0] = &table;
    }
    const unsigned *threads = kernel->threads, shared = formula(kernel->scratch, sizes);
    void *function = gpus[call->device].functions[own->kernel];
    const int result = driver.cuLaunchKernel(function, tasks, 1, 1, threads[0], threads[1], threads[2], shared, stream, parameters, NULL);
    if (table) release(call, table, true);
    return outcome(SYSTEM, "launch a kernel", result);
}
