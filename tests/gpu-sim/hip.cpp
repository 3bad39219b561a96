// Stands in for libamdhip64 and libhiprtc, by handing each call to the simulated CUDA, with a wavefront of 64 threads.
#include <cstdint>
#include <cstdio>
#include <cstring>
#include <span>
#include <string>

extern "C" {

int cuInit(unsigned);
int cuCtxSetCurrent(void *);
int cuGetErrorString(int, const char **);
int cuStreamSynchronize(void *);
int cuMemAllocAsync(void **, size_t, void *);
int cuMemFreeAsync(void *, void *);
int cuMemsetD8Async(void *, unsigned char, size_t, void *);
int cuMemcpyHtoDAsync_v2(void *, const void *, size_t, void *);
int cuMemcpyDtoHAsync_v2(void *, const void *, size_t, void *);
int cuMemcpyDtoDAsync_v2(void *, const void *, size_t, void *);
int cuModuleLoadData(void **, const void *);
int cuModuleUnload(void *);
int cuModuleGetFunction(void **, void *, const char *);
int cuFuncSetAttribute(void *, int, int);
int cuLaunchKernel(void *, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, void *, void **, void **);
int nvrtcCreateProgram(void **, const char *, const char *, int, const char **, const char **);
int nvrtcCompileProgram(void *, int, const char **);
int nvrtcGetProgramLogSize(void *, size_t *);
int nvrtcGetProgramLog(void *, char *);
int nvrtcGetCUBINSize(void *, size_t *);
int nvrtcGetCUBIN(void *, char *);
int nvrtcDestroyProgram(void **);

enum { INVALID_VALUE = 1, INVALID_DEVICE = 101, SHARED_BYTES = 64 << 10, MAX_DYNAMIC_SHARED_SIZE = 8 };

const char *hipGetErrorString(int status) {
    const char *text;
    return cuGetErrorString(status, &text), text;
}

int hipRuntimeGetVersion(int *version) { return *version = 69900000, 0; }
int hipGetDeviceCount(int *count) { return *count = 1, cuInit(0); }

int hipSetDevice(int number) {
    static char context;
    return number == 0 ? cuCtxSetCurrent(&context) : INVALID_DEVICE;
}

// The fields are at their offsets in hipDeviceProp_tR0600.
int hipGetDevicePropertiesR0600(char *properties, int) {
    const auto set = [&](size_t offset, auto value) { std::memcpy(properties + offset, &value, sizeof value); };
    std::memset(properties, 0, 1472);
    std::strcpy(properties, "simulator");
    set(296, size_t{SHARED_BYTES}), set(308, 64), set(388, 104);
    for (size_t offset : {320, 324, 328, 332}) set(offset, 1024);
    std::strcpy(properties + 1160, "gfx90a:sramecc+:xnack-");
    return 0;
}

int hipStreamSynchronize(void *stream) { return cuStreamSynchronize(stream); }
int hipMalloc(void **start, size_t bytes) { return cuMemAllocAsync(start, bytes, nullptr); }
int hipFree(void *start) { return cuMemFreeAsync(start, nullptr); }
int hipMemcpyHtoD(void *to, const void *from, size_t bytes) { return cuMemcpyHtoDAsync_v2(to, from, bytes, nullptr); }
int hipMemcpyDtoH(void *to, const void *from, size_t bytes) { return cuMemcpyDtoHAsync_v2(to, from, bytes, nullptr); }
int hipMemcpyDtoDAsync(void *to, const void *from, size_t bytes, void *stream) { return cuMemcpyDtoDAsync_v2(to, from, bytes, stream); }
int hipMemsetD8Async(void *start, unsigned char value, size_t bytes, void *stream) { return cuMemsetD8Async(start, value, bytes, stream); }
int hipModuleLoadData(void **module, const void *image) { return cuModuleLoadData(module, image); }
int hipModuleUnload(void *module) { return cuModuleUnload(module); }

int hipModuleGetFunction(void **function, void *module, const char *name) {
    const int status = cuModuleGetFunction(function, module, name);
    return status != 0 ? status : cuFuncSetAttribute(*function, MAX_DYNAMIC_SHARED_SIZE, SHARED_BYTES);
}

int hipModuleLaunchKernel(void *function, unsigned x, unsigned y, unsigned z, unsigned width, unsigned height, unsigned depth,
                          unsigned shared_bytes, void *stream, void **parameters, void **extra) {
    if (uint64_t{x} * width >> 32) return INVALID_VALUE;
    return cuLaunchKernel(function, x, y, z, width, height, depth, shared_bytes, stream, parameters, extra);
}

int hiprtcVersion(int *major, int *minor) { return *major = 99, *minor = 0, 0; }

int hiprtcCreateProgram(void **program, const char *source, const char *name, int, const char **, const char **) {
    return nvrtcCreateProgram(program, source, name, 0, nullptr, nullptr);
}

int hiprtcCompileProgram(void *program, int count, const char **options) {
    const char *translated[] = {"", ""};
    for (const std::string option : std::span(options, count)) {
        if (option == "--offload-arch=gfx90a") translated[0] = "--gpu-architecture=gfx_0";
        if (option == "-ffp-contract=off") translated[1] = "--fmad=false";
    }
    return nvrtcCompileProgram(program, 2, translated);
}

int hiprtcGetProgramLogSize(void *program, size_t *size) { return nvrtcGetProgramLogSize(program, size); }
int hiprtcGetProgramLog(void *program, char *log) { return nvrtcGetProgramLog(program, log); }
int hiprtcGetCodeSize(void *program, size_t *size) { return nvrtcGetCUBINSize(program, size); }
int hiprtcGetCode(void *program, char *code) { return nvrtcGetCUBIN(program, code); }
int hiprtcDestroyProgram(void **program) { return nvrtcDestroyProgram(program); }
}
