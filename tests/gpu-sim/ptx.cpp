// Interprets the inline PTX of kernels, by the PTX manual. What the manual lets finish late finishes as late as it may.
#include <array>
#include <bit>
#include <cstring>
#include <deque>
#include <functional>
#include <vector>

#include "machine.h"

namespace sim {
namespace {

struct Instruction;

// An instruction with the values of its operands.
struct Call {
    const Instruction &instruction;
    const Operand *operands;

    // `position` counts the instruction's operands, of which a list in braces is one.
    const Operand &operand(size_t position, size_t element = 0) const;
    uint64_t bits(size_t position, size_t element = 0) const;
    template <class T> T &result(size_t position, size_t element = 0) const { return *static_cast<T *>(operand(position, element).place); }
    size_t length(size_t position) const;
    bool has(const char *modifier) const;
};

struct Instruction {
    std::string opcode;
    void (*run)(const Call &);
    // Each is `%n` as n, or the number n as -1 - n.
    std::vector<std::vector<long>> operands;
};

const Operand &Call::operand(size_t position, size_t element) const { return operands[instruction.operands.at(position).at(element)]; }
size_t Call::length(size_t position) const { return instruction.operands.at(position).size(); }
bool Call::has(const char *modifier) const { return instruction.opcode.find(modifier) != std::string::npos; }

uint64_t Call::bits(size_t position, size_t element) const {
    const long operand = instruction.operands.at(position).at(element);
    return operand < 0 ? -1 - operand : operands[operand].bits;
}

// Work that was started, in the groups that commits make.
struct Queue {
    std::deque<std::vector<std::function<void()>>> groups{1};

