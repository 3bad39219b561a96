// The CPU as a device. `cuda.h` defines the same names, which are all that the files after this one use of a device.

#define DEVICE_TYPE kDLCPU
// Tensors may also be in DLPack's `kDLCUDAHost`, which is the host's pinned memory.
#define OTHER_DEVICE_TYPE 3
#define DEVICES 1
#define CAN_UNLOAD CAN_JOIN_WHILE_UNLOADING
#define CAN_REPEAT_TASKS 1
// How often the host asks whether a loop has stopped.
#define STEPS_BETWEEN_LOOKS 1
#define SLOT_ALIGNMENT 64
// Threads' scratch areas are this far apart at least, so that no thread prefetches another's.
#define PAGE 4096

#if NEEDS_AVX2 && !defined(__x86_64__) || NEEDS_NEON && !defined(__aarch64__)
#error "CC must be a cross-compiler for the target's architecture"
#elif NEEDS_AVX2
#include <cpuid.h>
#endif

// What a device keeps from `enter` to `leave`.
typedef struct { int device; } Call;

static bool has_instructions(void) {
#if NEEDS_AVX2
    const unsigned basic = bit_FMA | bit_OSXSAVE | bit_AVX | bit_F16C;
    const unsigned wide = bit_AVX2 | (NEEDS_AVX512 ? bit_AVX512F | bit_AVX512DQ | bit_AVX512BW | bit_AVX512VL : 0);
    // The bits of XCR0 for the registers that the operating system must save.
    const unsigned saved = NEEDS_AVX512 ? 0xe6 : 0x06;
    unsigned eax, ebx, ecx, edx;
    if (!__get_cpuid(1, &eax, &ebx, &ecx, &edx) || (ecx & basic) != basic) return false;
    if (!__get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) || (ebx & wide) != wide) return false;
    if (NEEDS_AVX512_VNNI && !(ecx & bit_AVX512VNNI)) return false;
    // Older compilers have no names for these two bits.
    const unsigned later = NEEDS_AVX_VNNI << 4 | NEEDS_AVX512_BF16 << 5;
    if (later && (eax < 1 || !__get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) || (eax & later) != later)) return false;
    __asm__ volatile("xgetbv" : "=a"(eax), "=d"(edx) : "c"(0));
    return (eax & saved) == saved;
#elif NEEDS_NEON_DOT
    return has_neon_dot();
#else
    return true;
#endif
}

// Stands before the memory that `allocate` gives.
typedef struct Block {
    _Alignas(SLOT_ALIGNMENT) struct Block *next;
    size_t bytes;
} Block;

// The blocks of finished calls are kept, since fresh pages cost more than most kernels. The team's lock guards the list.
static Block *spare_blocks;

static void lock(void) { lock_mutex(&team.lock); }
static void unlock(void) { unlock_mutex(&team.lock); }

__attribute__((constructor)) static void on_load(void) { around_fork(lock, unlock, forget_workers); }

// This does not rely on a constructor, since a program that is linked statically may call the library from an earlier one.
static bool can_run(void) {
    static atomic_bool is_known_to_run;
    if (!is_known_to_run && has_instructions()) is_known_to_run = true;
    return is_known_to_run;
}

static void release_all(void) {
    end_workers();
    while (spare_blocks) {
        Block *block = spare_blocks;
        spare_blocks = block->next;
        free_aligned(block);
    }
}

// Comes before any other use of the device. If it succeeds, `leave` must follow.
static int enter(Call *call) {
    count_threads_once();
    if (!can_run()) {
        return fail(UNAVAILABLE, "this CPU cannot run " TARGET "; export the library again with a lower `--cpu`");
    }
    begin_use();
    return OK;
}

static void leave(Call *call) { end_use(); }

static Block *take_spare_block(void) {
    lock();
    Block *block = spare_blocks;
    if (block) spare_blocks = block->next;
    unlock();
    return block;
}

// Memory that `is_reused` comes from an earlier call if it can. `release` must be told the same of it.
static int allocate(Call *call, size_t bytes, bool is_reused, char **memory) {
    Block *block = is_reused ? take_spare_block() : NULL;
    if (!block || block->bytes < bytes) {
        free_aligned(block);
        block = allocate_aligned(SLOT_ALIGNMENT, sizeof(Block) + bytes);
        if (!block) return fail(SYSTEM, "there is not enough memory for %zu bytes of temporary arrays", bytes);
        block->bytes = bytes;
    }
    *memory = (char *)(block + 1);
    return OK;
}

static void release(Call *call, char *memory, bool is_reused) {
    Block *block = (Block *)memory - 1;
    if (!is_reused) {
        free_aligned(block);
        return;
    }
    lock();
    block->next = spare_blocks;
    spare_blocks = block;
    unlock();
}

// Copies within the device.
static int copy(Call *call, char *to, const char *from, size_t bytes) {
    memcpy(to, from, bytes);
    return OK;
}

// Waits for all work so far, and copies to the host.
static int read_bytes(Call *call, void *to, const char *from, size_t bytes) { return copy(call, to, from, bytes); }

// Waits for all work so far.
static int finish(Call *call) { return OK; }

// Gives the address of the package's values on the device.
static int place_values(Call *call, char **values) {
    *values = (char *)package + value_span.start;
    return OK;
}

// The distance between two threads' scratch areas, if a task uses `bytes`.
static int64_t scratch_stride(int64_t bytes) { return round_up(bytes, PAGE); }
// The scratch of all threads that take part in a launch.
static int64_t scratch_total(int64_t stride, int64_t tasks) { return product(stride, least(tasks, team.count)); }

static int run_launch(Call *call, const SizedLaunch *launch) {
    run_in_parallel((struct Work){
        .function = functions[launch->kernel],
        .buffers = (void *const *)launch->buffers,
        .sizes = launch->sizes,
        .tasks = launch->tasks,
        .scratch = launch->scratch,
        .scratch_bytes = launch->scratch_stride,
    });
    return OK;
}
