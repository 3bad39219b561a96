// Follows the plan, as `runtime/src/module.rs` does.

// The params' values on one device, and what the bind phase made of them.
struct Bound {
    int device;
    int64_t sizes[SIZES + 1];
    // The params, and then the constants.
    char *params[PARAMS + CONSTANTS + 1], *slots[BOUND_SLOTS + 1];
    // What it owns.
    char *arena, *copies;
};

static int64_t aligned(int64_t bytes) {
    return bytes == NONE ? NONE : bytes <= 0 ? 0 : product(quotient(sum(bytes, SLOT_ALIGNMENT - 1), SLOT_ALIGNMENT), SLOT_ALIGNMENT);
}

static int too_large(void) { return FAIL(SYSTEM, "with these sizes, a temporary array or a number of tasks is larger than any memory"); }

static char *address(const Argument *argument, char **places[STORAGES]) {
    return (char *)((uintptr_t)places[argument->storage][argument->number] + argument->offset);
}

// Decodes what a launch says of its indices, as `abi/src/plan/assertion.rs` does.
static int check_assertion(Call *call, const Launch *checker, char **places[STORAGES]) {
    const char *place = address(&checker->arguments.at[checker->assertion], places);
    if (!checker->has_code) {
        char has_failed;
        TRY(read_bytes(call, &has_failed, place, sizeof has_failed));
        return has_failed ? FAIL(INVALID, "%s", checker->failures.at[0]) : OK;
    }
    int64_t code;
    TRY(read_bytes(call, &code, place, sizeof code));
    if (code == INT64_MIN) return OK;
    const int count = checker->failures.count;
    const long long value = quotient(code, count);
    const char *ending = llabs(value) == INT64_MAX / count - 1 ? " or beyond" : "";
    return FAIL(INVALID, "%s %lld%s", checker->failures.at[modulo(code, count)], value, ending);
}

// The memory of one run of a phase.
typedef struct {
    // Which slots outlive the run. They are in `kept`. NULL if none do.
    const bool *is_kept;
    // The other slots, and then the threads' scratch, are in `temporary`.
    char *kept, *temporary;
} Arenas;

static bool is_kept(const Arenas *arenas, int slot) { return arenas->is_kept && arenas->is_kept[slot]; }

// Fills in the addresses of the phase's own slots. The caller releases the arenas that are not NULL.
static int run_phase(Call *call, const Phase *phase, const int64_t *sizes, char **places[STORAGES], Arenas *arenas) {
    int64_t kept_bytes = 0, temporary_bytes = 0, scratch_bytes = 0;
    for (int slot = 0; slot < phase->slots.count; slot++) {
        int64_t *total = is_kept(arenas, slot) ? &kept_bytes : &temporary_bytes;
        *total = sum(*total, aligned(formula(phase->slots.at[slot], sizes)));
    }
    EACH(step, phase->launches) {
        const Kernel *kernel = &kernels[step->kernel];
        const int64_t tasks = formula(kernel->tasks, sizes);
        const int64_t bytes = scratch_total(scratch_stride(formula(kernel->scratch, sizes)), tasks);
        if (bytes == NONE || tasks == NONE) return too_large();
        if (bytes > scratch_bytes) scratch_bytes = bytes;
    }
    temporary_bytes = sum(temporary_bytes, scratch_bytes);
    if (kept_bytes == NONE || temporary_bytes == NONE) return too_large();
    if (kept_bytes > 0) TRY(allocate(call, kept_bytes, false, &arenas->kept));
    if (temporary_bytes > 0) TRY(allocate(call, temporary_bytes, !arenas->is_kept, &arenas->temporary));

    uintptr_t next_kept = (uintptr_t)arenas->kept, next_temporary = (uintptr_t)arenas->temporary;
    for (int slot = 0; slot < phase->slots.count; slot++) {
        uintptr_t *next = is_kept(arenas, slot) ? &next_kept : &next_temporary;
        places[phase->own][slot] = (char *)*next;
        *next += aligned(formula(phase->slots.at[slot], sizes));
    }

    EACH(step, phase->launches) {
        const Kernel *kernel = &kernels[step->kernel];
        char *buffers[step->arguments.count + 1];
        EACH(argument, step->arguments) {
            const int64_t more = argument->sized_offset < 0 ? 0 : formula(argument->sized_offset, sizes);
            if (more == NONE) return FAIL(SYSTEM, "with these sizes, an index overflows");
            buffers[argument - step->arguments.at] = (char *)((uintptr_t)address(argument, places) + more);
        }
        const int64_t tasks = formula(kernel->tasks, sizes);
        const int64_t stride = scratch_stride(formula(kernel->scratch, sizes));
        if (tasks > 0) TRY(launch(call, step, buffers, sizes, tasks, (char *)next_temporary, stride));
    }
    EACH(step, phase->launches) {
        if (step->failures.count > 0) TRY(check_assertion(call, step, places));
    }
    return OK;
}