    void start(std::function<void()> finish) { groups.back().push_back(std::move(finish)); }
    void commit() { groups.emplace_back(); }
    void wait(size_t left) {
        for (; groups.size() - 1 > left; groups.pop_front()) {
            for (auto &finish : groups.front()) finish();
        }
    }
};

using Matrix = std::array<std::array<float, 16>, 16>;

struct Thread {
    Queue copies, products;
    // A fragment's first register holds the number of its load, which no kernel can make use of.
    std::deque<std::pair<std::string, Matrix>> fragments;
    uint32_t loads = 0;
    bool is_fenced = false;
} threads[MAX_THREADS];

constexpr size_t REMEMBERED_FRAGMENTS = 256;

Thread &current_thread() { return threads[thread_number()]; }

float widen(uint16_t bits, bool is_bf16) {
    return is_bf16 ? std::bit_cast<float>(uint32_t{bits} << 16) : float(std::bit_cast<_Float16>(bits));
}

float half_at(size_t offset, bool is_bf16) { return widen(*reinterpret_cast<uint16_t *>(shared + offset), is_bf16); }

void require_aligned(uint64_t value, size_t unit, const char *what) {
    if (value % unit != 0) fault("makes a misaligned access: %s is %lu, and must be a multiple of %zu", what, value, unit);
}

void convert(const Call &call) {
    if (call.has("cvt.f32.f16")) return void(call.result<float>(0) = widen(call.bits(1), false));
    const uint32_t bits = call.bits(1);
    const float wide = std::bit_cast<float>(bits);
    const uint16_t bf16 = wide != wide ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    call.result<uint16_t>(0) = call.has(".bf16") ? bf16 : std::bit_cast<uint16_t>(_Float16(wide));
}

void copy_ahead(const Call &call) {
    const size_t to = call.bits(0), bytes = call.bits(2), present = call.bits(3);
    if (bytes != 16 && (call.has(".cg") || (bytes != 4 && bytes != 8))) fault("copies %zu bytes with cp.async", bytes);
    require_aligned(to, bytes, "the destination of cp.async");
    std::array<char, 16> data{};
    if (const char *from = reinterpret_cast<char *>(call.bits(1)); present > 0) {
        require_aligned(call.bits(1), bytes, "the source of cp.async");
        if (!is_on_device(from, present)) fault("reads %zu bytes outside every allocation", present);
        std::memcpy(data.data(), from, present);
    }
    touch_shared(to, bytes, true, thread_number());
    set_in_flight(to, bytes, true);
    current_thread().copies.start([=] {
        set_in_flight(to, bytes, false);
        std::memcpy(touch_shared(to, bytes, true, thread_number()), data.data(), bytes);
    });
}

// Each row or column must start on a multiple of the bytes of a thread's part of the fragment.
void check_tile(size_t start, size_t stride_bytes, size_t registers) {
    require_aligned(start, 4 * registers, "the address of a wmma tile");
    require_aligned(stride_bytes, 4 * registers, "the stride of a wmma tile");
}

void load_fragment(const Call &call) {
    const size_t start = call.bits(1), stride = 2 * call.bits(2);
    const bool is_bf16 = call.has(".bf16"), is_row_major = call.has(".row");
    if (call.length(0) != (is_bf16 ? 4u : 8u)) fault("loads a fragment into %zu registers", call.length(0));
    check_tile(start, stride, call.length(0));
    Matrix matrix;
    for (size_t major = 0; major < 16; major++) {
        if (major == thread_number() % WARP) touch_shared(start + major * stride, 32, false, TEAM);
        for (size_t minor = 0; minor < 16; minor++) {
            (is_row_major ? matrix[major][minor] : matrix[minor][major]) = half_at((start + major * stride + 2 * minor) % MAX_SHARED_BYTES, is_bf16);
        }
    }
    current_thread().fragments.emplace_front(std::string(call.has("load.a") ? "a" : "b") + (is_row_major ? ".row" : ".col"), matrix);
    if (current_thread().fragments.size() > REMEMBERED_FRAGMENTS) current_thread().fragments.pop_back();
    call.result<uint32_t>(0) = ++current_thread().loads;
}

// Which element of a 16 x 16 accumulator a register holds. The manual does not say, so any mapping will do.
std::pair<size_t, size_t> element_of(size_t number) { return {thread_number() % 16, number * 2 + thread_number() % WARP / 16}; }

void multiply_fragments(const Call &call) {
    const auto &a = current_thread().fragments.at(current_thread().loads - uint32_t(call.bits(1))), &b = current_thread().fragments.at(current_thread().loads - uint32_t(call.bits(2)));
    if (a.first[0] != 'a' || b.first[0] != 'b' || !call.has((a.first.substr(1) + b.first.substr(1)).c_str())) {
        fault("multiplies fragments that were loaded as %s and %s", a.first.c_str(), b.first.c_str());
    }
    for (size_t number = 0; number < 8; number++) {
        const auto [row, column] = element_of(number);
        float sum = call.result<float>(3, number);
        for (size_t k = 0; k < 16; k++) sum += a.second[row][k] * b.second[k][column];
        call.result<float>(0, number) = sum;
    }
}

void store_fragment(const Call &call) {
    const size_t start = call.bits(0), stride = 4 * call.bits(2);
    check_tile(start, stride, 8);
    for (size_t number = 0; number < 8; number++) {
        const auto [row, column] = element_of(number);
        const uint32_t bits = call.bits(1, number);
        std::memcpy(touch_shared(start + (call.has(".row") ? row * stride + 4 * column : column * stride + 4 * row), 4, true, thread_number()), &bits, 4);
    }
}

// Where a descriptor with the 128-byte swizzle has the element at `outer`, a row of A or a column of B, and depth `k`.
size_t described(uint64_t descriptor, bool is_transposed, size_t outer, size_t k) {
    const size_t start = (descriptor & 0x3fff) << 4, leading = (descriptor >> 16 & 0x3fff) << 4, stride = (descriptor >> 32 & 0x3fff) << 4;
    const size_t plain = is_transposed ? start + outer / 64 * leading + outer % 64 * 2 + k / 8 * stride + k % 8 * 128
                                       : start + outer / 8 * stride + outer % 8 * 128 + 2 * k;
    return (plain ^ (plain >> 3 & 0x70)) % MAX_SHARED_BYTES;
}

void multiply_in_warpgroup(const Call &call) {
    const size_t columns = std::atoi(std::strstr(call.instruction.opcode.c_str(), "m64n") + 4), thread = thread_number() % 128;
    const uint64_t a = call.bits(1), b = call.bits(2);
    const bool is_bf16 = call.has(".bf16"), transposes_a = call.bits(6), transposes_b = call.bits(7);
    if (call.length(0) != columns / 2 || a >> 62 != 1 || b >> 62 != 1) fault("gives wgmma operands that are not simulated");
    if (!current_thread().is_fenced) fault("starts wgmma without wgmma.fence");
    for (uint64_t descriptor : {a, b}) require_aligned((descriptor & 0x3fff) >> 3 << 7, 1024, "the first row of a swizzled tile");
    const auto touch = [=] {
        for (size_t outer = thread; outer < 64 + columns; outer += 128) {
            for (size_t k = 0; k < 16; k++) {
                touch_shared(outer < 64 ? described(a, transposes_a, outer, k) : described(b, transposes_b, outer - 64, k), 2, false, TEAM);
            }
        }
    };
    touch();
    std::vector<float *> results;
    for (size_t number = 0; number < columns / 2; number++) results.push_back(&call.result<float>(0, number));
    current_thread().products.start([=] {
        touch();
        for (size_t number = 0; number < results.size(); number++) {
            const size_t row = thread / 32 * 16 + thread % 32 / 4 + number / 2 % 2 * 8, column = number / 4 * 8 + thread % 4 * 2 + number % 2;
            for (size_t k = 0; k < 16; k++) {
                *results[number] += half_at(described(a, transposes_a, row, k), is_bf16) * half_at(described(b, transposes_b, column, k), is_bf16);
            }
        }
    });
}

// By the start of the opcode.
constexpr std::pair<const char *, void (*)(const Call &)> INSTRUCTIONS[] = {
    {"cvt.", convert},
    {"cp.async.commit_group", [](const Call &) { current_thread().copies.commit(); }},
    {"cp.async.wait_group", [](const Call &call) { current_thread().copies.wait(call.bits(0)); }},
    {"cp.async.c", copy_ahead},
    {"wmma.load.", load_fragment},
    {"wmma.mma.", multiply_fragments},
    {"wmma.store.", store_fragment},
    {"fence.proxy.async", [](const Call &) {}},
    {"wgmma.fence", [](const Call &) { current_thread().is_fenced = true; }},
    {"wgmma.commit_group", [](const Call &) { current_thread().products.commit(); }},
    {"wgmma.wait_group", [](const Call &call) { current_thread().products.wait(call.bits(0)); }},
    {"wgmma.mma_async", multiply_in_warpgroup},
};

Instruction *parse(const char *text) {
    auto *instruction = new Instruction{std::string(text, std::strcspn(text, " ;")), nullptr, {}};
    for (const auto &[start, run] : INSTRUCTIONS) {
        if (!instruction->run && instruction->opcode.starts_with(start)) instruction->run = run;
    }
    bool is_in_list = false;
    for (const char *at = text + instruction->opcode.size(); *at;) {
        if (*at == '%' || std::isdigit(*at)) {
            if (!is_in_list) instruction->operands.emplace_back();
            const bool is_register = *at == '%';
            char *end;
            const long number = std::strtol(at + is_register, &end, 10);
            instruction->operands.back().push_back(is_register ? number : -1 - number);
            at = end;
        } else if (const char mark = *at++; mark == '{' || mark == '}') {
            if ((is_in_list = mark == '{')) instruction->operands.emplace_back();
        }
    }
    return instruction;
}

}  // namespace

void begin_thread() {
    Thread &thread = current_thread();
    for (Queue *queue : {&thread.copies, &thread.products}) queue->groups.resize(1), queue->groups[0].clear();
    thread.fragments.clear();
    thread.is_fenced = false;
}

void execute(void **parsed, const char *text, const Operand *operands) {
    if (!*text) return;
    if (!*parsed) *parsed = parse(text);
    const Instruction &instruction = *static_cast<Instruction *>(*parsed);
    if (!instruction.run) fault("runs %s, which is not simulated", instruction.opcode.c_str());
    instruction.run({instruction, operands});
}

}  // namespace sim
