// Binds params and runs calls, as `runtime/src/module/` does, and defines the functions of `entry.h`.
//
// Each array here has one element more than it needs, since C has no empty arrays.

// The params' values on one device, and what the bind phase made of them.
struct Bound {
    int device;
    int64_t sizes[SIZES + 1];
    // The params, and then the constants.
    char *params[PARAMS + CONSTANTS + 1];
    char *slots[BOUND_SLOTS + 1];
    // The memory that it owns: that of the slots, and that of its copies of params.
    char *arena;
    char *copies;
};

static void forget_sizes(int64_t *sizes) {
    for (int size = 0; size < SIZES; size++) sizes[size] = -1;
}

// The address on the device of the values in the package: constants, and what was bound before the export.
static int find_values(Call *call, char **values) {
    static Mutex placing = UNLOCKED_MUTEX;
    static char *_Atomic placed[DEVICES];
    *values = placed[call->device];
    if (*values || value_span.start == value_span.end) return OK;

    int status = OK;
    lock_mutex(&placing);
    // Another thread may have placed the values in the meantime.
    *values = placed[call->device];
    if (!*values) {
        status = place_values(call, values);
        if (status == OK) placed[call->device] = *values;
    }
    unlock_mutex(&placing);
    return status;
}

// Runs the bind phase on the params where they are.
static int run_bind_phase(Call *call, Bound *bound, Tensors given_params, Arenas *arenas) {
    char *values;
    TRY(find_values(call, &values));
    for (int n = 0; n < PARAMS; n++) bound->params[n] = start_of(given_params[n]);
    for (int n = 0; n < CONSTANTS; n++) bound->params[PARAMS + n] = values + constant_offsets[n];
    Buffers buffers = {[PARAM] = bound->params, [BOUND] = bound->slots};
    return run_segment(call, &bind_phase, bind_phase.segments.at, bound->sizes, buffers, arenas);
}

// Binds params for one call, which reads them where they are. The caller releases `arena`, even after a failure.
static int bind_for_one_call(Call *call, Bound *bound, Tensors given_params) {
    Arenas arenas = {.is_kept = NULL};
    const int status = run_bind_phase(call, bound, given_params, &arenas);
    bound->arena = arenas.temporary;
    return status;
}

// Copies the params that calls read, and waits for the copies.
static int copy_params(Call *call, Bound *bound, Tensors given_params) {
    int64_t total = 0;
    EACH(number, kept_params) total = sum(total, aligned(bytes_of(given_params[*number])));
    if (total == NONE) return too_large();
    if (total > 0) TRY(allocate(call, total, false, &bound->copies));
    char *next = bound->copies;
    EACH(number, kept_params) {
        const int64_t bytes = bytes_of(given_params[*number]);
        if (bytes == 0) continue;
        TRY(copy(call, next, bound->params[*number], bytes));
        bound->params[*number] = next;
        next += aligned(bytes);
    }
    return finish(call);
}

static void unbind(Call *call, Bound *bound) {
    if (bound->arena) release(call, bound->arena, false);
    if (bound->copies) release(call, bound->copies, false);
    bound->arena = NULL;
    bound->copies = NULL;
}

// Binds params for any number of calls. Afterwards nothing reads `given_params`, and after a failure nothing is held.
static int bind_for_good(Call *call, Bound *bound, Tensors given_params) {
    Arenas arenas = {.is_kept = is_slot_kept};
    int status = run_bind_phase(call, bound, given_params, &arenas);
    bound->arena = arenas.kept;
    if (arenas.temporary) release(call, arenas.temporary, false);
    if (status == OK) status = copy_params(call, bound, given_params);
    if (status != OK) unbind(call, bound);
    return status;
}

// The module as it was bound before the export, or else with no params to bind.
static int bind_as_exported(Call *call, Bound *bound) {
    forget_sizes(bound->sizes);
    if (!IS_BOUND) return bind_for_good(call, bound, NULL);
    char *values;
    TRY(find_values(call, &values));
    for (int n = 0; n < PARAMS; n++) bound->params[n] = values + param_offsets[n];
    for (int n = 0; n < CONSTANTS; n++) bound->params[PARAMS + n] = values + constant_offsets[n];
    for (int n = 0; n < BOUND_SLOTS; n++) bound->slots[n] = values + slot_offsets[n];
    return OK;
}

// What `bind_as_exported` has made on each device, at the first call there that was given no params.
static Bound exported[DEVICES];
static atomic_bool is_exported_ready[DEVICES];

