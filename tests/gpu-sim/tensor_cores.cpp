// Interprets the instructions of tensor cores, with the layouts of fragments that the PTX manual gives.
#include <bit>
#include <cstring>

#include "ptx.h"

namespace sim {
namespace {

enum class Type { F16, Bf16, Tf32, I8, U8 };

// How many elements a register holds.
size_t per_register(Type type) { return type == Type::Tf32 ? 1 : type == Type::I8 || type == Type::U8 ? 4 : 2; }

double element_of(uint32_t word, size_t position, Type type) {
    switch (type) {
    case Type::Tf32: return std::bit_cast<float>(word & 0xffffe000);
    case Type::I8: return int8_t(word >> 8 * position);
    case Type::U8: return uint8_t(word >> 8 * position);
    default: return widen(word >> 16 * position, type == Type::Bf16);
    }
}

// An offer has a thread's four registers of A, and then its two of B. In each half of the depth, four neighbouring threads
// have one register each of a row of A or a column of B.
struct Fragments {
    const std::array<Offer, WARP> &offers;
    Type a_type, b_type;

    size_t depth() const { return 8 * per_register(a_type); }

    double a(size_t row, size_t k) const {
        const size_t word = k / per_register(a_type);
        return element_of(offers[row % 8 * 4 + word % 4][row / 8 + word / 4 * 2], k % per_register(a_type), a_type);
    }

