// Runs one segment of a phase of the plan on any device, as `runtime/src/walker/` does.

// The start of each buffer, by its storage and then by its number.
typedef char **Buffers[STORAGES];

// The memory of one run of a segment.
typedef struct {
    // Which slots outlive the run. NULL if none do.
    const bool *is_kept;
    // Holds the slots that outlive the run.
    char *kept;
    // Holds the other slots, and then the threads' scratch.
    char *temporary;
} Arenas;

static bool is_kept(const Arenas *arenas, int slot) { return arenas->is_kept && arenas->is_kept[slot]; }

// The room that `bytes` take in an arena.
static int64_t aligned(int64_t bytes) {
    if (bytes == NONE) return NONE;
    return bytes <= 0 ? 0 : round_up(bytes, SLOT_ALIGNMENT);
}

static int too_large(void) {
    return fail(SYSTEM, "with these sizes, a temporary array or a number of tasks is larger than any memory");
}

// The most scratch that any launch of the segment needs. NONE if that overflows, or if a number of tasks does.
static int64_t scratch_of(const Phase *phase, const Segment *segment, const int64_t *sizes) {
    int64_t most = 0;
    for (int position = segment->start; position < segment->end; position++) {
        const Kernel *kernel = &kernels[phase->launches.at[position].kernel];
        const int64_t tasks = formula(kernel->tasks, sizes);
        const int64_t bytes = scratch_total(scratch_stride(formula(kernel->scratch, sizes)), tasks);
        if (bytes == NONE || tasks == NONE) return NONE;
        if (bytes > most) most = bytes;
    }
    return most;
}

static int allocate_arenas(Call *call, const Phase *phase, const Segment *segment, const int64_t *sizes, Arenas *arenas) {
    int64_t kept_bytes = 0;
    int64_t temporary_bytes = scratch_of(phase, segment, sizes);
    for (int slot = segment->first_slot; slot < segment->end_slot; slot++) {
        int64_t *total = is_kept(arenas, slot) ? &kept_bytes : &temporary_bytes;
        *total = sum(*total, aligned(formula(phase->slots.at[slot], sizes)));
    }
    if (kept_bytes == NONE || temporary_bytes == NONE) return too_large();
    if (kept_bytes > 0) TRY(allocate(call, kept_bytes, false, &arenas->kept));
    // A run that keeps slots is not repeated, so its temporary memory is not worth reusing.
    const bool is_reused = !arenas->is_kept;
    if (temporary_bytes > 0) TRY(allocate(call, temporary_bytes, is_reused, &arenas->temporary));
    return OK;
}

// Fills in the address of each slot, and gives that of the scratch.
static char *place_slots(const Phase *phase, const Segment *segment, const int64_t *sizes, const Arenas *arenas,
                         char **slots) {
    uintptr_t next_kept = (uintptr_t)arenas->kept;
    uintptr_t next_temporary = (uintptr_t)arenas->temporary;
    for (int slot = segment->first_slot; slot < segment->end_slot; slot++) {
        uintptr_t *next = is_kept(arenas, slot) ? &next_kept : &next_temporary;
        slots[slot] = (char *)*next;
        *next += aligned(formula(phase->slots.at[slot], sizes));
    }
    return (char *)next_temporary;
}

// One run of a phase. A loop swaps the addresses of slots in `buffers`.
typedef struct {
    Call *call;
    const Phase *phase;
    const int64_t *sizes;
    char ***buffers;
    char *scratch;
    // The steps that each loop has taken.
    int64_t *steps;
    // The one task of each launch that this thread runs, or ALL_TASKS to hand whole launches to the device.
    int64_t task;
} Walk;

#define ALL_TASKS -1

