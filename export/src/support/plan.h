// The types of a plan's tables, which `tables.rs` prints. They follow `abi/src/plan/`, which says what the fields mean.

// A table names a formula by its number, and this function computes it. `formulas.rs` prints the function.
static int64_t formula(int number, const int64_t *sizes);

// The value of a formula that overflows, or needs a size that is still unknown. Arithmetic on NONE gives NONE.
#define NONE INT64_MIN

static int64_t known(int64_t size) { return size < 0 ? NONE : size; }
static int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }

static int64_t sum(int64_t a, int64_t b) {
    int64_t result;
    if (a == NONE || b == NONE || __builtin_add_overflow(a, b, &result)) return NONE;
    return result;
}

static int64_t product(int64_t a, int64_t b) {
    int64_t result;
    if (a == NONE || b == NONE || __builtin_mul_overflow(a, b, &result)) return NONE;
    return result;
}

// Whether C's division, which rounds towards 0, gives more than the floor.
static bool rounds_up(int64_t a, int64_t b) { return a % b != 0 && (a < 0) != (b < 0); }

// Python's `//`, except that a divisor of 0 gives 0.
static int64_t quotient(int64_t a, int64_t b) {
    if (a == NONE || b == NONE) return NONE;
    if (b == 0) return 0;
    return rounds_up(a, b) ? a / b - 1 : a / b;
}

// Python's `%`, except that a divisor of 0 gives 0.
static int64_t modulo(int64_t a, int64_t b) {
    if (a == NONE || b == NONE) return NONE;
    if (b == 0) return 0;
    return rounds_up(a, b) ? a % b + b : a % b;
}

static int64_t round_up(int64_t bytes, int64_t step) { return product(quotient(sum(bytes, step - 1), step), step); }

#define LIST(type) struct { int count; const type *at; }
// A loop in which `name` points at each element of a LIST.
#define EACH(name, list) \
    for (__typeof__(*(list).at) *name = (list).at; name && name < (list).at + (list).count; name++)

typedef const char *Text;

typedef struct {
    int formula;
    // The run-time size that the dimension is, or -1 if it is not a size alone.
    int size;
} Dimension;

typedef struct {
    Text name;
    Text declaration;
    DLDataType dtype;
    LIST(Dimension) shape;
    // The run-time size that an input gives as its value, or -1.
    int gives_size;
    // The last run-time size that the shape uses, or -1.
    int last_size;
} Port;

typedef struct { int input, output; } Assignment;

typedef struct {
    // "input", "param" or "output".
    Text role;
    LIST(Port) list;
} Ports;

typedef struct {
    // A formula that must not be negative.
    int slack;
    Text message;
    LIST(int) sizes;
} Check;

// A CPU's kernel.
typedef void Function(void *const *buffers, const int64_t *sizes, int64_t task, char *scratch);

typedef struct {
    Text symbol;
    int unit;
    // These two are formulas.
    int tasks;
    int scratch;
    unsigned threads[3];
    LIST(int) sizes;
} Kernel;

typedef enum { INPUT, PARAM, OUTPUT, BOUND, TEMPORARY, STORAGES } Storage;

typedef struct {
    int of_loop;
    // A formula.
    int bytes;
} Stride;

typedef struct {
    Storage storage;
    int number;
    int64_t offset;
    // The formula of more bytes to add, or -1.
    int sized_offset;
    LIST(Stride) strides;
} Argument;

typedef struct {
    // The argument that points at an `int64_t` code if `has_code`, and else at a bool, as in a module of version 1.
    int argument;
    bool has_code;
    // A launch that checks nothing has no messages.
    LIST(Text) failures;
} Assertion;

typedef struct {
    int kernel;
    LIST(Argument) arguments;
    Assertion assertion;
} Launch;

typedef struct { int first, second; } Swap;

typedef struct {
    // The position of the step's first launch, and the position after its last.
    int start, end;
    // A formula.
    int steps;
    LIST(Swap) swaps;
    // A slot, or -1.
    int running;
    bool has_independent_tasks;
} Loop;

typedef struct {
    // The position of the first launch, and the position after the last.
    int start, end;
    // Likewise for the slots that no earlier segment uses.
    int first_slot, end_slot;
    // The argument of the last launch that points at a measured size, and that size, or -1 in the last segment.
    int argument, size;
} Segment;

typedef struct {
    // How arguments name this phase's slots.
    Storage slot_storage;
    // The formula of each slot's bytes.
    LIST(int) slots;
    LIST(Launch) launches;
    LIST(Loop) loops;
    // The number of launches, if none overwrites a state.
    int first_overwrite;
    LIST(Segment) segments;
} Phase;

// Bytes of the package.
typedef struct { size_t start, end; } Span;

// A launch whose formulas have been evaluated for a call's sizes. It is what a device's `run_launch` is given.
typedef struct {
    int kernel;
    char **buffers;
    int buffer_count;
    const int64_t *sizes;
    int64_t tasks;
    // On a CPU, the threads' scratch areas start here and are `scratch_stride` bytes apart.
    char *scratch;
    size_t scratch_stride;
} SizedLaunch;
