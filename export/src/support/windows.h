// What a library needs of Windows. `unix.h` defines the same names, and says what each is for.

// The rest of Windows's header has names that the support code uses too.
#define WIN32_LEAN_AND_MEAN
#define NOGDI
#define NOUSER
#define NOMINMAX
// MinGW's own `printf` knows `%zu`, and that of Windows's oldest C library does not.
#define __USE_MINGW_ANSI_STDIO 1
#include <malloc.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <windows.h>

#define CUDA_DRIVER "nvcuda.dll"
// A thread cannot end while a destructor holds the loader's lock. So a library that has been called stays loaded.
#define CAN_JOIN_WHILE_UNLOADING 0
#define WORKER_STACK_BYTES (2 << 20)
// Older headers have no name for this feature.
#define NEON_DOT_FEATURE 43

typedef SRWLOCK Mutex;
#define UNLOCKED_MUTEX SRWLOCK_INIT
static void lock_mutex(Mutex *mutex) { AcquireSRWLockExclusive(mutex); }
static void unlock_mutex(Mutex *mutex) { ReleaseSRWLockExclusive(mutex); }

typedef CONDITION_VARIABLE Condition;
#define NEW_CONDITION CONDITION_VARIABLE_INIT
static void await_condition(Condition *condition, Mutex *mutex) { SleepConditionVariableSRW(condition, mutex, INFINITE, 0); }
static void wake_all(Condition *condition) { WakeAllConditionVariable(condition); }

static void begin_use(void) {
    static atomic_bool is_pinned;
    if (is_pinned) return;
    HMODULE module;
    GetModuleHandleExA(GET_MODULE_HANDLE_EX_FLAG_FROM_ADDRESS | GET_MODULE_HANDLE_EX_FLAG_PIN, (LPCSTR)&is_pinned, &module);
    is_pinned = true;
}

static void end_use(void) {}
static bool try_use_alone(void) { return false; }

typedef HANDLE Thread;
typedef DWORD ThreadResult;

static bool start_thread(Thread *thread, ThreadResult (*function)(void *), void *argument) {
    *thread = CreateThread(NULL, WORKER_STACK_BYTES, function, argument, STACK_SIZE_PARAM_IS_A_RESERVATION, NULL);
    return *thread != NULL;
}

static void join_thread(Thread thread) {
    WaitForSingleObject(thread, INFINITE);
    CloseHandle(thread);
}

static void yield_core(void) { SwitchToThread(); }

static int online_cores(void) {
    SYSTEM_INFO system;
    GetSystemInfo(&system);
    return system.dwNumberOfProcessors;
}

// There is no `fork`.
static void around_fork(void (*before)(void), void (*in_parent)(void), void (*in_child)(void)) {}

static int64_t nanoseconds(void) {
    LARGE_INTEGER ticks, per_second;
    QueryPerformanceCounter(&ticks);
    QueryPerformanceFrequency(&per_second);
    return ticks.QuadPart * (1e9 / per_second.QuadPart);
}

static void *allocate_aligned(size_t alignment, size_t bytes) { return _aligned_malloc(bytes, alignment); }
static void free_aligned(void *memory) { _aligned_free(memory); }

static void *open_library(const char *name) { return LoadLibraryExA(name, NULL, LOAD_LIBRARY_SEARCH_SYSTEM32); }
static void *find_function(void *library, const char *name) { return (void *)GetProcAddress(library, name); }

static bool has_neon_dot(void) { return IsProcessorFeaturePresent(NEON_DOT_FEATURE); }
