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

enum class State { AtShuffle, AtBarrier, Done };

struct Fiber {
    char *stack;
    jmp_buf context;
    // Its context is in the middle of a launch that failed, or was never made.
    bool needs_start = true;
    State state;
    // The line of its barrier, or the distance of its shuffle.
    int detail;
    unsigned long long offered, received;
} fibers[MAX_THREADS];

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

// Runs a warp through its shuffles, to a barrier or its end. Gives what is wrong, if anything.
const char *run_warp(unsigned first, unsigned count) {
    for (const std::span<Fiber> warp(&fibers[first], count);;) {
        for (unsigned lane = 0; lane < count; lane++) {
            resume(first + lane);
            if (*complaint) return complaint;
        }
        if (std::ranges::none_of(warp, [](Fiber &fiber) { return fiber.state == State::AtShuffle; })) return nullptr;
        if (!agree(warp)) return "only some threads of a warp reach a shuffle";
        for (unsigned lane = 0; lane < count; lane++) {
            if ((lane ^ warp[0].detail) >= count) return "a shuffle reads a thread that does not exist";
            warp[lane].received = warp[lane ^ warp[0].detail].offered;
        }
    }
}

const char *run_block(unsigned threads) {
    for (;; pass_barrier()) {
        for (unsigned first = 0; first < threads; first += kernel->warp) {
            if (const char *wrong = run_warp(first, std::min(kernel->warp, threads - first))) return wrong;
        }
        const std::span<Fiber> all(fibers, threads);
        if (std::ranges::all_of(all, [](Fiber &fiber) { return fiber.state == State::Done; })) return nullptr;
        if (!agree(all)) return "only some threads of a block reach a barrier";
    }
}

}  // namespace

std::string run_grid(const Kernel &launched, const unsigned long long *words, Dim grid, Dim block, size_t shared_bytes) {
    kernel = &launched, parameters = words, block_size = block, *complaint = 0;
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

void fault(const char *format, ...) {
    const int length = std::snprintf(complaint, sizeof complaint, "thread %u ", current);
    va_list arguments;
    va_start(arguments, format);
    std::vsnprintf(complaint + length, sizeof complaint - length, format, arguments);
    va_end(arguments);
    _longjmp(scheduler, 1);
}

}  // namespace sim
