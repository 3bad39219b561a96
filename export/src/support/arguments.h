// The checks that make a call safe, as in `abi/src/plan/signature.rs`. The kernels' bounds proofs rely on them.
//
// In a list of `sizes`, a size that is not known yet is -1. So is a `device` that no tensor has named yet.

static char *start_of(const DLTensor *tensor) { return (char *)((uintptr_t)tensor->data + tensor->byte_offset); }

// NONE if the sizes other than 0 overflow, even if the tensor is empty.
static int64_t bytes_of(const DLTensor *tensor) {
    int64_t bytes = tensor->dtype.bits / 8;
    bool is_empty = false;
    for (int axis = 0; axis < tensor->ndim; axis++) {
        if (tensor->shape[axis] == 0) {
            is_empty = true;
        } else {
            bytes = product(bytes, known(tensor->shape[axis]));
        }
    }
    return is_empty && bytes != NONE ? 0 : bytes;
}

// Says " (with B = 3, N = 7)" of those `numbers` that name a known size, or nothing if none does.
static void say_sizes(const int *numbers, int count, const int64_t *sizes) {
    bool has_begun = false;
    for (int n = 0; n < count; n++) {
        const int size = numbers[n];
        if (size < 0 || sizes[size] < 0) continue;
        say("%s%s = %lld", has_begun ? ", " : " (with ", size_names[size], (long long)sizes[size]);
        has_begun = true;
    }
    if (has_begun) say(")");
}

// Says "f32[3, 784]".
static void say_type(const DLTensor *tensor) {
    static const char *const kinds[] = {
        [kDLInt] = "i", [kDLUInt] = "u", [kDLFloat] = "f", [kDLBfloat] = "bf", [kDLBool] = "bool",
    };
    const DLDataType dtype = tensor->dtype;
    if (dtype.code > kDLBool || !kinds[dtype.code] || dtype.lanes != 1) {
        say("(code %d, %d bits, %d lanes)", dtype.code, dtype.bits, dtype.lanes);
    } else if (dtype.code == kDLBool && dtype.bits == 8) {
        say("bool");
    } else {
        say("%s%d", kinds[dtype.code], dtype.bits);
    }
    say("[");
    for (int axis = 0; axis < tensor->ndim; axis++) say("%s%lld", axis ? ", " : "", (long long)tensor->shape[axis]);
    say("]");
}

static int mismatch(const char *role, const Port *port, const DLTensor *tensor, const int64_t *sizes) {
    fail(INVALID, "%s `%s` must be %s", role, port->name, port->declaration);
    if (tensor->ndim == port->shape.count) {
        int numbers[port->shape.count + 1];
        for (int axis = 0; axis < port->shape.count; axis++) numbers[axis] = port->shape.at[axis].size;
        say_sizes(numbers, port->shape.count, sizes);
    }
    say(", but is ");
    say_type(tensor);
    return INVALID;
}

// The interface makes the tensor of a size itself, on the host.
static int learn_number(const Port *port, const DLTensor *tensor, int64_t *sizes) {
    const long long number = *(const int64_t *)tensor->data;
    const long long size = sizes[port->gives_size];
    if (number < 0) return fail(INVALID, "the size `%s` is %lld, and must not be negative", port->name, number);
    if (size >= 0 && size != number) {
        return fail(INVALID, "the size `%s` is %lld, but an array's dimension makes it %lld", port->name, number, size);
    }
    sizes[port->gives_size] = number;
    return OK;
}

// Checks a tensor's rank, and takes each size that is still unknown from the dimension that is that size.
static int learn_sizes(const Ports *ports, const Port *port, const DLTensor *tensor, int64_t *sizes) {
    const char *role = ports->role;
    if (port->gives_size >= 0) return learn_number(port, tensor, sizes);
    if (!tensor) return fail(INVALID, "%s `%s` is NULL", role, port->name);
    if (tensor->ndim > 0 && !tensor->shape) return fail(INVALID, "%s `%s` has no shape", role, port->name);
    if (tensor->ndim != port->shape.count) return mismatch(role, port, tensor, sizes);
    // A size that is unknown when the outputs are checked comes from data, and never from the caller.
    if (ports == &outputs) return OK;
    for (int axis = 0; axis < tensor->ndim; axis++) {
        const int size = port->shape.at[axis].size;
        if (size >= 0 && sizes[size] < 0) sizes[size] = tensor->shape[axis];
    }
    return OK;
}

// The first size that a call has yet to measure, or the number of sizes.
static int next_measured(const int64_t *sizes) {
    EACH(segment, call_phase.segments) {
        if (segment->size >= 0 && sizes[segment->size] < 0) return segment->size;
    }
    return SIZES;
}

// Computes the derived sizes, which are the last. A size before `known_count` that has no value has overflowed.
static int derive_sizes(int64_t *sizes, int known_count) {
    const int first = SIZES - derived_sizes.count;
    for (int n = 0; n < derived_sizes.count; n++) {
        const int64_t value = formula(derived_sizes.at[n], sizes);
        if (value == NONE && first + n < known_count) {
            return fail(INVALID, "with these sizes, an array is larger than any memory");
        }
        sizes[first + n] = value == NONE ? -1 : value;
    }
    return OK;
}

// Whether an output's shape needs a size that the call has yet to measure.
static bool awaits_size(const Port *port, const int64_t *sizes) {
    return port->last_size >= 0 && sizes[port->last_size] < 0;
}

// The tensor must have the port's rank.
static bool has_type(const Port *port, const DLTensor *tensor, const int64_t *sizes) {
    if (memcmp(&tensor->dtype, &port->dtype, sizeof port->dtype) != 0) return false;
    for (int axis = 0; axis < tensor->ndim; axis++) {
        const int64_t size = tensor->shape[axis];
        if (size < 0 || size != formula(port->shape.at[axis].formula, sizes)) return false;
    }
    return true;
}

