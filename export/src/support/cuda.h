// NVIDIA's GPUs as devices, through the driver, which is loaded at the first call. `cpu.h` defines the same names,
// and says what each is for.

#define DEVICE_TYPE kDLCUDA
// Tensors may also be in DLPack's `kDLCUDAManaged`.
#define OTHER_DEVICE_TYPE 13
#define CAN_REPEAT_TASKS 0
// The host must wait to learn whether a loop has stopped.
#define STEPS_BETWEEN_LOOKS 16
#define DEVICES 64
// When a process ends, the driver may be gone before this library is.
#define CAN_UNLOAD 0
#define SLOT_ALIGNMENT 256

// The driver's numbers for these.
enum {
    MAX_DYNAMIC_SHARED_SIZE_BYTES = 8,
    POOL_RELEASE_THRESHOLD = 4,
    MEMORY_POOLS_SUPPORTED = 115,
    UNSUPPORTED_PTX_VERSION = 222,
};

// A unit has machine code for one architecture, and PTX for later ones. These are their places in `images`.
enum { MACHINE_CODE, PTX };

// Applies the macro F to the name and the parameters of each function that is used of the driver.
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

typedef struct {
    void *context;
    void *modules[UNITS + 1];
    void *functions[KERNELS + 1];
    int has_pools;
    bool has_kernels;
} Gpu;

typedef struct {
    int device;
    // The thread's context is put back when the call ends.
    void *context_before;
} Call;

static Gpu gpus[DEVICES];
static Mutex opening = UNLOCKED_MUTEX;
static _Thread_local void *stream;

void tenweft_set_stream(void *new_stream) { stream = new_stream; }

// Fails with `status` unless the driver's `result` is a success. `action` is what the driver was to do.
static int check_result(int status, const char *action, int result) {
    if (result == 0) return OK;
    const char *cause = NULL;
    driver.cuGetErrorString(result, &cause);
    return fail(status, "CUDA cannot %s: %s (%d)", action, cause ? cause : "unknown error", result);
}