    double b(size_t column, size_t k) const {
        const size_t word = k / per_register(b_type);
        return element_of(offers[column * 4 + word % 4][4 + word / 4], k % per_register(b_type), b_type);
    }
};

std::pair<Type, Type> operand_types(const Call &call) {
    constexpr std::tuple<const char *, Type, Type> SHAPES[] = {
        {"m16n8k16.row.col.f32.f16.f16.f32", Type::F16, Type::F16},
        {"m16n8k16.row.col.f32.bf16.bf16.f32", Type::Bf16, Type::Bf16},
        {"m16n8k8.row.col.f32.tf32.tf32.f32", Type::Tf32, Type::Tf32},
        {"m16n8k32.row.col.s32.s8.s8.s32", Type::I8, Type::I8},
        {"m16n8k32.row.col.s32.s8.u8.s32", Type::I8, Type::U8},
        {"m16n8k32.row.col.s32.u8.s8.s32", Type::U8, Type::I8},
        {"m16n8k32.row.col.s32.u8.u8.s32", Type::U8, Type::U8},
    };
    for (const auto &[shape, a, b] : SHAPES) {
        if (call.instruction.opcode.ends_with(shape)) return {a, b};
    }
    fault("runs %s, which is not simulated", call.instruction.opcode.c_str());
}

uint16_t half_at(size_t offset) { return *reinterpret_cast<uint16_t *>(shared + offset); }

// Where a descriptor with the 128-byte swizzle has the element at `outer`, a row of A or a column of B, and depth `k`.
size_t described(uint64_t descriptor, bool is_transposed, size_t outer, size_t k) {
    const size_t start = (descriptor & 0x3fff) << 4, leading = (descriptor >> 16 & 0x3fff) << 4, stride = (descriptor >> 32 & 0x3fff) << 4;
    const size_t plain = is_transposed ? start + outer / 64 * leading + outer % 64 * 2 + k / 8 * stride + k % 8 * 128
                                       : start + outer / 8 * stride + outer % 8 * 128 + 2 * k;
    return (plain ^ (plain >> 3 & 0x70)) % MAX_SHARED_BYTES;
}

}  // namespace

void load_matrices(const Call &call) {
    const size_t lane = thread_number() % WARP;
    require_aligned(call.bits(1), 16, "the address of a line of ldmatrix");
    touch_shared(call.bits(1), 16, false, TEAM);
    const auto &lines = gather(&call.instruction, {uint32_t(call.bits(1))});
    const bool transposes = call.has(".trans");
    for (size_t matrix = 0; matrix < call.length(0); matrix++) {
        const auto element = [&](size_t row, size_t column) -> uint32_t {
            if (transposes) std::swap(row, column);
            return half_at(lines[8 * matrix + row][0] + 2 * column);
        };
        call.result<uint32_t>(0, matrix) = element(lane / 4, lane % 4 * 2) | element(lane / 4, lane % 4 * 2 + 1) << 16;
    }
}

void multiply_in_warp(const Call &call) {
    Offer own;
    for (size_t number = 0; number < own.size(); number++) own[number] = number < 4 ? call.bits(1, number) : call.bits(2, number - 4);
    const auto [a_type, b_type] = operand_types(call);
    const Fragments fragments{gather(&call.instruction, own), a_type, b_type};
    const size_t lane = thread_number() % WARP;
    for (size_t number = 0; number < 4; number++) {
        double sum = 0;
        for (size_t k = 0; k < fragments.depth(); k++) sum += fragments.a(lane / 4 + number / 2 * 8, k) * fragments.b(lane % 4 * 2 + number % 2, k);
        if (per_register(a_type) == 4) call.result<uint32_t>(0, number) = call.result<uint32_t>(3, number) + int32_t(sum);
        else call.result<float>(0, number) = call.result<float>(3, number) + sum;
    }
}

void multiply_in_warpgroup(const Call &call) {
    const size_t columns = std::atoi(std::strstr(call.instruction.opcode.c_str(), "m64n") + 4), thread = thread_number() % 128;
    // An A in registers has no operand that transposes it.
    const bool holds_a = call.length(1) == 4, is_bf16 = call.has(".bf16");
    const bool transposes_a = !holds_a && call.bits(6), transposes_b = call.bits(holds_a ? 6 : 7);
    const uint64_t b = call.bits(2), a = holds_a ? b : call.bits(1);
    if (call.length(0) != columns / 2 || a >> 62 != 1 || b >> 62 != 1) fault("gives wgmma operands that are not simulated");
    if (!current_thread().is_fenced) fault("starts wgmma without wgmma.fence");
    for (uint64_t descriptor : {a, b}) require_aligned((descriptor & 0x3fff) >> 3 << 7, 1024, "the first row of a swizzled tile");
    const auto touch = [=] {
        for (size_t outer = thread; outer < columns + (holds_a ? 0 : 64); outer += 128) {
            for (size_t k = 0; k < 16; k++) {
                touch_shared(outer < columns ? described(b, transposes_b, outer, k) : described(a, transposes_a, outer - columns, k), 2, false, TEAM);
            }
        }
    };
    touch();

    // These are the thread's two rows of A.
    std::array<std::array<float, 16>, 2> rows;
    if (holds_a) {
        const Offer own = {uint32_t(call.bits(1, 0)), uint32_t(call.bits(1, 1)), uint32_t(call.bits(1, 2)), uint32_t(call.bits(1, 3))};
        const Type type = is_bf16 ? Type::Bf16 : Type::F16;
        const Fragments fragments{gather(&call.instruction, own), type, type};
        for (size_t number = 0; number < 32; number++) rows[number / 16][number % 16] = fragments.a(thread % 32 / 4 + number / 16 * 8, number % 16);
    }
    std::vector<float *> results;
    for (size_t number = 0; number < columns / 2; number++) results.push_back(&call.result<float>(0, number));
    current_thread().products.start([=]() mutable {
        touch();
        for (size_t number = 0; number < 32 && !holds_a; number++) {
            const size_t row = thread / 32 * 16 + thread % 32 / 4 + number / 16 * 8;
            rows[number / 16][number % 16] = widen(half_at(described(a, transposes_a, row, number % 16)), is_bf16);
        }
        for (size_t number = 0; number < results.size(); number++) {
            const size_t column = number / 4 * 8 + thread % 4 * 2 + number % 2;
            for (size_t k = 0; k < 16; k++) *results[number] += rows[number / 2 % 2][k] * widen(half_at(described(b, transposes_b, column, k)), is_bf16);
        }
    });
}

}  // namespace sim
