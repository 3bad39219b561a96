// What the interpreters of single PTX instructions share. What the manual lets finish late finishes as late as it may.
#pragma once

#include <deque>
#include <functional>
#include <vector>

#include "machine.h"

namespace sim {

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

struct Thread {
    Queue copies, products;
    bool is_fenced = false;
};

// ptx.cpp

Thread &current_thread();
float widen(uint16_t bits, bool is_bf16);
void require_aligned(uint64_t value, size_t unit, const char *what);

// tensor_cores.cpp

void load_matrices(const Call &call);
void multiply_in_warp(const Call &call);
void multiply_in_warpgroup(const Call &call);

// bulk_copies.cpp

void start_barrier(const Call &call);
void arrive(const Call &call);
void await_phase(const Call &call);
void set_in_map(const Call &call);
void publish_map(const Call &call);
void acquire_map(const Call &call);
void fetch_tile(const Call &call);

}  // namespace sim