// The first tensor says which device the call is on.
static int check_device(const char *role, const Port *port, const DLTensor *tensor, int *device) {
    const int type = tensor->device.device_type;
    const int number = DEVICES > 1 ? tensor->device.device_id : 0;
    if ((type != DEVICE_TYPE && type != OTHER_DEVICE_TYPE) || number < 0 || number >= DEVICES) {
        return fail(INVALID, "%s `%s` is on device %d of type %d, and the library is for " TARGET ", of type %d",
                    role, port->name, tensor->device.device_id, type, DEVICE_TYPE);
    }
    if (*device < 0) *device = number;
    if (*device != number) {
        return fail(INVALID, "%s `%s` is on GPU %d, and others are on GPU %d", role, port->name, number, *device);
    }
    return OK;
}

static int check_strides(const char *role, const Port *port, const DLTensor *tensor) {
    int64_t stride = 1;
    for (int axis = tensor->ndim - 1; axis >= 0; axis--) {
        // An axis of size 1 is never stepped along, so it may have any stride.
        if (tensor->shape[axis] != 1 && tensor->strides[axis] != stride) {
            return fail(INVALID, "%s `%s` must be contiguous and row-major: the stride of axis %d is %lld, not %lld",
                        role, port->name, axis, (long long)tensor->strides[axis], (long long)stride);
        }
        stride *= tensor->shape[axis];
    }
    return OK;
}

static int check_memory(const char *role, const Port *port, const DLTensor *tensor) {
    const int64_t bytes = bytes_of(tensor);
    if (bytes == NONE) return fail(INVALID, "%s `%s` is larger than any memory", role, port->name);
    if (bytes == 0) return OK;
    if (!tensor->data) return fail(INVALID, "%s `%s` has no data", role, port->name);
    const int element_bytes = tensor->dtype.bits / 8;
    const int alignment = ALIGNMENT > element_bytes ? ALIGNMENT : element_bytes;
    if ((uintptr_t)start_of(tensor) % alignment != 0) {
        return fail(INVALID, "%s `%s` must start on a multiple of %d bytes", role, port->name, alignment);
    }
    return tensor->strides ? check_strides(role, port, tensor) : OK;
}

// Runs every check whose sizes are known.
static int check_conditions(const int64_t *sizes) {
    EACH(check, checks) {
        bool is_known = true;
        EACH(size, check->sizes) {
            if (sizes[*size] < 0) is_known = false;
        }
        if (is_known && formula(check->slack, sizes) < 0) {
            fail(INVALID, "%s", check->message);
            say_sizes(check->sizes.at, check->sizes.count, sizes);
            return INVALID;
        }
    }
    return OK;
}

// Learns the unknown `sizes` and the `device` from the tensors, and checks the tensors against their ports.
static int solve(const Ports *ports, Tensors tensors, int64_t *sizes, int *device) {
    for (int n = 0; n < ports->list.count; n++) TRY(learn_sizes(ports, &ports->list.at[n], tensors[n], sizes));
    // The params come first, and need not give every size. The inputs must give the rest.
    TRY(derive_sizes(sizes, ports == &inputs ? next_measured(sizes) : 0));
    for (int n = 0; n < ports->list.count; n++) {
        const Port *port = &ports->list.at[n];
        if (port->gives_size >= 0) continue;
        const bool is_due = ports != &outputs || !awaits_size(port, sizes);
        if (is_due && !has_type(port, tensors[n], sizes)) return mismatch(ports->role, port, tensors[n], sizes);
        TRY(check_device(ports->role, port, tensors[n], device));
        TRY(check_memory(ports->role, port, tensors[n]));
    }
    return check_conditions(sizes);
}

// Adds the `value` that was measured for a `size`, and checks all that follows from it.
static int solve_measured(int64_t *sizes, int size, long long value) {
    if (value < 0) return fail(INVALID, "the size `%s` is %lld, and must not be negative", size_names[size], value);
    sizes[size] = value;
    TRY(derive_sizes(sizes, next_measured(sizes)));
    return check_conditions(sizes);
}

static bool overlap(const DLTensor *first, const DLTensor *second) {
    const uintptr_t first_start = (uintptr_t)start_of(first);
    const uintptr_t first_end = first_start + bytes_of(first);
    const uintptr_t second_start = (uintptr_t)start_of(second);
    const uintptr_t second_end = second_start + bytes_of(second);
    if (first_start == first_end || second_start == second_end) return false;
    return first_start < second_end && second_start < first_end;
}

// Whether an output is assigned to an input, and is given the very memory of that input.
static bool is_in_place(Tensors given_outputs, int output, Tensors given_inputs, int input) {
    if (start_of(given_outputs[output]) != start_of(given_inputs[input])) return false;
    EACH(assignment, assignments) {
        if (assignment->output == output && assignment->input == input) return true;
    }
    return false;
}

// Kernels read after they have written, so no output may share memory with another argument, unless it is in place.
static int check_apart(Tensors given_outputs, const Ports *ports, Tensors tensors) {
    for (int output = 0; output < OUTPUTS; output++) {
        // Among the outputs themselves, each is compared with those before it.
        const int others = ports == &outputs ? output : ports->list.count;
        for (int other = 0; other < others; other++) {
            if (ports == &inputs && is_in_place(given_outputs, output, tensors, other)) continue;
            if (overlap(given_outputs[output], tensors[other])) {
                return fail(INVALID, "output `%s` overlaps %s `%s`",
                            outputs.list.at[output].name, ports->role, ports->list.at[other].name);
            }
        }
    }
    return OK;
}
