// What the parts of the simulated driver share. One kernel runs at a time, under the driver's lock.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <string>

#include "kernel.h"

namespace sim {

constexpr size_t DEVICE_BYTES = size_t{8} << 30;
constexpr size_t MAX_SHARED_BYTES = 227 << 10;
constexpr unsigned MAX_THREADS = 1024, WARP = 32;
// Stands for all threads of a warp or a warpgroup, where they touch memory together.
constexpr unsigned TEAM = MAX_THREADS;
// Stands for any thread whose access is atomic or volatile. Such accesses do not race with each other.
constexpr unsigned ATOMIC = TEAM + 1;

// block.cpp

// Runs a grid, and gives what went wrong, if anything.
std::string run_grid(const Kernel &kernel, const unsigned long long *parameters, Dim grid, Dim block, size_t shared_bytes);
// The running thread's number in its block.
unsigned thread_number();
// What a thread shows the rest of its warp.
using Offer = std::array<uint32_t, 6>;
// Waits for the whole warp at `site`, and gives each thread's offer. They last until the thread next waits.
const std::array<Offer, WARP> &gather(const void *site, const Offer &own);
// The first lets other threads run, until one of them calls the second.
void await_wakening();
void wake_all();
bool is_on_own_stack(const void *address);
// Ends the launch. It skips destructors, so what its callers hold is leaked.
[[noreturn, gnu::format(printf, 1, 2)]] void fault(const char *format, ...);

// memory.cpp

// `nullptr` if the device is full.
char *allocate(size_t bytes);
bool release(char *start);
size_t bytes_in_use();
// Whether the bytes lie within one allocation.
bool is_on_device(const void *start, size_t bytes);
// Checks a kernel's access to the device's memory.
void touch_device(const void *start, size_t bytes, bool writes, unsigned thread);
void begin_launch();
void begin_block(size_t shared_bytes);
void pass_barrier();
// Checks an access to shared memory, and gives its address.
char *touch_shared(size_t offset, size_t bytes, bool writes, unsigned thread);
// Says whether a copy to shared memory is under way.
void set_in_flight(size_t offset, size_t bytes, bool is_under_way);

// ptx.cpp

// Forgets the running thread's unfinished instructions.
void begin_thread();

}  // namespace sim
