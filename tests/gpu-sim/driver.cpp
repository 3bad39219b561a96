// Stands in for libcuda: the calls that tenweft makes, with the refusals of the driver's documentation.
//
// Work is done at once. As on a GPU, a kernel's fault is reported by the next wait, but here only once, and to its own thread.
#include <dlfcn.h>
#include <sys/mman.h>
#include <unistd.h>

#include <chrono>
#include <cstdio>
#include <cstring>
#include <deque>
#include <map>
#include <mutex>
#include <utility>
#include <vector>

#include "machine.h"

namespace {

enum Status {
    SUCCESS = 0, INVALID_VALUE = 1, OUT_OF_MEMORY = 2, NOT_INITIALIZED = 3, NO_DEVICE = 100, INVALID_DEVICE = 101,
    INVALID_IMAGE = 200, INVALID_CONTEXT = 201, NO_BINARY_FOR_GPU = 209, UNSUPPORTED_PTX_VERSION = 222, NOT_FOUND = 500,
    LAUNCH_FAILED = 719, NOT_SUPPORTED = 801,
};

constexpr int MULTIPROCESSORS = 132;
constexpr size_t MAX_PARAMETER_BYTES = 4096;

struct Function {
    std::string name;
    const sim::Kernel *kernel;
    size_t max_shared_bytes = 48 << 10;
};

struct Module {
    int file;
    void *library;
    std::deque<Function> functions;
};

// CUDA_KERNEL_NODE_PARAMS, up to the fields that are used.
struct Shape {
    Function *function;
    sim::Dim grid, block;
    unsigned shared_bytes;
    void **parameters;
};

struct Launch {
    Shape shape;
    std::vector<unsigned long long> words;
};

using Graph = std::vector<Launch>;
using Time = std::chrono::steady_clock::time_point;

std::mutex lock;
bool is_initialized;
// Stands for the one context, stream and pool.
char handle;
// The stream that is being captured into a graph, if any.
void *captured;
thread_local void *context;
thread_local std::string cause;
thread_local bool has_fault;
thread_local std::map<std::string, unsigned> calls;

int setting(const char *name, int usual) { return std::getenv(name) ? std::atoi(std::getenv(name)) : usual; }
int architecture() { return setting("GPU_SIM_ARCH", 90); }
int driver_version() { return setting("GPU_SIM_DRIVER", 13990); }
bool has_pools() { return !std::getenv("GPU_SIM_NO_POOLS"); }

size_t max_shared_bytes() {
    const std::map<int, size_t> kibibytes = {{75, 64}, {80, 163}, {86, 99}, {89, 99}, {90, 227}, {120, 99}};
    return (kibibytes.contains(architecture()) ? kibibytes.at(architecture()) : 48) << 10;
}

int refuse(Status status, std::string why) { return cause = std::move(why), status; }

int prepare(const Shape &shape, Launch &launch) {
    const auto [function, grid, block, shared_bytes, parameters] = shape;
    const uint64_t threads = uint64_t{block.x} * block.y * block.z;
    if (!grid.x || !grid.y || !grid.z || grid.x > INT32_MAX || grid.y > 65535 || grid.z > 65535) return refuse(INVALID_VALUE, "no such grid");
    if (!threads || threads > sim::MAX_THREADS || threads > function->kernel->max_threads || block.z > 64) return refuse(INVALID_VALUE, "no such block");
    if (shared_bytes > function->max_shared_bytes) return refuse(INVALID_VALUE, "more shared memory than the function asked for");
    launch = {shape, {}};
    for (unsigned n = 0; n < function->kernel->parameter_count; n++) launch.words.push_back(*static_cast<unsigned long long *>(parameters[n]));
    return SUCCESS;
}

void run(const Launch &launch) {
    if (has_fault) return;
    const Shape &shape = launch.shape;
    const std::string wrong = sim::run_grid(*shape.function->kernel, launch.words.data(), shape.grid, shape.block, shape.shared_bytes);
    if ((has_fault = !wrong.empty())) cause = shape.function->name + ": " + wrong;
}

int copy(void *to, const void *from, size_t bytes, bool to_device, bool from_device) {
    if (sim::is_on_device(to, bytes) != to_device || sim::is_on_device(from, bytes) != from_device) {
        return refuse(INVALID_VALUE, "a copy's pointer is not in the memory that the call names");
    }
    return std::memcpy(to, from, bytes), SUCCESS;
}

int allocate(char **start, size_t bytes) {
    if (bytes == 0) return refuse(INVALID_VALUE, "an allocation of 0 bytes");
    return (*start = sim::allocate(bytes)) ? SUCCESS : refuse(OUT_OF_MEMORY, "out of memory");
}

int release(char *start) { return sim::release(start) ? SUCCESS : refuse(INVALID_VALUE, "no such allocation"); }

// Machine code needs its own major version of the architecture and of CUDA, or a later CUDA. PTX needs no earlier of either.
int check_image(const char *image) {
    int major, minor, built_for;
    char kind[8];
    if (std::sscanf(image, "simulated %*d bytes, release %d.%d, %7s %d", &major, &minor, kind, &built_for) != 4) {
        return refuse(INVALID_IMAGE, "the image is not the simulator's");
    }
    if (built_for > architecture()) return refuse(NO_BINARY_FOR_GPU, "the image is for a later architecture");
    if (std::strcmp(kind, "ptx") == 0) {
        return 1000 * major + 10 * minor > driver_version() ? refuse(UNSUPPORTED_PTX_VERSION, "the PTX is too new") : SUCCESS;
    }
    if (major > driver_version() / 1000) return refuse(INVALID_IMAGE, "the machine code is too new");
    // HIP's source is compiled as architecture 0.
    const bool suits = built_for == 0 || built_for / 10 == architecture() / 10;
    return suits ? SUCCESS : refuse(NO_BINARY_FOR_GPU, "the machine code is for another architecture");
}

}  // namespace