// The address may lie outside the buffer, so it is computed as an integer.
static int find_address(const Walk *walk, const Argument *argument, char **address) {
    int64_t moved = argument->sized_offset < 0 ? 0 : formula(argument->sized_offset, walk->sizes);
    EACH(stride, argument->strides) {
        moved = sum(moved, product(formula(stride->bytes, walk->sizes), walk->steps[stride->of_loop]));
    }
    if (moved == NONE) return fail(SYSTEM, "with these sizes, an index overflows");
    *address = (char *)((uintptr_t)walk->buffers[argument->storage][argument->number] + argument->offset + moved);
    return OK;
}

static int submit(const Walk *walk, const Launch *launch) {
    const Kernel *kernel = &kernels[launch->kernel];
    char *addresses[launch->arguments.count + 1];
    for (int n = 0; n < launch->arguments.count; n++) TRY(find_address(walk, &launch->arguments.at[n], &addresses[n]));
#if CAN_REPEAT_TASKS
    if (walk->task != ALL_TASKS) {
        functions[launch->kernel]((void *const *)addresses, walk->sizes, walk->task, walk->scratch);
        return OK;
    }
#endif
    const SizedLaunch sized = {
        .kernel = launch->kernel,
        .buffers = addresses,
        .buffer_count = launch->arguments.count,
        .sizes = walk->sizes,
        .tasks = formula(kernel->tasks, walk->sizes),
        .scratch = walk->scratch,
        .scratch_stride = scratch_stride(formula(kernel->scratch, walk->sizes)),
    };
    return sized.tasks > 0 ? run_launch(walk->call, &sized) : OK;
}

static void swap_slots(const Walk *walk, const Loop *loop) {
    char **slots = walk->buffers[TEMPORARY];
    EACH(swap, loop->swaps) {
        char *first = slots[swap->first];
        slots[swap->first] = slots[swap->second];
        slots[swap->second] = first;
    }
}

static int submit_range(const Walk *walk, int start, int end, int first_loop);

// Takes the steps of the phase's loop with this `number`, one after another.
static int take_steps(const Walk *walk, int number) {
    const Loop *loop = &walk->phase->loops.at[number];
    const int64_t steps = formula(loop->steps, walk->sizes);
    if (steps == NONE) return too_large();
    for (int64_t step = 0; step < steps; step++) {
        if (loop->running >= 0 && (step + 1) % STEPS_BETWEEN_LOOKS == 0) {
            char is_running;
            TRY(read_bytes(walk->call, &is_running, walk->buffers[TEMPORARY][loop->running], sizeof is_running));
            if (!is_running) break;
        }
        walk->steps[number] = step;
        TRY(submit_range(walk, loop->start, loop->end, number + 1));
        swap_slots(walk, loop);
    }
    return OK;
}

#if CAN_REPEAT_TASKS
typedef struct { const Walk *walk; int number; } Repetition;

// Has the type of a kernel, so that the team can run it. It takes one task through all steps of a `Repetition`.
static void repeat_task(void *const *opaque, const int64_t *sizes, int64_t task, char *scratch) {
    const Repetition *repetition = (const Repetition *)opaque;
    const Walk *shared = repetition->walk;
    char *slots[shared->phase->slots.count + 1];
    int64_t steps[shared->phase->loops.count];
    Buffers buffers;
    memcpy(slots, shared->buffers[TEMPORARY], shared->phase->slots.count * sizeof(char *));
    memcpy(steps, shared->steps, sizeof steps);
    memcpy(buffers, shared->buffers, sizeof buffers);
    buffers[TEMPORARY] = slots;
    // This cannot fail, since each offset lies within an array that exists.
    take_steps(&(Walk){shared->call, shared->phase, sizes, buffers, scratch, steps, task}, repetition->number);
}

