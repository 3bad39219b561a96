// A plan as tables, which follow `abi/src/plan/`. A formula is the number of a case of `formula`.

// The header gives users the same numbers.
enum { OK, INVALID, UNAVAILABLE, SYSTEM };
#define TRY(step) do { const int status_ = (step); if (status_ != OK) return status_; } while (0)

static _Thread_local char error[1024];

const char *tenweft_error(void) { return error; }

// Appends to the thread's message.
__attribute__((format(printf, 1, 2))) static void say(const char *format, ...) {
    const size_t used = strlen(error);
    va_list values;
    va_start(values, format);
    vsnprintf(error + used, sizeof error - used, format, values);
    va_end(values);
}

#define FAIL(status, ...) (error[0] = 0, say(__VA_ARGS__), (status))

// The value of a formula that overflows, or needs a size that is still unknown.
#define NONE INT64_MIN
static int64_t formula(int number, const int64_t *sizes);
static int64_t known(int64_t size) { return size < 0 ? NONE : size; }
static int64_t sum(int64_t a, int64_t b) { return a == NONE || b == NONE || __builtin_add_overflow(a, b, &a) ? NONE : a; }
static int64_t product(int64_t a, int64_t b) { return a == NONE || b == NONE || __builtin_mul_overflow(a, b, &a) ? NONE : a; }
static int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }

static int64_t quotient(int64_t a, int64_t b) {
    return a == NONE || b == NONE ? NONE : b == 0 ? 0 : a / b - (a % b != 0 && (a < 0) != (b < 0));
}

static int64_t modulo(int64_t a, int64_t b) {
    return a == NONE || b == NONE ? NONE : b == 0 ? 0 : a % b + (a % b != 0 && (a < 0) != (b < 0) ? b : 0);
}

#define LIST(type) struct { int count; const type *at; }
#define EACH(item, list) for (__typeof__(*(list).at) *item = (list).at; item && item < (list).at + (list).count; item++)

// `size` is the run-time size that it is, or -1.
typedef struct { int formula, size; } Dimension;
typedef struct { const char *name, *declaration; DLDataType dtype; LIST(Dimension) shape; } Port;
typedef struct { const char *role; LIST(Port) list; } Ports;
typedef struct { int slack; const char *message; LIST(int) sizes; } Check;

typedef void Function(void *const *buffers, const int64_t *sizes, int64_t task, char *scratch);
typedef struct { const char *symbol; int unit, tasks, scratch; unsigned threads[3]; LIST(int) sizes; } Kernel;

typedef enum { INPUT, PARAM, OUTPUT, BOUND, TEMPORARY, STORAGES } Storage;
// `sized_offset` is the formula of more bytes to add, or -1.
typedef struct { Storage storage; int number; int64_t offset; int sized_offset; } Argument;
typedef const char *Text;
// If there are `failures`, the argument `assertion` points at an `int64_t` code, or in a module of version 1 at a bool.
typedef struct { int kernel; LIST(Argument) arguments; int assertion; bool has_code; LIST(Text) failures; } Launch;
typedef struct { Storage own; LIST(int) slots; LIST(Launch) launches; } Phase;

__attribute__((visibility("hidden"))) extern const char package[] __asm__("tenweft_package");

// Bytes of the package.
typedef struct { size_t start, end; } Span;