static int ready_exported(Call *call) {
    static Mutex binding = UNLOCKED_MUTEX;
    if (is_exported_ready[call->device]) return OK;
    int status = OK;
    lock_mutex(&binding);
    // Another thread may have bound the module in the meantime.
    if (!is_exported_ready[call->device]) {
        status = bind_as_exported(call, &exported[call->device]);
        is_exported_ready[call->device] = status == OK;
    }
    unlock_mutex(&binding);
    return status;
}

#if CAN_UNLOAD
__attribute__((destructor)) static void on_unload(void) {
    // The process may be ending while another thread is in a call.
    if (!try_use_alone()) return;
    is_exported_ready[0] = false;
    unbind(NULL, &exported[0]);
    release_all();
    end_use();
}
#endif

// The tensors of a call, and what checking them has found.
typedef struct {
    // NULL unless the call brings its params.
    Tensors params;
    Tensors inputs;
    // NULL if the call only measures its sizes.
    Tensors outputs;
    // The sizes that the params alone give, if the call brings them.
    int64_t param_sizes[SIZES + 1];
    int64_t sizes[SIZES + 1];
} Arguments;

// `sizes` must start as those of the params that were bound.
static int check_arguments(Arguments *given, int *device) {
    if (given->params) {
        forget_sizes(given->sizes);
        TRY(solve(&params, given->params, given->sizes, device));
        memcpy(given->param_sizes, given->sizes, sizeof given->sizes);
    }
    TRY(solve(&inputs, given->inputs, given->sizes, device));
    if (!given->outputs) return OK;
    TRY(solve(&outputs, given->outputs, given->sizes, device));
    TRY(check_apart(given->outputs, &inputs, given->inputs));
    TRY(check_apart(given->outputs, &outputs, given->outputs));
    if (given->params) TRY(check_apart(given->outputs, &params, given->params));
    return OK;
}

// The bytes of an output whose shape is known, or NONE if they overflow.
static int64_t output_bytes(const Port *port, const int64_t *sizes) {
    int64_t bytes = port->dtype.bits / 8;
    EACH(dimension, port->shape) bytes = product(bytes, formula(dimension->formula, sizes));
    return bytes;
}

// A call that only measures has no outputs from its caller. It gets memory for each output once the shape is known.
static int allocate_outputs(Call *call, const int64_t *sizes, char **starts) {
    for (int n = 0; n < OUTPUTS; n++) {
        const Port *port = &outputs.list.at[n];
        if (starts[n] || awaits_size(port, sizes)) continue;
        const int64_t bytes = output_bytes(port, sizes);
        if (bytes == NONE) return too_large();
        if (bytes > 0) TRY(allocate(call, bytes, false, &starts[n]));
    }
    return OK;
}

static int copy_states(Call *call, const Arguments *given, Buffers buffers) {
    EACH(assignment, assignments) {
        char *to = buffers[OUTPUT][assignment->output];
        const char *from = buffers[INPUT][assignment->input];
        const int64_t bytes = bytes_of(given->inputs[assignment->input]);
        if (to != from && bytes > 0) TRY(copy(call, to, from, bytes));
    }
    return OK;
}

// The caller releases the `arenas`, of which there is one for each segment.
static int run_segments(Call *call, Arguments *given, Buffers buffers, Arenas *arenas) {
    // The last segment measures nothing.
    const int count = given->outputs ? SEGMENTS : SEGMENTS - 1;
    for (int n = 0; n < count; n++) {
        if (!given->outputs) {
            TRY(allocate_outputs(call, given->sizes, buffers[OUTPUT]));
        } else if (n > 0) {
            TRY(solve(&outputs, given->outputs, given->sizes, &call->device));
        }
        if (n == 0) TRY(copy_states(call, given, buffers));
        TRY(run_segment(call, &call_phase, &call_phase.segments.at[n], given->sizes, buffers, &arenas[n]));
    }
    return OK;
}

static int run_call_phase(Call *call, const Bound *bound, Arguments *given) {
    char *input_starts[INPUTS + 1];
    char *output_starts[OUTPUTS + 1];
    char *slots[TEMPORARY_SLOTS + 1];
    for (int n = 0; n < INPUTS; n++) input_starts[n] = start_of(given->inputs[n]);
    for (int n = 0; n < OUTPUTS; n++) output_starts[n] = given->outputs ? start_of(given->outputs[n]) : NULL;
    Buffers buffers = {
        [INPUT] = input_starts,
        [PARAM] = (char **)bound->params,
        [OUTPUT] = output_starts,
        [BOUND] = (char **)bound->slots,
        [TEMPORARY] = slots,
    };
    Arenas arenas[SEGMENTS] = {{.is_kept = NULL}};
    const int status = run_segments(call, given, buffers, arenas);
    // The arena that is released last is reused first, so the next call gives each segment its own again.
    for (int n = SEGMENTS - 1; n >= 0; n--) {
        if (arenas[n].temporary) release(call, arenas[n].temporary, true);
    }
    for (int n = 0; n < OUTPUTS && !given->outputs; n++) {
        if (output_starts[n]) release(call, output_starts[n], false);
    }
    return status;
}

