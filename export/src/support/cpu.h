// The CPU as a device. `cuda.h` defines the same names.

#define DEVICE_TYPE kDLCPU
#define DEVICES 1
#define CAN_UNLOAD 1
#define SLOT_ALIGNMENT 64
// Threads' scratch areas are this far apart at least, so that none prefetches another's.
#define PAGE 4096

#if NEEDS_AVX2 && !defined(__x86_64__) || NEEDS_NEON && !defined(__aarch64__)
#error "CC must be a cross-compiler for the target's architecture"
#elif NEEDS_AVX2
#include <cpuid.h>
#endif

typedef struct { int device; } Call;

static bool has_instructions(void) {
#if NEEDS_AVX2
    const unsigned basic = bit_FMA | bit_OSXSAVE | bit_AVX | bit_F16C;
    const unsigned wide = bit_AVX2 | (NEEDS_AVX512 ? bit_AVX512F | bit_AVX512DQ | bit_AVX512BW | bit_AVX512VL : 0);
    // The registers that the operating system must save.
    const unsigned saved = NEEDS_AVX512 ? 0xe6 : 0x06;
    unsigned a, b, c, d;
    if (!__get_cpuid(1, &a, &b, &c, &d) || (c & basic) != basic) return false;
    if (!__get_cpuid_count(7, 0, &a, &b, &c, &d) || (b & wide) != wide) return false;
    __asm__ volatile("xgetbv" : "=a"(a), "=d"(d) : "c"(0));
    return (a & saved) == saved;
#else
    return true;
#endif
}

// Stands before the memory that `allocate` gives.
typedef struct Block { _Alignas(SLOT_ALIGNMENT) struct Block *next; size_t bytes; } Block;

// What finished calls used, since fresh pages cost more than most kernels.
static Block *spare_blocks;
static bool can_run;
// Calls hold it for reading.
static pthread_rwlock_t in_use = PTHREAD_RWLOCK_INITIALIZER;

static void lock(void) { pthread_mutex_lock(&team.lock); }
static void unlock(void) { pthread_mutex_unlock(&team.lock); }

__attribute__((constructor)) static void on_load(void) {
    can_run = has_instructions();
    pthread_atfork(lock, unlock, forget_workers);
}

static void release_all(void) {
    end_workers();
    for (Block *block; (block = spare_blocks); free(block)) spare_blocks = block->next;
}

static int enter(Call *call) {
    count_threads_once();
    if (can_run) return pthread_rwlock_rdlock(&in_use), OK;
    return FAIL(UNAVAILABLE, "this CPU cannot run " TARGET "; export the library again with a lower `--cpu`");
}

static void leave(Call *call) { pthread_rwlock_unlock(&in_use); }

static int allocate(Call *call, size_t bytes, bool is_temporary, char **memory) {
    Block *block = NULL;
    if (is_temporary) {
        lock();
        if ((block = spare_blocks)) spare_blocks = block->next;
        unlock();
    }
    if (!block || block->bytes < bytes) {
        free(block);
        if (posix_memalign((void **)&block, SLOT_ALIGNMENT, sizeof(Block) + bytes) != 0) {
            return FAIL(SYSTEM, "there is not enough memory for %zu bytes of temporary arrays", bytes);
        }
        block->bytes = bytes;
    }
    return *memory = (char *)(block + 1), OK;
}

static void release(Call *call, char *memory, bool is_temporary) {
    Block *block = (Block *)memory - 1;
    if (!is_temporary) return free(block);
    lock();
    block->next = spare_blocks;
    spare_blocks = block;
    unlock();
}

static int copy(Call *call, char *to, const char *from, size_t bytes) { return memcpy(to, from, bytes), OK; }
static int read_bytes(Call *call, void *to, const char *from, size_t bytes) { return copy(call, to, from, bytes); }
static int finish(Call *call) { return OK; }
static int place_values(Call *call, char **values) { return *values = (char *)package + value_span.start, OK; }

// One thread's part of a phase's scratch is a whole number of pages.
static int64_t scratch_stride(int64_t bytes) { return product(quotient(sum(bytes, PAGE - 1), PAGE), PAGE); }
static int64_t scratch_total(int64_t stride, int64_t tasks) { return product(stride, least(tasks, team.count)); }

static int launch(Call *call, const Launch *own, char **buffers, const int64_t *sizes, int64_t tasks, char *scratch, size_t stride) {
    run_in_parallel((struct Work){functions[own->kernel], (void *const *)buffers, sizes, tasks, 1, scratch, stride});
    return OK;
}
