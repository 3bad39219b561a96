// How a function fails: it writes a message for its thread, and returns a status other than OK.

// The header gives users the same numbers.
enum { OK, INVALID, UNAVAILABLE, SYSTEM };

// Returns the status of `step` if that is a failure.
#define TRY(step) \
    do { \
        const int status_ = (step); \
        if (status_ != OK) return status_; \
    } while (0)

static _Thread_local char message[1024];

const char *tenweft_error(void) { return message; }

static void append(const char *format, va_list values) {
    const size_t used = strlen(message);
    vsnprintf(message + used, sizeof message - used, format, values);
}

// Appends to the thread's message.
__attribute__((format(printf, 1, 2))) static void say(const char *format, ...) {
    va_list values;
    va_start(values, format);
    append(format, values);
    va_end(values);
}

// Starts the thread's message afresh, and gives `status` back.
__attribute__((format(printf, 2, 3))) static int fail(int status, const char *format, ...) {
    message[0] = 0;
    va_list values;
    va_start(values, format);
    append(format, values);
    va_end(values);
    return status;
}