#define INITIALIZED \
    const std::lock_guard held(lock); \
    calls[__func__]++; \
    if (!is_initialized) return refuse(NOT_INITIALIZED, "cuInit was not called")
#define IN_CONTEXT \
    INITIALIZED; \
    if (!context) return refuse(INVALID_CONTEXT, "the thread has no context")
#define WITH_POOLS if (!has_pools()) return refuse(NOT_SUPPORTED, "the GPU has no memory pools")

extern "C" {

// For tests: how often this thread has called a function of the driver.
unsigned sim_calls(const char *name) { return calls[name]; }

int cuGetErrorString(int, const char **text) { return *text = cause.c_str(), SUCCESS; }
int cuGetErrorName(int, const char **text) { return *text = cause.c_str(), SUCCESS; }
int cuDriverGetVersion(int *version) { return *version = driver_version(), SUCCESS; }

int cuInit(unsigned) {
    const std::lock_guard held(lock);
    const char *visible = std::getenv("CUDA_VISIBLE_DEVICES");
    return (is_initialized = !visible || *visible == '0') ? SUCCESS : NO_DEVICE;
}

int cuDeviceGetCount(int *count) { INITIALIZED; return *count = 1, SUCCESS; }
int cuDeviceGet(int *device, int index) { INITIALIZED; return *device = index, index == 0 ? SUCCESS : INVALID_DEVICE; }
int cuDeviceGetName(char *name, int size, int) { INITIALIZED; return std::snprintf(name, size, "simulator"), SUCCESS; }

int cuDeviceGetAttribute(int *value, int attribute, int) {
    INITIALIZED;
    // The multiprocessors, the two parts of the compute capability, and whether there are memory pools.
    const std::map<int, int> values = {{16, MULTIPROCESSORS}, {75, architecture() / 10}, {76, architecture() % 10}, {115, has_pools()}};
    return values.contains(attribute) ? *value = values.at(attribute), SUCCESS : refuse(INVALID_VALUE, "the attribute is not simulated");
}

int cuDevicePrimaryCtxRetain(void **result, int) { INITIALIZED; return *result = &handle, SUCCESS; }
int cuCtxGetCurrent(void **result) { INITIALIZED; return *result = context, SUCCESS; }
int cuCtxSetCurrent(void *new_context) { INITIALIZED; return context = new_context, SUCCESS; }
int cuStreamCreate(void **stream, unsigned) { IN_CONTEXT; return *stream = &handle, SUCCESS; }
int cuStreamSynchronize(void *) { IN_CONTEXT; return std::exchange(has_fault, false) ? LAUNCH_FAILED : SUCCESS; }

int cuStreamBeginCapture_v2(void *stream, int) { IN_CONTEXT; return captured = stream, SUCCESS; }
int cuStreamEndCapture(void *, Graph **graph) { IN_CONTEXT; return captured = nullptr, *graph = new Graph, SUCCESS; }
int cuStreamIsCapturing(void *stream, int *status) { IN_CONTEXT; return *status = captured && stream == captured, SUCCESS; }

int cuEventCreate(Time **event, unsigned) { IN_CONTEXT; return *event = new Time, SUCCESS; }
int cuEventRecord(Time *event, void *) { IN_CONTEXT; return *event = Time::clock::now(), SUCCESS; }
int cuStreamWaitEvent(void *, Time *, unsigned) { IN_CONTEXT; return SUCCESS; }
int cuEventDestroy_v2(Time *event) { IN_CONTEXT; return delete event, SUCCESS; }

int cuEventElapsedTime(float *milliseconds, Time *start, Time *end) {
    IN_CONTEXT;
    return *milliseconds = std::chrono::duration<float, std::milli>(*end - *start).count(), SUCCESS;
}

int cuDeviceGetMemPool(void **pool, int) { INITIALIZED; WITH_POOLS; return *pool = &handle, SUCCESS; }
int cuMemPoolSetAttribute(void *, int, void *) { INITIALIZED; return SUCCESS; }
int cuMemGetInfo_v2(size_t *free, size_t *total) { IN_CONTEXT; return *total = sim::DEVICE_BYTES, *free = *total - sim::bytes_in_use(), SUCCESS; }
int cuMemAlloc_v2(char **start, size_t bytes) { IN_CONTEXT; return allocate(start, bytes); }
int cuMemFree_v2(char *start) { IN_CONTEXT; return release(start); }
int cuMemAllocAsync(char **start, size_t bytes, void *) { IN_CONTEXT; WITH_POOLS; return allocate(start, bytes); }
int cuMemFreeAsync(char *start, void *) { IN_CONTEXT; WITH_POOLS; return release(start); }

int cuMemsetD8Async(char *start, unsigned char value, size_t bytes, void *) {
    IN_CONTEXT;
    return sim::is_on_device(start, bytes) ? std::memset(start, value, bytes), SUCCESS : refuse(INVALID_VALUE, "not the device's memory");
}

int cuMemcpyHtoDAsync_v2(void *to, const void *from, size_t bytes, void *) { IN_CONTEXT; return copy(to, from, bytes, true, false); }
int cuMemcpyDtoHAsync_v2(void *to, const void *from, size_t bytes, void *) { IN_CONTEXT; return copy(to, from, bytes, false, true); }
int cuMemcpyDtoDAsync_v2(void *to, const void *from, size_t bytes, void *) { IN_CONTEXT; return copy(to, from, bytes, true, true); }

int cuModuleLoadData(Module **module, const char *image) {
    IN_CONTEXT;
    if (const int status = check_image(image); status != SUCCESS) return status;
    // The file stays open, since the loader tells libraries apart by their paths.
    const int file = memfd_create("kernels", MFD_CLOEXEC);
    const long bytes = std::atol(image + 10);
    if (write(file, std::strchr(image, '\n') + 1, bytes) != bytes) return refuse(OUT_OF_MEMORY, "no room for the image");
    void *library = dlopen(("/proc/self/fd/" + std::to_string(file)).c_str(), RTLD_NOW);
    return library ? *module = new Module{file, library, {}}, SUCCESS : refuse(INVALID_IMAGE, dlerror());
}

int cuModuleUnload(Module *module) { IN_CONTEXT; return dlclose(module->library), close(module->file), delete module, SUCCESS; }

int cuModuleGetFunction(Function **function, Module *module, const char *name) {
    IN_CONTEXT;
    const auto *kernel = static_cast<sim::Kernel *>(dlsym(module->library, (std::string(name) + "_launch").c_str()));
    if (!kernel) return refuse(NOT_FOUND, std::string("no kernel ") + name);
    if (8 * kernel->parameter_count > MAX_PARAMETER_BYTES) return refuse(INVALID_IMAGE, "more than 4 KiB of parameters");
    return *function = &module->functions.emplace_back(name, kernel), SUCCESS;
}

int cuFuncSetAttribute(Function *function, int attribute, int value) {
    IN_CONTEXT;
    // CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
    if (attribute != 8 || size_t(value) > max_shared_bytes()) return refuse(INVALID_VALUE, "more shared memory than a block can have");
    return function->max_shared_bytes = value, SUCCESS;
}

int cuLaunchKernel(Function *function, unsigned x, unsigned y, unsigned z, unsigned width, unsigned height, unsigned depth,
                   unsigned shared_bytes, void *, void **parameters, void **) {
    IN_CONTEXT;
    Launch launch;
    const int status = prepare({function, {x, y, z}, {width, height, depth}, shared_bytes, parameters}, launch);
    return status == SUCCESS ? run(launch), SUCCESS : status;
}

int cuGraphCreate(Graph **graph, unsigned) { IN_CONTEXT; return *graph = new Graph, SUCCESS; }
int cuGraphInstantiateWithFlags(Graph **executable, Graph *graph, unsigned long long) { IN_CONTEXT; return *executable = new Graph(*graph), SUCCESS; }
int cuGraphDestroy(Graph *graph) { IN_CONTEXT; return delete graph, SUCCESS; }
int cuGraphExecDestroy(Graph *graph) { IN_CONTEXT; return delete graph, SUCCESS; }

// A node's handle is the number of nodes up to it.
int cuGraphAddKernelNode_v2(size_t *node, Graph *graph, const size_t *needed, size_t count, const Shape *shape) {
    IN_CONTEXT;
    if (!graph->empty() && (count != 1 || *needed != graph->size())) return refuse(INVALID_VALUE, "a node could run beside the one before");
    *node = graph->size() + 1;
    return prepare(*shape, graph->emplace_back());
}

int cuGraphExecKernelNodeSetParams_v2(Graph *executable, size_t node, const Shape *shape) {
    IN_CONTEXT;
    if (node == 0 || node > executable->size()) return refuse(INVALID_VALUE, "no such node");
    return prepare(*shape, (*executable)[node - 1] = Launch{});
}

int cuGraphLaunch(Graph *graph, void *) {
    IN_CONTEXT;
    for (const Launch &launch : *graph) run(launch);
    return SUCCESS;
}
}
