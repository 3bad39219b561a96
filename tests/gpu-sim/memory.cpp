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

// The size of each, by its start.
std::map<const char *, size_t> allocations;
size_t used;
// Those that were looked up last.
struct Range { const char *start, *end; } recent[4];

// Who last wrote and read a byte, and between which barriers.
struct Shadow {
    uint64_t written_in, read_in;
    uint16_t writer, reader;
    bool is_in_flight;
} shadows[MAX_SHARED_BYTES];
uint64_t interval = 1;
size_t shared_size;

void touch(const void *address, size_t bytes, bool writes) {
    if (is_on_own_stack(address)) return;
    const size_t offset = reinterpret_cast<uintptr_t>(address) - reinterpret_cast<uintptr_t>(shared);
    if (offset < sizeof shared) touch_shared(offset, bytes, writes, thread_number());
    else if (!is_on_device(address, bytes)) fault("%s %zu bytes outside every allocation", writes ? "writes" : "reads", bytes);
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
    allocations[start] = bytes;
    used += bytes;
    return start;
}

bool release(char *start) {
    const auto found = allocations.find(start);
    if (found == allocations.end()) return false;
    munmap(start - reinterpret_cast<uintptr_t>(start) % PAGE - PAGE, round_up(found->second, PAGE) + 2 * PAGE);
    used -= found->second;
    allocations.erase(found);
    std::memset(recent, 0, sizeof recent);
    return true;
}

size_t bytes_in_use() { return used; }

bool is_on_device(const void *address, size_t bytes) {
    const char *start = static_cast<const char *>(address);
    for (const Range &range : recent) {
        if (range.start <= start && start + bytes <= range.end) return true;
    }
    auto found = allocations.upper_bound(start);
    if (found-- == allocations.begin()) return false;
    static unsigned turn;
    recent[turn++ % std::size(recent)] = {found->first, found->first + found->second};
    return start + bytes <= found->first + found->second;
}

void begin_block(size_t shared_bytes) {
    shared_size = shared_bytes;
    std::memset(shared, 0xff, shared_bytes);
    set_in_flight(0, shared_bytes, false);
    pass_barrier();
}

void pass_barrier() { interval++; }

char *touch_shared(size_t offset, size_t bytes, bool writes, unsigned thread) {
    if (offset + bytes > shared_size) fault("touches byte %zu of shared memory, which has %zu", offset + bytes - 1, shared_size);
    for (size_t at = offset; at < offset + bytes; at++) {
        Shadow &shadow = shadows[at];
        if (shadow.is_in_flight) fault("touches byte %zu of shared memory before the copy to it is waited for", at);
        const bool has_other_reader = shadow.read_in == interval && shadow.reader != thread;
        if ((shadow.written_in == interval && shadow.writer != thread) || (writes && has_other_reader)) {
            fault("races for byte %zu of shared memory: a barrier is missing", at);
        }
        if (writes) shadow.written_in = interval, shadow.writer = thread;
        else shadow.read_in = interval, shadow.reader = has_other_reader ? TEAM : thread;
    }
    return shared + offset;
}

void set_in_flight(size_t offset, size_t bytes, bool is_in_flight) {
    for (size_t at = offset; at < offset + bytes; at++) shadows[at].is_in_flight = is_in_flight;
}

}  // namespace sim

extern "C" {

#define HOOKS(bytes) \
    void __tsan_read##bytes(void *address) { sim::touch(address, bytes, false); } \
    void __tsan_write##bytes(void *address) { sim::touch(address, bytes, true); }
HOOKS(1) HOOKS(2) HOOKS(4) HOOKS(8) HOOKS(16)

void __tsan_init() {}
void __tsan_read_range(void *address, size_t bytes) { sim::touch(address, bytes, false); }
void __tsan_write_range(void *address, size_t bytes) { sim::touch(address, bytes, true); }
void __ubsan_handle_type_mismatch_v1(void *, void *address) { sim::fault("makes a misaligned access at %p", address); }
void __ubsan_handle_out_of_bounds(void *, long index) { sim::fault("indexes a local array with %ld, which is outside it", index); }
}