static int load_driver(void) {
    void *library = open_library(CUDA_DRIVER);
    if (!library) return fail(UNAVAILABLE, "no CUDA driver: " CUDA_DRIVER " was not found; install %s", needed_driver);
#define LOAD(name, ...) \
    driver.name = find_function(library, #name); \
    if (!driver.name) return fail(UNAVAILABLE, "the CUDA driver lacks " #name "; install %s", needed_driver);
    DRIVER_FUNCTIONS(LOAD)
    return OK;
}

static int start_driver(void) {
    TRY(load_driver());
    // The driver counts 12.4 as 12040. Machine code loads on any driver of the major version that compiled it.
    int version;
    if (driver.cuDriverGetVersion(&version) == 0 && version / 1000 < nvrtc.major) {
        return fail(UNAVAILABLE,
                    "NVRTC %d.%d compiled this library, and the driver supports only CUDA %d.%d; install %s",
                    nvrtc.major, nvrtc.minor, version / 1000, version % 1000 / 10, needed_driver);
    }
    return check_result(UNAVAILABLE, "start", driver.cuInit(0));
}

// By default the pool gives all free memory back at each wait, and is slow to get it again.
static int keep_free_memory(int device) {
    void *pool;
    uint64_t kept = UINT64_MAX;
    TRY(check_result(UNAVAILABLE, "find the GPU's memory pool", driver.cuDeviceGetMemPool(&pool, device)));
    return check_result(SYSTEM, "keep memory", driver.cuMemPoolSetAttribute(pool, POOL_RELEASE_THRESHOLD, &kept));
}

static int open_context(Gpu *gpu, int number) {
    static bool is_started;
    if (!is_started) TRY(start_driver());
    is_started = true;
    int device;
    TRY(check_result(UNAVAILABLE, "find the GPU", driver.cuDeviceGet(&device, number)));
    const int result = driver.cuDeviceGetAttribute(&gpu->has_pools, MEMORY_POOLS_SUPPORTED, device);
    TRY(check_result(UNAVAILABLE, "describe the GPU", result));
    if (gpu->has_pools) TRY(keep_free_memory(device));
    return check_result(UNAVAILABLE, "open the GPU", driver.cuDevicePrimaryCtxRetain(&gpu->context, device));
}

#define LOADING "load kernels for " TARGET " on this GPU"

// A unit may be loaded already, by a call that then failed.
static int load_unit(Gpu *gpu, int unit) {
    void **module = &gpu->modules[unit];
    if (*module) return OK;
    if (driver.cuModuleLoadData(module, package + images[unit][MACHINE_CODE].start) == 0) return OK;
    const int result = driver.cuModuleLoadData(module, package + images[unit][PTX].start);
    if (result != UNSUPPORTED_PTX_VERSION) return check_result(UNAVAILABLE, LOADING, result);
    return fail(UNAVAILABLE, "this GPU runs kernels for " TARGET " through PTX, for which its driver is too old; "
                "install a driver from NVIDIA that supports CUDA %d.%d", nvrtc.major, nvrtc.minor);
}

static int load_kernel(Gpu *gpu, int number) {
    const Kernel *kernel = &kernels[number];
    void **function = &gpu->functions[number];
    TRY(check_result(SYSTEM, LOADING, driver.cuModuleGetFunction(function, gpu->modules[kernel->unit], kernel->symbol)));
    const int shared_bytes = formula(kernel->scratch, NULL);
    const int result = driver.cuFuncSetAttribute(*function, MAX_DYNAMIC_SHARED_SIZE_BYTES, shared_bytes);
    const int status = check_result(UNAVAILABLE, LOADING, result);
    if (status != OK) say("; %s needs %d bytes of shared memory", kernel->symbol, shared_bytes);
    return status;
}

static int load_kernels(Gpu *gpu) {
    for (int unit = 0; unit < UNITS; unit++) TRY(load_unit(gpu, unit));
    for (int number = 0; number < KERNELS; number++) TRY(load_kernel(gpu, number));
    gpu->has_kernels = true;
    return OK;
}

static void leave(Call *call) { driver.cuCtxSetCurrent(call->context_before); }

static int enter_locked(Call *call, Gpu *gpu) {
    if (!gpu->context) TRY(open_context(gpu, call->device));
    TRY(check_result(SYSTEM, "read the thread's context", driver.cuCtxGetCurrent(&call->context_before)));
    TRY(check_result(SYSTEM, "use the GPU", driver.cuCtxSetCurrent(gpu->context)));
    const int status = gpu->has_kernels ? OK : load_kernels(gpu);
    if (status != OK) leave(call);
    return status;
}

static int enter(Call *call) {
    lock_mutex(&opening);
    const int status = enter_locked(call, &gpus[call->device]);
    unlock_mutex(&opening);
    return status;
}

// Memory from a pool comes in the order of the stream, so that calls in other streams never share it.
static int allocate(Call *call, size_t bytes, bool is_reused, char **memory) {
    const bool has_pools = gpus[call->device].has_pools;
    const int result = has_pools ? driver.cuMemAllocAsync(memory, bytes, stream) : driver.cuMemAlloc_v2(memory, bytes);
    return check_result(SYSTEM, "allocate temporary arrays", result);
}

static void release(Call *call, char *memory, bool is_reused) {
    if (gpus[call->device].has_pools) {
        driver.cuMemFreeAsync(memory, stream);
    } else {
        // Kernels that use the memory may still be queued, and cuMemFree does not promise to wait for them.
        driver.cuStreamSynchronize(stream);
        driver.cuMemFree_v2(memory);
    }
}

static int finish(Call *call) { return check_result(SYSTEM, "finish its work", driver.cuStreamSynchronize(stream)); }

static int copy(Call *call, char *to, const char *from, size_t bytes) {
    return check_result(SYSTEM, "copy an array", driver.cuMemcpyDtoDAsync_v2(to, from, bytes, stream));
}

static int read_bytes(Call *call, void *to, const char *from, size_t bytes) {
    TRY(check_result(SYSTEM, "copy from the GPU", driver.cuMemcpyDtoHAsync_v2(to, from, bytes, stream)));
    return finish(call);
}

// Copies from the host to new memory.
static int upload(Call *call, const void *from, size_t bytes, char **memory) {
    TRY(allocate(call, bytes, false, memory));
    const int status = check_result(SYSTEM, "copy to the GPU", driver.cuMemcpyHtoDAsync_v2(*memory, from, bytes, stream));
    if (status != OK) {
        release(call, *memory, false);
        *memory = NULL;
    }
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

static int run_launch(Call *call, const SizedLaunch *launch) {
    const Kernel *kernel = &kernels[launch->kernel];
    if (launch->tasks > INT32_MAX) {
        return fail(INVALID, "%s needs %lld blocks, more than a GPU's grid has", kernel->symbol, (long long)launch->tasks);
    }

    // The parameters are the buffers and then the sizes. The driver takes the address of each.
    const int count = launch->buffer_count + kernel->sizes.count;
    int64_t parameters[count + 1];
    void *pointers[count + 1];
    memcpy(parameters, launch->buffers, launch->buffer_count * sizeof *parameters);
    for (int n = 0; n < kernel->sizes.count; n++) {
        parameters[launch->buffer_count + n] = launch->sizes[kernel->sizes.at[n]];
    }
    for (int n = 0; n < count; n++) pointers[n] = &parameters[n];

    // If there are too many to pass, the only parameter is the address of a copy of them.
    char *table = NULL;
    if (count > MAX_GPU_PARAMETERS) {
        TRY(upload(call, parameters, count * sizeof *parameters, &table));
        pointers[0] = &table;
    }

    void *function = gpus[call->device].functions[launch->kernel];
    const unsigned *threads = kernel->threads;
    const unsigned shared_bytes = formula(kernel->scratch, launch->sizes);
    const int result = driver.cuLaunchKernel(function, launch->tasks, 1, 1, threads[0], threads[1], threads[2],
                                             shared_bytes, stream, pointers, NULL);
    if (table) release(call, table, true);
    return check_result(SYSTEM, "launch a kernel", result);
}
