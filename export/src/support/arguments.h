// The checks that make a call safe. The kernels' bounds proofs rely on them.

static char *start_of(const DLTensor *tensor) { return (char *)((uintptr_t)tensor->data + tensor->byte_offset); }

static int64_t bytes_of(const DLTensor *tensor) {
    int64_t bytes = tensor->dtype.bits / 8;
    bool is_empty = false;
    for (int axis = 0; axis < tensor->ndim; axis++) {
        if (tensor->shape[axis] == 0) is_empty = true;
        else bytes = product(bytes, known(tensor->shape[axis]));
    }
    return is_empty && bytes != NONE ? 0 : bytes;
}

static void say_size(int size, const int64_t *sizes, bool *is_first) {
    if (size >= 0 && sizes[size] >= 0) say("%s%s = %lld", *is_first ? " (with " : ", ", size_names[size], (long long)sizes[size]), *is_first = false;
}

static int mismatch(const char *role, const Port *port, const DLTensor *tensor, const int64_t *sizes) {
    static const char *const kinds[] = {[kDLInt] = "i", [kDLUInt] = "u", [kDLFloat] = "f", [kDLBfloat] = "bf", [kDLBool] = "bool"};
    const DLDataType dtype = tensor->dtype;
    bool is_first = true;
    (void)FAIL(INVALID, "%s `%s` must be %s", role, port->name, port->declaration);
    if (tensor->ndim == port->shape.count) EACH(dimension, port->shape) say_size(dimension->size, sizes, &is_first);
    say("%s, but is ", is_first ? "" : ")");
    if (dtype.code > kDLBool || !kinds[dtype.code] || dtype.lanes != 1) say("(code %d, %d bits, %d lanes)", dtype.code, dtype.bits, dtype.lanes);
    else if (dtype.code == kDLBool && dtype.bits == 8) say("bool");
    else say("%s%d", kinds[dtype.code], dtype.bits);
    say("[");
    for (int axis = 0; axis < tensor->ndim; axis++) say("%s%lld", axis ? ", " : "", (long long)tensor->shape[axis]);
    say("]");
    return INVALID;
}

static int check_memory(const char *role, const Port *port, const DLTensor *tensor) {
    const int64_t bytes = bytes_of(tensor);
    const int alignment = ALIGNMENT > tensor->dtype.bits / 8 ? ALIGNMENT : tensor->dtype.bits / 8;
    if (bytes == NONE) return FAIL(INVALID, "%s `%s` is larger than any memory", role, port->name);
    if (bytes == 0) return OK;
    if (!tensor->data) return FAIL(INVALID, "%s `%s` has no data", role, port->name);
    if ((uintptr_t)start_of(tensor) % alignment) return FAIL(INVALID, "%s `%s` must start on a multiple of %d bytes", role, port->name, alignment);
    int64_t stride = 1;
    for (int axis = tensor->ndim - 1; tensor->strides && axis >= 0; stride *= tensor->shape[axis--]) {
        if (tensor->shape[axis] == 1 || tensor->strides[axis] == stride) continue;
        return FAIL(INVALID, "%s `%s` must be contiguous and row-major: the stride of axis %d is %lld, not %lld", role, port->name, axis,
                    (long long)tensor->strides[axis], (long long)stride);
    }
    return OK;
}

// The first tensor says which device the call is on.
static int check_device(const char *role, const Port *port, const DLTensor *tensor, int *device) {
    const int type = tensor->device.device_type, number = DEVICES > 1 ? tensor->device.device_id : 0;
    // DLPack's pinned and managed memory.
    const bool is_usable = type == DEVICE_TYPE || type == (DEVICE_TYPE == kDLCPU ? 3 : 13);
    if (!is_usable || number < 0 || number >= DEVICES) {
        return FAIL(INVALID, "%s `%s` is on device %d of type %d, and the library is for " TARGET ", of type %d", role, port->name,
                    tensor->device.device_id, type, DEVICE_TYPE);
    }
    if (*device < 0) *device = number;
    return *device == number ? OK : FAIL(INVALID, "%s `%s` is on GPU %d, and others are on GPU %d", role, port->name, number, *device);
}

// Learns the unknown `sizes` from the tensors, and checks the tensors and every condition whose sizes are known.
static int solve(const Ports *ports, Tensors tensors, int64_t *sizes, int *device) {
    EACH(port, ports->list) {
        const DLTensor *tensor = tensors[port - ports->list.at];
        if (!tensor) return FAIL(INVALID, "%s `%s` is NULL", ports->role, port->name);
        if (tensor->ndim > 0 && !tensor->shape) return FAIL(INVALID, "%s `%s` has no shape", ports->role, port->name);
        if (tensor->ndim != port->shape.count) return mismatch(ports->role, port, tensor, sizes);
        for (int axis = 0; axis < tensor->ndim; axis++) {
            const int size = port->shape.at[axis].size;
            if (size >= 0 && sizes[size] < 0) sizes[size] = tensor->shape[axis];
        }
    }
    for (int n = 0; n < derived_sizes.count; n++) {
        const int64_t value = formula(derived_sizes.at[n], sizes);
        if (value == NONE && ports == &inputs) return FAIL(INVALID, "with these sizes, an array is larger than any memory");
        sizes[SIZES - derived_sizes.count + n] = value == NONE ? -1 : value;
    }
    EACH(port, ports->list) {
        const DLTensor *tensor = tensors[port - ports->list.at];
        bool agrees = memcmp(&tensor->dtype, &port->dtype, sizeof port->dtype) == 0;
        for (int axis = 0; axis < tensor->ndim; axis++) {
            agrees &= tensor->shape[axis] >= 0 && tensor->shape[axis] == formula(port->shape.at[axis].formula, sizes);
        }
        if (!agrees) return mismatch(ports->role, port, tensor, sizes);
        TRY(check_device(ports->role, port, tensor, device));
        TRY(check_memory(ports->role, port, tensor));
    }
    EACH(check, checks) {
        bool is_known = true, is_first = true;
        EACH(size, check->sizes) is_known &= sizes[*size] >= 0;
        if (!is_known || formula(check->slack, sizes) >= 0) continue;
        (void)FAIL(INVALID, "%s", check->message);
        EACH(size, check->sizes) say_size(*size, sizes, &is_first);
        return say("%s", is_first ? "" : ")"), INVALID;
    }
    return OK;
}

// Kernels read after they have written, so no output may share memory with another argument.
static int check_apart(Tensors results, const Ports *ports, Tensors tensors) {
    for (int result = 0; result < outputs.list.count; result++) {
        const uintptr_t start = (uintptr_t)start_of(results[result]), end = start + bytes_of(results[result]);
        for (int other = 0; other < (ports == &outputs ? result : ports->list.count) && start < end; other++) {
            const uintptr_t other_start = (uintptr_t)start_of(tensors[other]), other_end = other_start + bytes_of(tensors[other]);
            if (other_start == other_end || other_end <= start || end <= other_start) continue;
            return FAIL(INVALID, "output `%s` overlaps %s `%s`", outputs.list.at[result].name, ports->role, ports->list.at[other].name);
        }
    }
    return OK;
}
