// What a library needs of Linux or macOS. `windows.h` defines the same names.

#define _GNU_SOURCE
#include <dlfcn.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>
#if defined(__linux__) && defined(__aarch64__)
#include <sys/auxv.h>
#endif

#define CUDA_DRIVER "libcuda.so.1"
// Whether a library's destructor may wait for its threads.
#define CAN_JOIN_WHILE_UNLOADING 1
// A worker gets as much stack as Rust's threads have. musl and macOS would give a thread far less.
#define WORKER_STACK_BYTES (2 << 20)

typedef pthread_mutex_t Mutex;
#define UNLOCKED_MUTEX PTHREAD_MUTEX_INITIALIZER
static void lock_mutex(Mutex *mutex) { pthread_mutex_lock(mutex); }
static void unlock_mutex(Mutex *mutex) { pthread_mutex_unlock(mutex); }

typedef pthread_cond_t Condition;
#define NEW_CONDITION PTHREAD_COND_INITIALIZER
static void await_condition(Condition *condition, Mutex *mutex) { pthread_cond_wait(condition, mutex); }
static void wake_all(Condition *condition) { pthread_cond_broadcast(condition); }

// Calls hold this for reading, so that the library is not unloaded under them.
static pthread_rwlock_t in_use = PTHREAD_RWLOCK_INITIALIZER;
static void begin_use(void) { pthread_rwlock_rdlock(&in_use); }
static void end_use(void) { pthread_rwlock_unlock(&in_use); }
// Keeps calls out until `end_use`, unless one is running.
static bool try_use_alone(void) { return pthread_rwlock_trywrlock(&in_use) == 0; }

typedef pthread_t Thread;
// A thread's function has this result, and returns 0.
typedef void *ThreadResult;

// Says whether the system granted the thread. Signals are left to the program's own threads.
static bool start_thread(Thread *thread, ThreadResult (*function)(void *), void *argument) {
    pthread_attr_t attributes;
    if (pthread_attr_init(&attributes) != 0) return false;
    pthread_attr_setstacksize(&attributes, WORKER_STACK_BYTES);
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    const bool has_started = pthread_create(thread, &attributes, function, argument) == 0;
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    pthread_attr_destroy(&attributes);
    return has_started;
}

static void join_thread(Thread thread) { pthread_join(thread, NULL); }
static void yield_core(void) { sched_yield(); }
static int online_cores(void) { return sysconf(_SC_NPROCESSORS_ONLN); }

static void around_fork(void (*before)(void), void (*in_parent)(void), void (*in_child)(void)) {
    pthread_atfork(before, in_parent, in_child);
}

static int64_t nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * INT64_C(1000000000) + now.tv_nsec;
}

// Gives NULL if there is not enough memory.
static void *allocate_aligned(size_t alignment, size_t bytes) {
    void *memory;
    return posix_memalign(&memory, alignment, bytes) == 0 ? memory : NULL;
}

static void free_aligned(void *memory) { free(memory); }

static void *open_library(const char *name) { return dlopen(name, RTLD_NOW); }
static void *find_function(void *library, const char *name) { return dlsym(library, name); }

#if defined(__linux__) && defined(__aarch64__)
static bool has_neon_dot(void) { return getauxval(AT_HWCAP) & HWCAP_ASIMDDP; }
#else
// Every Mac with NEON has it.
static bool has_neon_dot(void) { return true; }
#endif