static int run_with_given_params(Call *call, Arguments *given) {
    Bound bound;
    memcpy(bound.sizes, given->param_sizes, sizeof bound.sizes);
    int status = bind_for_one_call(call, &bound, given->params);
    if (status == OK) status = run_call_phase(call, &bound, given);
    if (bound.arena) release(call, bound.arena, true);
    return status;
}

static int run_with_exported_params(Call *call, Arguments *given) {
    TRY(ready_exported(call));
    return run_call_phase(call, &exported[call->device], given);
}

// Checks the arguments, and finds the call's device and the sizes that need no measurement.
static int begin_call(Call *call, const Bound *bound, Arguments *given) {
    call->device = bound ? bound->device : -1;
    memcpy(given->sizes, bound ? bound->sizes : exported_sizes, sizeof given->sizes);
    TRY(check_arguments(given, &call->device));
    if (call->device < 0) call->device = 0;
    return OK;
}

static int run_call(Call *call, const Bound *bound, Arguments *given) {
    TRY(enter(call));
    int status;
    if (given->params) {
        status = run_with_given_params(call, given);
    } else if (bound) {
        status = run_call_phase(call, bound, given);
    } else {
        status = run_with_exported_params(call, given);
    }
    leave(call);
    return status;
}

int tenweft_call(const Bound *bound, Tensors given_params, Tensors given_inputs, Tensors given_outputs) {
    Call call = {.device = -1};
    Arguments given = {.params = given_params, .inputs = given_inputs, .outputs = given_outputs};
    TRY(begin_call(&call, bound, &given));
    return run_call(&call, bound, &given);
}

int tenweft_run(const Bound *bound, Tensors given_inputs, Tensors given_outputs) {
    if (!bound) return fail(INVALID, "the bound module is NULL");
    return tenweft_call(bound, NULL, given_inputs, given_outputs);
}

// Fills in the ndim, shape, dtype and device of an output.
static int describe_output(const Port *port, DLTensor *tensor, const int64_t *sizes, int device) {
    const int rank = port->shape.count;
    if (!tensor || tensor->ndim < rank || (rank > 0 && !tensor->shape)) {
        return fail(INVALID, "output `%s` needs a shape with room for %d sizes, and an ndim that says so",
                    port->name, rank);
    }
    tensor->ndim = rank;
    tensor->dtype = port->dtype;
    tensor->device = (DLDevice){DEVICE_TYPE, device};
    for (int axis = 0; axis < rank; axis++) tensor->shape[axis] = formula(port->shape.at[axis].formula, sizes);
    if (bytes_of(tensor) == NONE) return fail(SYSTEM, "output `%s` is larger than any memory", port->name);
    return OK;
}

static bool any_output_awaits_size(const int64_t *sizes) {
    EACH(port, outputs.list) {
        if (awaits_size(port, sizes)) return true;
    }
    return false;
}

int tenweft_shapes(Tensors given_params, Tensors given_inputs, Tensors given_outputs) {
    Call call = {.device = -1};
    Arguments given = {.params = given_params, .inputs = given_inputs, .outputs = NULL};
    TRY(begin_call(&call, NULL, &given));
    if (any_output_awaits_size(given.sizes)) TRY(run_call(&call, NULL, &given));
    for (int n = 0; n < OUTPUTS; n++) {
        TRY(describe_output(&outputs.list.at[n], (DLTensor *)given_outputs[n], given.sizes, call.device));
    }
    return OK;
}

static int check_and_bind(Bound *bound, Tensors given_params) {
    Call call = {.device = -1};
    forget_sizes(bound->sizes);
    TRY(solve(&params, given_params, bound->sizes, &call.device));
    bound->device = call.device;
    TRY(enter(&call));
    const int status = bind_for_good(&call, bound, given_params);
    leave(&call);
    return status;
}

int tenweft_bind(Tensors given_params, Bound **made) {
    if (!made) return fail(INVALID, "the place for the bound module is NULL");
    *made = NULL;
    Bound *bound = calloc(1, sizeof *bound);
    if (!bound) return fail(SYSTEM, "there is not enough memory");
    const int status = check_and_bind(bound, given_params);
    if (status == OK) {
        *made = bound;
    } else {
        free(bound);
    }
    return status;
}

void tenweft_free(Bound *bound) {
    if (!bound) return;
    Call call = {.device = bound->device};
    if (enter(&call) == OK) {
        unbind(&call, bound);
        leave(&call);
    }
    free(bound);
}
