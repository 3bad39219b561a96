// Device memory, shared memory, and the hooks that g++'s sanitizers call at each access of a kernel.
#include <sys/mman.h>

#include <cstring>
#include <map>

#include "machine.h"

// With room past the largest launch's, so that an overrun is reported as one of shared memory.
alignas(1024) char shared[2 * sim::MAX_SHARED_BYTES];

namespace sim {
namespace {

constexpr size_t PAGE = 4096;
// Less than the driver's 256, and all that kernels may assume.
constexpr size_t ALIGNMENT = 16;

size_t round_up(size_t bytes, size_t unit) { return (bytes + unit - 1) / unit * unit; }

// Who last wrote and read a byte, and when. Time counts the intervals between barriers, of all blocks so far.
struct Shadow {
    uint32_t written_in, read_in;
    uint16_t writer, reader;
};

struct Allocation {
    const char *start;
    size_t bytes;
    // There is one for each byte. Their pages take memory only once a kernel touches them.
    Shadow *shadows;
};

// By their starts.
std::map<const char *, Allocation> allocations;
size_t used;
// Those that were looked up last.
Allocation recent[4];

Shadow shared_shadows[MAX_SHARED_BYTES];
bool is_in_flight[MAX_SHARED_BYTES];
size_t shared_size;
// The present interval, and the first ones of the running launch and block.
uint32_t interval = 1, launch_start, block_start;

// The allocation that holds all of the bytes, or `nullptr`.
const Allocation *allocation_of(const void *address, size_t bytes) {
    const char *start = static_cast<const char *>(address);
    const auto holds = [&](const Allocation &allocation) { return allocation.start <= start && start + bytes <= allocation.start + allocation.bytes; };
    for (const Allocation &allocation : recent) {
        if (holds(allocation)) return &allocation;
    }
    auto found = allocations.upper_bound(start);
    if (found-- == allocations.begin() || !holds(found->second)) return nullptr;
    static unsigned turn;
    return &(recent[turn++ % std::size(recent)] = found->second);
}

// Whether an earlier access of the running block races with one that `thread` makes now.
bool races_in_block(uint32_t time, unsigned other, unsigned thread) { return time == interval && other != thread; }

// The same for any earlier access of the launch. Nothing orders two blocks.
bool races_in_launch(uint32_t time, unsigned other, unsigned thread) {
    if (other == ATOMIC && thread == ATOMIC) return false;
    return races_in_block(time, other, thread) || (launch_start <= time && time < block_start);
}

void touch(const void *address, size_t bytes, bool writes, unsigned thread) {
    if (is_on_own_stack(address)) return;
    const size_t offset = reinterpret_cast<uintptr_t>(address) - reinterpret_cast<uintptr_t>(shared);
    if (offset < sizeof shared) touch_shared(offset, bytes, writes, thread);
    else touch_device(address, bytes, writes, thread);
}

}  // namespace

char *allocate(size_t bytes) {
    if (bytes > DEVICE_BYTES - used) return nullptr;
    const size_t inner = round_up(bytes, PAGE);
    void *mapped = mmap(nullptr, inner + 2 * PAGE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (mapped == MAP_FAILED) return nullptr;
    char *first_page = static_cast<char *>(mapped) + PAGE, *start = first_page + inner - round_up(bytes, ALIGNMENT);
    mprotect(first_page, inner, PROT_READ | PROT_WRITE);
    std::memset(start, 0xff, bytes);
    void *shadows = mmap(nullptr, bytes * sizeof(Shadow), PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    allocations[start] = {start, bytes, static_cast<Shadow *>(shadows)};
    used += bytes;
    return start;
}

bool release(char *start) {
    const auto found = allocations.find(start);
    if (found == allocations.end()) return false;
    const size_t bytes = found->second.bytes;
    munmap(start - reinterpret_cast<uintptr_t>(start) % PAGE - PAGE, round_up(bytes, PAGE) + 2 * PAGE);
    munmap(found->second.shadows, bytes * sizeof(Shadow));
    used -= bytes;
    allocations.erase(found);
    std::memset(recent, 0, sizeof recent);
    return true;
}

size_t bytes_in_use() { return used; }

bool is_on_device(const void *address, size_t bytes) { return allocation_of(address, bytes); }

void touch_device(const void *address, size_t bytes, bool writes, unsigned thread) {
    const Allocation *allocation = allocation_of(address, bytes);
    if (!allocation) fault("%s %zu bytes outside every allocation", writes ? "writes" : "reads", bytes);
    const size_t offset = static_cast<const char *>(address) - allocation->start;
    for (size_t at = offset; at < offset + bytes; at++) {
        Shadow &shadow = allocation->shadows[at];
        const bool has_other_reader = races_in_launch(shadow.read_in, shadow.reader, thread);
        if (races_in_launch(shadow.written_in, shadow.writer, thread) || (writes && has_other_reader)) {
            fault("races for byte %zu of an array in global memory", at);
        }
        if (writes) shadow.written_in = interval, shadow.writer = thread;
        // The record of another reader is kept, since that is the one that a later write would race with.
        else if (has_other_reader) shadow.reader = TEAM;
        else shadow.read_in = interval, shadow.reader = thread;
    }
}

void touch_atomically(const void *address, unsigned long bytes) { touch(address, bytes, true, ATOMIC); }

void begin_launch() { launch_start = ++interval; }

void begin_block(size_t shared_bytes) {
    shared_size = shared_bytes;
    std::memset(shared, 0xff, shared_bytes);
    set_in_flight(0, shared_bytes, false);
    block_start = ++interval;
}

void pass_barrier() { interval++; }

char *touch_shared(size_t offset, size_t bytes, bool writes, unsigned thread) {
    if (offset + bytes > shared_size) fault("touches byte %zu of shared memory, which has %zu", offset + bytes - 1, shared_size);
    for (size_t at = offset; at < offset + bytes; at++) {
        Shadow &shadow = shared_shadows[at];
        if (is_in_flight[at]) fault("touches byte %zu of shared memory before the copy to it is waited for", at);
        const bool has_other_reader = races_in_block(shadow.read_in, shadow.reader, thread);
        if (races_in_block(shadow.written_in, shadow.writer, thread) || (writes && has_other_reader)) {
            fault("races for byte %zu of shared memory: a barrier is missing", at);
        }
        if (writes) shadow.written_in = interval, shadow.writer = thread;
        else shadow.read_in = interval, shadow.reader = has_other_reader ? TEAM : thread;
    }
    return shared + offset;
}

void set_in_flight(size_t offset, size_t bytes, bool is_under_way) { std::memset(is_in_flight + offset, is_under_way, bytes); }

}  // namespace sim

extern "C" {

#define HOOKS(bytes) \
    void __tsan_read##bytes(void *address) { sim::touch(address, bytes, false, sim::thread_number()); } \
    void __tsan_write##bytes(void *address) { sim::touch(address, bytes, true, sim::thread_number()); } \
    void __tsan_volatile_write##bytes(void *address) { sim::touch_atomically(address, bytes); }
HOOKS(1) HOOKS(2) HOOKS(4) HOOKS(8) HOOKS(16)

void __tsan_init() {}
void __tsan_read_range(void *address, size_t bytes) { sim::touch(address, bytes, false, sim::thread_number()); }
void __tsan_write_range(void *address, size_t bytes) { sim::touch(address, bytes, true, sim::thread_number()); }
void __ubsan_handle_type_mismatch_v1(void *, void *address) { sim::fault("makes a misaligned access at %p", address); }
void __ubsan_handle_out_of_bounds(void *, long index) { sim::fault("indexes a local array with %ld, which is outside it", index); }
}
