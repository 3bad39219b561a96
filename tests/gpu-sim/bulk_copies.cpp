// Interprets the copies of the tensor memory accelerator, and the barriers in shared memory that they report to.
//
// The end of a phase counts as a barrier of the whole block when races are looked for. So a race between two threads that no
// phase orders may be missed. A slot that is filled too early, or read too early, is still found, as a copy in flight.
#include <cstring>
#include <map>
#include <utility>

#include "ptx.h"

namespace sim {
namespace {

struct Barrier {
    unsigned expected_arrivals, missing_arrivals, phase = 0;
    long missing_bytes = 0;
    // The copies that report to it, each of which gives its bytes as it lands.
    std::vector<std::function<long()>> copies;
};

// By their offsets in shared memory.
std::map<size_t, Barrier> barriers;

// The real layout of a map's 128 bytes is not documented, so no kernel can rely on this one.
struct TensorMap {
    const char *address;
    uint64_t strides[2];
    uint32_t rank, sizes[3], box[3], element_strides[3], type, swizzle, interleave, fill, is_acquired;
};
constexpr size_t MAP_BYTES = 128;
static_assert(sizeof(TensorMap) <= MAP_BYTES);

Barrier &barrier_at(size_t offset) {
    if (!barriers.contains(offset)) fault("uses a barrier that was never started");
    return barriers[offset];
}

// Gives whether the phase has ended.
bool end_phase_if_due(Barrier &barrier) {
    if (barrier.missing_arrivals > 0 || barrier.missing_bytes != 0) return false;
    barrier.missing_arrivals = barrier.expected_arrivals;
    barrier.phase++;
    pass_barrier();
    wake_all();
    return true;
}

TensorMap &map_in_device(uint64_t address) {
    require_aligned(address, MAP_BYTES, "the address of a tensor map");
    touch_device(reinterpret_cast<void *>(address), MAP_BYTES, false, TEAM);
    return *reinterpret_cast<TensorMap *>(address);
}

// These are the limits of `cuTensorMapEncodeTiled`, for the one kind of map that is simulated.
void check(const TensorMap &map) {
    if (!map.is_acquired) fault("uses a tensor map without fence.proxy.tensormap");
    const bool is_plain = map.element_strides[0] == 1 && map.element_strides[1] == 1 && map.element_strides[2] == 1 && !map.interleave && !map.fill;
    if (map.rank != 2 || map.type != 1 || map.swizzle != 3 || map.box[0] != 64 || map.box[2] != 1 || !is_plain) fault("uses a tensor map that is not simulated");
    if (map.box[1] == 0 || map.box[1] > 256 || !map.sizes[0] || !map.sizes[1] || !map.sizes[2]) fault("uses a tensor map with a bad size");
    require_aligned(reinterpret_cast<uintptr_t>(map.address), 16, "the address in a tensor map");
    for (uint64_t stride : map.strides) require_aligned(stride, 16, "a stride in a tensor map");
}

}  // namespace

void start_barrier(const Call &call) {
    require_aligned(call.bits(0), 8, "the address of a barrier");
    touch_shared(call.bits(0), 8, true, thread_number());
    const unsigned arrivals = call.bits(1);
    barriers[call.bits(0)] = {arrivals, arrivals, 0, 0, {}};
}

void arrive(const Call &call) {
    Barrier &barrier = barrier_at(call.bits(0));
    if (barrier.missing_arrivals == 0) fault("arrives at a barrier more often than it expects");
    if (call.has(".expect_tx")) barrier.missing_bytes += uint32_t(call.bits(1));
    barrier.missing_arrivals--;
    end_phase_if_due(barrier);
}

void await_phase(const Call &call) {
    for (Barrier &barrier = barrier_at(call.bits(0)); barrier.phase % 2 == uint32_t(call.bits(1));) {
        for (auto &land : std::exchange(barrier.copies, {})) barrier.missing_bytes -= land();
        if (!end_phase_if_due(barrier)) await_wakening();
    }
    // The statement's one result says that the phase has ended.
    *static_cast<uint32_t *>(call.operands[0].place) = 1;
}

void set_in_map(const Call &call) {
    require_aligned(call.bits(0), MAP_BYTES, "the address of a tensor map");
    TensorMap &map = *reinterpret_cast<TensorMap *>(touch_shared(call.bits(0), MAP_BYTES, true, thread_number()));
    const uint64_t first = call.bits(1);
    if (call.has(".global_address")) map.address = reinterpret_cast<const char *>(first);
    else if (call.has(".rank")) map.rank = first;
    else if (call.has(".elemtype")) map.type = first;
    else if (call.has(".swizzle_mode")) map.swizzle = first;
    else if (call.has(".interleave_layout")) map.interleave = first;
    else if (call.has(".fill_mode")) map.fill = first;
    else if (call.has(".global_stride")) map.strides[first] = call.bits(2);
    else if (call.has(".global_dim")) map.sizes[first] = call.bits(2);
    else if (call.has(".box_dim")) map.box[first] = call.bits(2);
    else map.element_strides[first] = call.bits(2);
}

void publish_map(const Call &call) {
    void *to = reinterpret_cast<void *>(call.bits(0));
    touch_device(to, MAP_BYTES, true, TEAM);
    std::memcpy(to, shared + call.bits(1), MAP_BYTES);
    gather(&call.instruction, {});
}

void acquire_map(const Call &call) { map_in_device(call.bits(0)).is_acquired = true; }

void fetch_tile(const Call &call) {
    const TensorMap map = map_in_device(call.bits(1));
    check(map);
    const size_t to = call.bits(0), bytes = 128 * map.box[1];
    const int32_t column = call.bits(2, 0), row = call.bits(2, 1), matrix = call.bits(2, 2);
    require_aligned(to, 1024, "the destination of a swizzled copy");
    touch_shared(to, bytes, true, thread_number());
    set_in_flight(to, bytes, true);
    barrier_at(call.bits(3)).copies.push_back([=] {
        set_in_flight(to, bytes, false);
        for (size_t at = 0; at < bytes; at += 2) {
            const uint32_t x = column + at % 128 / 2, y = row + at / 128;
            uint16_t element = 0;
            if (x < map.sizes[0] && y < map.sizes[1] && uint32_t(matrix) < map.sizes[2]) {
                const char *from = map.address + matrix * map.strides[1] + y * map.strides[0] + 2 * x;
                touch_device(from, 2, false, TEAM);
                std::memcpy(&element, from, 2);
            }
            std::memcpy(shared + to + (at ^ (at >> 3 & 0x70)), &element, 2);
        }
        return long(bytes);
    });
    wake_all();
}

}  // namespace sim