static pthread_mutex_t first_use = PTHREAD_MUTEX_INITIALIZER;

// The address on the device of the values in the package: constants, and what was bound before the export.
static int find_values(Call *call, char **values) {
    static char *_Atomic placed[DEVICES];
    int status = OK;
    if ((*values = placed[call->device]) || value_span.start == value_span.end) return OK;
    pthread_mutex_lock(&first_use);
    if (!(*values = placed[call->device]) && (status = place_values(call, values)) == OK) placed[call->device] = *values;
    pthread_mutex_unlock(&first_use);
    return status;
}

static void unbind(Call *call, Bound *bound, bool is_temporary) {
    if (bound->arena) release(call, bound->arena, is_temporary);
    if (bound->copies) release(call, bound->copies, is_temporary);
    bound->arena = bound->copies = NULL;
}

static void forget_sizes(int64_t *sizes) {
    for (int size = 0; size < SIZES; size++) sizes[size] = -1;
}

// A temporary one reads the params where they are. Any other copies those that calls read.
static int bind(Call *call, Bound *bound, Tensors given, bool is_temporary) {
    char *values;
    TRY(find_values(call, &values));
    for (int n = 0; n < CONSTANTS; n++) bound->params[PARAMS + n] = values + constant_offsets[n];
    for (int n = 0; n < PARAMS; n++) bound->params[n] = start_of(given[n]);
    char **places[STORAGES] = {[PARAM] = bound->params, [BOUND] = bound->slots};
    Arenas arenas = {.is_kept = is_temporary ? NULL : is_slot_kept};
    const int status = run_phase(call, &bind_phase, bound->sizes, places, &arenas);
    bound->arena = is_temporary ? arenas.temporary : arenas.kept;
    if (!is_temporary && arenas.temporary) release(call, arenas.temporary, false);
    if (is_temporary || status != OK) return status;

    int64_t bytes = 0;
    EACH(n, kept_params) bytes = sum(bytes, aligned(bytes_of(given[*n])));
    if (bytes == NONE) return too_large();
    if (bytes > 0) TRY(allocate(call, bytes, false, &bound->copies));
    char *next = bound->copies;
    EACH(n, kept_params) {
        if (bytes_of(given[*n]) == 0) continue;
        TRY(copy(call, next, bound->params[*n], bytes_of(given[*n])));
        bound->params[*n] = next;
        next += aligned(bytes_of(given[*n]));
    }
    return finish(call);
}

// The module as it was bound before the export, or else with no params to bind.
static int bind_as_exported(Call *call, Bound *bound) {
    char *values;
    if (!IS_BOUND) return bind(call, bound, NULL, false);
    TRY(find_values(call, &values));
    for (int n = 0; n < PARAMS; n++) bound->params[n] = values + param_offsets[n];
    for (int n = 0; n < CONSTANTS; n++) bound->params[PARAMS + n] = values + constant_offsets[n];
    for (int n = 0; n < BOUND_SLOTS; n++) bound->slots[n] = values + slot_offsets[n];
    return OK;
}

static Bound bounds[DEVICES];
static atomic_bool is_ready[DEVICES];

#if CAN_UNLOAD
__attribute__((destructor)) static void on_unload(void) {
    // The process may be ending while another thread is in a call.
    if (pthread_rwlock_trywrlock(&in_use) != 0) return;
    is_ready[0] = false;
    unbind(NULL, &bounds[0], false);
    release_all();
    pthread_rwlock_unlock(&in_use);
}
#endif

static int find_exported(Call *call, const Bound **found) {
    static pthread_mutex_t binding = PTHREAD_MUTEX_INITIALIZER;
    Bound *own = &bounds[call->device];
    int status = OK;
    if (!is_ready[call->device]) {
        pthread_mutex_lock(&binding);
        if (!is_ready[call->device]) {
            forget_sizes(own->sizes);
            if ((status = bind_as_exported(call, own)) == OK) is_ready[call->device] = true;
            else unbind(call, own, false);
        }
        pthread_mutex_unlock(&binding);
    }
    return *found = own, status;
}

