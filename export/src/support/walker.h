// Runs one phase of the plan on any device, as `runtime/src/walker.rs` does.

// The start of each buffer, by its storage and then by its number.
typedef char **Buffers[STORAGES];

// The memory of one run of a phase.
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

// The most scratch that any launch of the phase needs. NONE if that overflows, or if a number of tasks does.
static int64_t scratch_of(const Phase *phase, const int64_t *sizes) {
    int64_t most = 0;
    EACH(launch, phase->launches) {
        const Kernel *kernel = &kernels[launch->kernel];
        const int64_t tasks = formula(kernel->tasks, sizes);
        const int64_t bytes = scratch_total(scratch_stride(formula(kernel->scratch, sizes)), tasks);
        if (bytes == NONE || tasks == NONE) return NONE;
        if (bytes > most) most = bytes;
    }
    return most;
}

static int allocate_arenas(Call *call, const Phase *phase, const int64_t *sizes, Arenas *arenas) {
    int64_t kept_bytes = 0;
    int64_t temporary_bytes = scratch_of(phase, sizes);
    for (int slot = 0; slot < phase->slots.count; slot++) {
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
static char *place_slots(const Phase *phase, const int64_t *sizes, const Arenas *arenas, char **slots) {
    uintptr_t next_kept = (uintptr_t)arenas->kept;
    uintptr_t next_temporary = (uintptr_t)arenas->temporary;
    for (int slot = 0; slot < phase->slots.count; slot++) {
        uintptr_t *next = is_kept(arenas, slot) ? &next_kept : &next_temporary;
        slots[slot] = (char *)*next;
        *next += aligned(formula(phase->slots.at[slot], sizes));
    }
    return (char *)next_temporary;
}

// The address may lie outside the buffer, so it is computed as an integer.
static int find_address(const Argument *argument, const int64_t *sizes, Buffers buffers, char **address) {
    const int64_t sized_offset = argument->sized_offset < 0 ? 0 : formula(argument->sized_offset, sizes);
    if (sized_offset == NONE) return fail(SYSTEM, "with these sizes, an index overflows");
    *address = (char *)((uintptr_t)buffers[argument->storage][argument->number] + argument->offset + sized_offset);
    return OK;
}

static int submit(Call *call, const Launch *launch, const int64_t *sizes, Buffers buffers, char *scratch) {
    const Kernel *kernel = &kernels[launch->kernel];
    char *addresses[launch->arguments.count + 1];
    for (int n = 0; n < launch->arguments.count; n++) {
        TRY(find_address(&launch->arguments.at[n], sizes, buffers, &addresses[n]));
    }
    const SizedLaunch sized = {
        .kernel = launch->kernel,
        .buffers = addresses,
        .buffer_count = launch->arguments.count,
        .sizes = sizes,
        .tasks = formula(kernel->tasks, sizes),
        .scratch = scratch,
        .scratch_stride = scratch_stride(formula(kernel->scratch, sizes)),
    };
    return sized.tasks > 0 ? run_launch(call, &sized) : OK;
}

// Decodes what a launch says of its indices, as `abi/src/plan/assertion.rs` does.
static int check_assertion(Call *call, const Launch *launch, const int64_t *sizes, Buffers buffers) {
    const Assertion *assertion = &launch->assertion;
    char *address;
    TRY(find_address(&launch->arguments.at[assertion->argument], sizes, buffers, &address));
    if (!assertion->has_code) {
        char has_failed;
        TRY(read_bytes(call, &has_failed, address, sizeof has_failed));
        return has_failed ? fail(INVALID, "%s", assertion->failures.at[0]) : OK;
    }
    int64_t code;
    TRY(read_bytes(call, &code, address, sizeof code));
    if (code == INT64_MIN) return OK;
    const int count = assertion->failures.count;
    const long long value = quotient(code, count);
    const char *ending = llabs(value) == INT64_MAX / count - 1 ? " or beyond" : "";
    return fail(INVALID, "%s %lld%s", assertion->failures.at[modulo(code, count)], value, ending);
}

// Fills in the addresses of the phase's slots in `buffers`. The caller releases the arenas that are not NULL.
static int run_phase(Call *call, const Phase *phase, const int64_t *sizes, Buffers buffers, Arenas *arenas) {
    TRY(allocate_arenas(call, phase, sizes, arenas));
    char *scratch = place_slots(phase, sizes, arenas, buffers[phase->slot_storage]);
    EACH(launch, phase->launches) TRY(submit(call, launch, sizes, buffers, scratch));
    // Launches are safe to run after an assertion has failed, so a GPU is made to wait only here.
    EACH(launch, phase->launches) {
        if (launch->assertion.failures.count > 0) TRY(check_assertion(call, launch, sizes, buffers));
    }
    return OK;
}
