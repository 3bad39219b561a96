// Checks an exported library's team by itself, with kernels that report what they meet.
#include "unix.h"

typedef void Function(void *const *buffers, const int64_t *sizes, int64_t task, char *scratch);
typedef void Parallel(void *context, int count, void (*work)(void *job, int index), void *job);
static int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }

#include "cores.h"
#include "threads.h"

#define CHECK(holds) ((holds) ? (void)0 : (printf("line %d fails\n", __LINE__), exit(1)))
enum { THREADS = 4 };
#if defined(__x86_64__)
#define FLUSH_TO_ZERO (1 << 15)
#else
#define FLUSH_TO_ZERO (1 << 24)
#endif

// A seat's scratch is one byte, so its address tells the seat.
static char scratch[THREADS];
static atomic_int arrived, highest_seat, flushed;

static bool flushes(void) {
    volatile float smallest_normal = 0x1p-126f;
    volatile float half = smallest_normal / 2;
    return half == 0;
}

static void note_seat(void *const *buffers, const int64_t *sizes, int64_t task, char *area) {
    if (area - scratch > highest_seat) highest_seat = area - scratch;
    arrived++;
}

// No task ends before all have begun, so each runs on another thread.
static void meet(void *const *buffers, const int64_t *sizes, int64_t task, char *area) {
    flushed += flushes();
    arrived++;
    while (arrived < THREADS) sched_yield();
}

static void launch(Function *function, int64_t tasks) {
    arrived = highest_seat = flushed = 0;
    run_in_parallel((struct Work){.function = function, .tasks = tasks, .scratch = scratch, .scratch_bytes = 1});
    CHECK(arrived == tasks);
}

// A pool in which every thread comes to the launch, the last first, as workers that are late from a wider one do.
static void with_latecomers(void *context, int count, void (*work)(void *, int), void *job) {
    for (int seat = THREADS - 1; seat >= 0; seat--) work(job, seat);
}

typedef struct { void (*work)(void *, int); void *job; int seat; } Order;

static void *follow(void *opaque) {
    const Order *order = opaque;
    write_float_state(read_float_state() & ~FLUSH_TO_ZERO);
    order->work(order->job, order->seat);
    CHECK(!flushes());
    return NULL;
}

// A pool whose threads keep subnormals, and expect to do so afterwards.
static void with_own_threads(void *context, int count, void (*work)(void *, int), void *job) {
    pthread_t threads[THREADS];
    Order orders[THREADS];
    for (int seat = 0; seat < count; seat++) {
        orders[seat] = (Order){work, job, seat};
        CHECK(pthread_create(&threads[seat], NULL, follow, &orders[seat]) == 0);
    }
    for (int seat = 0; seat < count; seat++) pthread_join(threads[seat], NULL);
}

static void check_float_modes(Parallel *pool) {
    const uint64_t usual = read_float_state();
    tenweft_set_threads(THREADS, pool, NULL);
    for (int round = 0; round < 4; round++) {
        const bool is_flushing = round % 2;
        write_float_state(is_flushing ? usual | FLUSH_TO_ZERO : usual);
        launch(meet, THREADS);
        CHECK(flushed == (is_flushing ? THREADS : 0));
    }
    write_float_state(usual);
}

int main(void) {
    // A task that waits for a thread that never comes must not hang the suite.
    alarm(300);
    check_float_modes(NULL);
    check_float_modes(with_own_threads);
    tenweft_set_threads(THREADS, with_latecomers, NULL);
    for (int tasks = 1; tasks <= THREADS + 1; tasks++) {
        launch(note_seat, tasks);
        CHECK(highest_seat == least(tasks, THREADS) - 1);
    }
    return 0;
}