static int run(Call *call, const Bound *bound, const int64_t *sizes, Tensors given, Tensors results) {
    char *input_starts[INPUTS + 1], *output_starts[OUTPUTS + 1], *slots[TEMPORARY_SLOTS + 1];
    for (int n = 0; n < INPUTS; n++) input_starts[n] = start_of(given[n]);
    for (int n = 0; n < OUTPUTS; n++) output_starts[n] = start_of(results[n]);
    char **places[STORAGES] = {input_starts, (char **)bound->params, output_starts, (char **)bound->slots, slots};
    Arenas arenas = {.is_kept = NULL};
    const int status = run_phase(call, &call_phase, sizes, places, &arenas);
    if (arenas.temporary) release(call, arenas.temporary, true);
    return status;
}

int tenweft_call(const Bound *bound, Tensors weights, Tensors given, Tensors results) {
    Call call = {.device = bound ? bound->device : -1};
    Bound once;
    int64_t sizes[SIZES + 1];
    once.arena = once.copies = NULL;
    memcpy(sizes, bound ? bound->sizes : exported_sizes, sizeof sizes);
    if (weights) {
        forget_sizes(sizes);
        TRY(solve(&params, weights, sizes, &call.device));
        memcpy(once.sizes, sizes, sizeof sizes);
    }
    TRY(solve(&inputs, given, sizes, &call.device));
    TRY(solve(&outputs, results, sizes, &call.device));
    TRY(check_apart(results, &inputs, given));
    TRY(check_apart(results, &outputs, results));
    if (weights) TRY(check_apart(results, &params, weights));
    if (call.device < 0) call.device = 0;
    TRY(enter(&call));
    int status = weights ? bind(&call, &once, weights, true) : bound ? OK : find_exported(&call, &bound);
    if (status == OK) status = run(&call, weights ? &once : bound, sizes, given, results);
    unbind(&call, &once, true);
    return leave(&call), status;
}

int tenweft_shapes(Tensors weights, Tensors given, Tensors results) {
    int device = -1;
    int64_t sizes[SIZES + 1];
    memcpy(sizes, exported_sizes, sizeof sizes);
    if (weights) TRY(solve(&params, weights, sizes, &device));
    TRY(solve(&inputs, given, sizes, &device));
    EACH(port, outputs.list) {
        DLTensor *tensor = (DLTensor *)results[port - outputs.list.at];
        if (!tensor || tensor->ndim < port->shape.count || (port->shape.count > 0 && !tensor->shape)) {
            return FAIL(INVALID, "output `%s` needs a shape with room for %d sizes, and an ndim that says so", port->name, port->shape.count);
        }
        tensor->ndim = port->shape.count, tensor->dtype = port->dtype;
        tensor->device = (DLDevice){DEVICE_TYPE, device < 0 ? 0 : device};
        for (int axis = 0; axis < tensor->ndim; axis++) tensor->shape[axis] = formula(port->shape.at[axis].formula, sizes);
        if (bytes_of(tensor) == NONE) return FAIL(SYSTEM, "output `%s` is larger than any memory", port->name);
    }
    return OK;
}

int tenweft_run(const Bound *bound, Tensors given, Tensors results) {
    return bound ? tenweft_call(bound, NULL, given, results) : FAIL(INVALID, "the bound module is NULL");
}

int tenweft_bind(Tensors weights, Bound **made) {
    if (!made) return FAIL(INVALID, "the place for the bound module is NULL");
    *made = NULL;
    Call call = {.device = -1};
    Bound *bound = calloc(1, sizeof *bound);
    if (!bound) return FAIL(SYSTEM, "there is not enough memory");
    forget_sizes(bound->sizes);
    int status = solve(&params, weights, bound->sizes, &call.device);
    if (status == OK && (status = enter(&call)) == OK) {
        bound->device = call.device;
        if ((status = bind(&call, bound, weights, false)) != OK) unbind(&call, bound, false);
        leave(&call);
    }
    return status == OK ? (*made = bound, OK) : (free(bound), status);
}

void tenweft_free(Bound *bound) {
    if (!bound) return;
    Call call = {.device = bound->device};
    if (enter(&call) == OK) unbind(&call, bound, false), leave(&call);
    free(bound);
}
