// Parses the inline PTX of kernels, and interprets it by the PTX manual.
#include "ptx.h"

#include <bit>
#include <cmath>
#include <cstring>

namespace sim {

const Operand &Call::operand(size_t position, size_t element) const { return operands[instruction.operands.at(position).at(element)]; }
size_t Call::length(size_t position) const { return instruction.operands.at(position).size(); }
bool Call::has(const char *modifier) const { return instruction.opcode.find(modifier) != std::string::npos; }

uint64_t Call::bits(size_t position, size_t element) const {
    const long operand = instruction.operands.at(position).at(element);
    return operand < 0 ? -1 - operand : operands[operand].bits;
}

Thread &current_thread() {
    static Thread threads[MAX_THREADS];
    return threads[thread_number()];
}

float widen(uint16_t bits, bool is_bf16) {
    return is_bf16 ? std::bit_cast<float>(uint32_t{bits} << 16) : float(std::bit_cast<_Float16>(bits));
}

void require_aligned(uint64_t value, size_t unit, const char *what) {
    if (value % unit != 0) fault("makes a misaligned access: %s is %lu, and must be a multiple of %zu", what, value, unit);
}

namespace {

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
        touch_device(from, present, false, thread_number());
        std::memcpy(data.data(), from, present);
    }
    touch_shared(to, bytes, true, thread_number());
    set_in_flight(to, bytes, true);
    current_thread().copies.start([=] {
        set_in_flight(to, bytes, false);
        std::memcpy(touch_shared(to, bytes, true, thread_number()), data.data(), bytes);
    });
}

float float_operand(const Call &call, size_t position) { return std::bit_cast<float>(uint32_t(call.bits(position))); }

void max_or_nan(const Call &call) {
    const float a = float_operand(call, 1), b = float_operand(call, 2);
    call.result<float>(0) = std::isunordered(a, b) ? NAN : std::max(a, b);
}

void round_to_tf32(const Call &call) {
    const uint32_t bits = call.bits(1);
    const float wide = std::bit_cast<float>(bits);
    call.result<uint32_t>(0) = wide != wide ? 0x7fffe000 : (bits + 0x1000) & 0xffffe000;
}

// No thread of a warp goes on before all of them have waited.
void await_products(const Call &call) {
    current_thread().products.wait(call.bits(0));
    synchronize_warp();
}

// By the start of the opcode.
constexpr std::pair<const char *, void (*)(const Call &)> INSTRUCTIONS[] = {
    {"cvt.rna.tf32.f32", round_to_tf32},
    {"cvt.", convert},
    {"ex2.approx.ftz.f32", [](const Call &call) { call.result<float>(0) = std::exp2(float_operand(call, 1)); }},
    {"max.NaN.f32", max_or_nan},
    {"mov.b32", [](const Call &call) { call.result<uint32_t>(0) = call.bits(1, 0) | call.bits(1, 1) << 16; }},
    {"cp.async.commit_group", [](const Call &) { current_thread().copies.commit(); }},
    {"cp.async.wait_group", [](const Call &call) { current_thread().copies.wait(call.bits(0)); }},
    {"cp.async.c", copy_ahead},
    {"ldmatrix.sync.aligned.m8n8.", load_matrices},
    {"mma.sync.aligned.", multiply_in_warp},
    {"mbarrier.init.", start_barrier},
    {"mbarrier.arrive.", arrive},
    {"mbarrier.try_wait.parity.", await_phase},
    {"tensormap.replace.tile.", set_in_map},
    {"tensormap.cp_fenceproxy.", publish_map},
    {"fence.proxy.tensormap::generic.acquire", acquire_map},
    {"cp.async.bulk.tensor.3d.", fetch_tile},
    // No kernel has a bulk copy that belongs to a group.
    {"cp.async.bulk.commit_group", [](const Call &) {}},
    {"cp.async.bulk.wait_group.", [](const Call &) {}},
    {"fence.proxy.async", [](const Call &) {}},
    {"wgmma.fence", [](const Call &) { current_thread().is_fenced = true; }},
    {"wgmma.commit_group", [](const Call &) { current_thread().products.commit(); }},
    {"wgmma.wait_group", await_products},
    {"wgmma.mma_async", multiply_in_warpgroup},
};

// Of a scope that declares a predicate, only the instruction that sets the predicate is parsed.
Instruction *parse(const char *text) {
    if (*text == '{') text = std::strchr(text, ';') + 2;
    auto *instruction = new Instruction{std::string(text, std::strcspn(text, " ;")), nullptr, {}};
    for (const auto &[start, run] : INSTRUCTIONS) {
        if (!instruction->run && instruction->opcode.starts_with(start)) instruction->run = run;
    }
    bool is_in_list = false;
    for (const char *at = text + instruction->opcode.size(); *at != ';';) {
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
