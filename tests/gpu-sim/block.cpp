// Runs a block's threads as fibers: each in turn, until it ends or must wait for others.
#include <setjmp.h>
#include <sys/mman.h>
#include <ucontext.h>

#include <algorithm>
#include <cstdarg>
#include <cstdio>
#include <span>

#include "machine.h"

namespace sim {
namespace {

// A GPU gives each thread up to 512 KiB.
constexpr size_t STACK_BYTES = 640 << 10;

enum class State { Ready, AtShuffle, AtGather, AtBarrier, AtPhase, Done };

struct Fiber {
    char *stack;
    jmp_buf context;
    // Its context is in the middle of a launch that failed, or was never made.
    bool needs_start = true;
    State state;
    // The line of its barrier, the distance of its shuffle, or the site of its gather.
    intptr_t detail;
    unsigned long long offered, received;
    Offer offer;
} fibers[MAX_THREADS];

// The offers of the running warp's latest gather.
std::array<Offer, WARP> gathered;

jmp_buf scheduler;
unsigned current;
const Kernel *kernel;
const unsigned long long *parameters;
Dim block_size, block_position;
char complaint[400];

void wait(State state) {
    fibers[current].state = state;
    if (!_setjmp(fibers[current].context)) _longjmp(scheduler, 1);
}

void fiber_main() {
    for (;;) {
        unsigned long long arguments[4096 / 8];
        std::copy_n(parameters, kernel->parameter_count, arguments);
        begin_thread();
        kernel->call(arguments);
        wait(State::Done);
    }
}

// `swapcontext` makes a system call, so only a fiber's start goes through a `ucontext_t`.
void resume(unsigned number) {
    current = number;
    if (_setjmp(scheduler)) return;
    Fiber &fiber = fibers[current];
    if (!fiber.needs_start) _longjmp(fiber.context, 1);
    fiber.needs_start = false;
    if (!fiber.stack) {
        fiber.stack = static_cast<char *>(mmap(nullptr, STACK_BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
    }
    ucontext_t start;
    getcontext(&start);
    start.uc_stack = {fiber.stack, 0, STACK_BYTES};
    makecontext(&start, fiber_main, 0);
    setcontext(&start);
}

bool agree(std::span<Fiber> threads) {
    return std::ranges::all_of(threads, [&](Fiber &fiber) { return fiber.state == threads[0].state && fiber.detail == threads[0].detail; });
}

// Lets a warp go on, whose threads all wait for each other. Gives what is wrong, if anything.
const char *exchange(std::span<Fiber> warp) {
    if (!agree(warp)) return "only some threads of a warp reach a shuffle or a matrix instruction";
    if (warp[0].state == State::AtGather) {
        if (warp.size() != WARP) return "a matrix instruction needs a whole warp";
        std::ranges::transform(warp, gathered.begin(), &Fiber::offer);
    } else {
        for (size_t lane = 0; lane < warp.size(); lane++) {
            const size_t other = lane ^ warp[0].detail;
            if (other >= warp.size()) return "a shuffle reads a thread that does not exist";
            warp[lane].received = warp[other].offered;
        }
    }
    for (Fiber &fiber : warp) fiber.state = State::Ready;
    return nullptr;
}

// Runs a warp through its shuffles and gathers, as far as it gets without other warps. Gives what is wrong, if anything.
const char *run_warp(unsigned first, unsigned count) {
    const auto awaits_warp = [](Fiber &fiber) { return fiber.state == State::AtShuffle || fiber.state == State::AtGather; };
    const auto awaits_phase = [](Fiber &fiber) { return fiber.state == State::AtPhase; };
    for (const std::span<Fiber> warp(&fibers[first], count);;) {
        for (unsigned lane = 0; lane < count; lane++) {
            if (warp[lane].state == State::Ready) resume(first + lane);
            if (*complaint) return complaint;
        }
        if (std::ranges::any_of(warp, [](Fiber &fiber) { return fiber.state == State::Ready; })) continue;
        if (std::ranges::none_of(warp, awaits_warp) || std::ranges::any_of(warp, awaits_phase)) return nullptr;
        if (const char *wrong = exchange(warp)) return wrong;
    }
}

const char *run_block(unsigned threads) {
    const std::span<Fiber> all(fibers, threads);
    for (Fiber &fiber : all) fiber.state = State::Ready;
    for (;;) {
        for (unsigned first = 0; first < threads; first += kernel->warp) {
            if (const char *wrong = run_warp(first, std::min(kernel->warp, threads - first))) return wrong;
        }
        if (std::ranges::any_of(all, [](Fiber &fiber) { return fiber.state == State::Ready; })) continue;
        if (std::ranges::all_of(all, [](Fiber &fiber) { return fiber.state == State::Done; })) return nullptr;
        if (std::ranges::any_of(all, [](Fiber &fiber) { return fiber.state == State::AtPhase; })) return "a thread waits for a phase that never ends";
        if (!agree(all)) return "only some threads of a block reach a barrier";
        pass_barrier();
        for (Fiber &fiber : all) fiber.state = State::Ready;
    }
}

}  // namespace

std::string run_grid(const Kernel &launched, const unsigned long long *words, Dim grid, Dim block, size_t shared_bytes) {
    kernel = &launched, parameters = words, block_size = block, *complaint = 0;
    begin_launch();
    // Last first, so that nothing can come to rely on their order.
    for (uint64_t left = uint64_t{grid.x} * grid.y * grid.z; left-- > 0;) {
        block_position = {unsigned(left % grid.x), unsigned(left / grid.x % grid.y), unsigned(left / grid.x / grid.y)};
        begin_block(shared_bytes);
        if (const char *wrong = run_block(block.x * block.y * block.z)) {
            for (Fiber &fiber : fibers) fiber.needs_start = true;
            return "in block " + std::to_string(left) + ", " + wrong;
        }
    }
    return "";
}

Dim thread_index() { return {current % block_size.x, current / block_size.x % block_size.y, current / block_size.x / block_size.y}; }
Dim block_index() { return block_position; }
unsigned thread_number() { return current; }

bool is_on_own_stack(const void *address) {
    return reinterpret_cast<uintptr_t>(address) - reinterpret_cast<uintptr_t>(fibers[current].stack) < STACK_BYTES;
}

void barrier(int line) {
    fibers[current].detail = line;
    wait(State::AtBarrier);
}

unsigned long long shuffle(unsigned long long bits, int distance) {
    fibers[current].offered = bits, fibers[current].detail = distance;
    wait(State::AtShuffle);
    return fibers[current].received;
}

const std::array<Offer, WARP> &gather(const void *site, const Offer &own) {
    fibers[current].offer = own, fibers[current].detail = reinterpret_cast<intptr_t>(site);
    wait(State::AtGather);
    return gathered;
}

void await_wakening() { wait(State::AtPhase); }

void wake_all() {
    for (Fiber &fiber : std::span(fibers, block_size.x * block_size.y * block_size.z)) {
        if (fiber.state == State::AtPhase) fiber.state = State::Ready;
    }
}

void synchronize_warp() { gather(nullptr, {}); }

void fault(const char *format, ...) {
    const int length = std::snprintf(complaint, sizeof complaint, "thread %u ", current);
    va_list arguments;
    va_start(arguments, format);
    std::vsnprintf(complaint + length, sizeof complaint - length, format, arguments);
    va_end(arguments);
    _longjmp(scheduler, 1);
}

}  // namespace sim