// Like `take_steps`, for a loop with independent tasks.
static int repeat_tasks(const Walk *walk, int number) {
    const Loop *loop = &walk->phase->loops.at[number];
    const int64_t steps = formula(loop->steps, walk->sizes);
    if (steps == NONE) return too_large();
    struct Work work = {.function = repeat_task, .sizes = walk->sizes, .scratch = walk->scratch};
    for (int position = loop->start; position < loop->end; position++) {
        const Kernel *kernel = &kernels[walk->phase->launches.at[position].kernel];
        const size_t scratch_bytes = scratch_stride(formula(kernel->scratch, walk->sizes));
        if (scratch_bytes > work.scratch_bytes) work.scratch_bytes = scratch_bytes;
        work.tasks = formula(kernel->tasks, walk->sizes);
    }
    const Repetition repetition = {walk, number};
    work.buffers = (void *const *)&repetition;
    if (work.tasks > 0) run_in_parallel(work);
    if (steps % 2 == 1) swap_slots(walk, loop);
    return OK;
}
#endif

static int run_loop(const Walk *walk, int number) {
#if CAN_REPEAT_TASKS
    if (walk->phase->loops.at[number].has_independent_tasks) return repeat_tasks(walk, number);
#endif
    return take_steps(walk, number);
}

// Submits the launches from `start` up to `end`. No loop among them comes before the phase's loop `first_loop`.
static int submit_range(const Walk *walk, int start, int end, int first_loop) {
    const Phase *phase = walk->phase;
    int number = first_loop;
    for (int position = start; position < end;) {
        while (number < phase->loops.count && phase->loops.at[number].start < position) number++;
        if (number < phase->loops.count && phase->loops.at[number].start == position) {
            TRY(run_loop(walk, number));
            position = phase->loops.at[number].end;
        } else {
            TRY(submit(walk, &phase->launches.at[position++]));
        }
    }
    return OK;
}

// Decodes what a launch says of its indices, as `abi/src/plan/assertion.rs` does.
static int check_assertion(const Walk *walk, const Launch *launch) {
    const Assertion *assertion = &launch->assertion;
    char *address;
    TRY(find_address(walk, &launch->arguments.at[assertion->argument], &address));
    if (!assertion->has_code) {
        char has_failed;
        TRY(read_bytes(walk->call, &has_failed, address, sizeof has_failed));
        return has_failed ? fail(INVALID, "%s", assertion->failures.at[0]) : OK;
    }
    int64_t code;
    TRY(read_bytes(walk->call, &code, address, sizeof code));
    if (code == INT64_MIN) return OK;
    const int count = assertion->failures.count;
    const long long value = quotient(code, count);
    const char *ending = llabs(value) == INT64_MAX / count - 1 ? " or beyond" : "";
    return fail(INVALID, "%s %lld%s", assertion->failures.at[modulo(code, count)], value, ending);
}

// Launches are safe to run after an assertion has failed, so a GPU is made to wait only after all of these.
static int submit_and_check(const Walk *walk, int start, int end) {
    TRY(submit_range(walk, start, end, 0));
    for (int position = start; position < end; position++) {
        const Launch *launch = &walk->phase->launches.at[position];
        if (launch->assertion.failures.count > 0) TRY(check_assertion(walk, launch));
    }
    return OK;
}

// Fills in the addresses of the segment's slots in `buffers`, and adds any size that it measures to `sizes`. The caller
// releases the arenas that are not NULL.
static int run_segment(Call *call, const Phase *phase, const Segment *segment, int64_t *sizes, Buffers buffers,
                       Arenas *arenas) {
    TRY(allocate_arenas(call, phase, segment, sizes, arenas));
    char *scratch = place_slots(phase, segment, sizes, arenas, buffers[phase->slot_storage]);
    int64_t steps[phase->loops.count + 1];
    const Walk walk = {call, phase, sizes, buffers, scratch, steps, ALL_TASKS};
    int overwrite = least(phase->first_overwrite, segment->end);
    if (overwrite < segment->start) overwrite = segment->start;
    TRY(submit_and_check(&walk, segment->start, overwrite));
    TRY(submit_and_check(&walk, overwrite, segment->end));
    if (segment->size < 0) return OK;

    char *address;
    int64_t value;
    TRY(find_address(&walk, &phase->launches.at[segment->end - 1].arguments.at[segment->argument], &address));
    TRY(read_bytes(call, &value, address, sizeof value));
    return solve_measured(sizes, segment->size, value);
}
