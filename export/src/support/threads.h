// Runs a launch's tasks on the caller and on other threads, as `runtime/src/backends/cpu/team.rs` does.
//
// A seat is one thread's place in the team, and the caller has seat 0. Each seat is dealt the same share of the tasks
// every time, and whoever is done takes from the others, so a thread that is late holds nobody up. A share counts units,
// which are runs of tasks.

#define MAX_THREADS 256
// How long a worker waits for the next launch before it sleeps: several times what it costs to wake a worker.
#define SPIN_NANOSECONDS 200000
// How often an idle worker looks at its share between two readings of the clock.
#define LOOKS_PER_READING 64
// How often the caller looks for the end of a launch before it offers its core to other threads.
#define LOOKS_PER_YIELD 4096
// Keeps a value off its neighbours' cache lines, which are fetched in pairs.
#define APART _Alignas(128)

// A thread's floating-point mode: how it rounds, and whether it flushes subnormals to zero. Any thread may run any task,
// so a result has the same bits on every call only if all use the caller's mode.
#if defined(__x86_64__)
// The low six bits of MXCSR only record which exceptions have happened.
#define FLOAT_CONTROL_BITS (~UINT64_C(0x3f))
static uint64_t read_float_state(void) { return __builtin_ia32_stmxcsr(); }
static void write_float_state(uint64_t state) { __builtin_ia32_ldmxcsr(state); }
#elif defined(__aarch64__)
#define FLOAT_CONTROL_BITS UINT64_MAX
static uint64_t read_float_state(void) {
    uint64_t state;
    __asm__ volatile("mrs %0, fpcr" : "=r"(state));
    return state;
}
static void write_float_state(uint64_t state) { __asm__ volatile("msr fpcr, %0" : : "r"(state) : "memory"); }
#else
// On other architectures each thread keeps its own mode.
#define FLOAT_CONTROL_BITS 0
static uint64_t read_float_state(void) { return 0; }
static void write_float_state(uint64_t state) {}
#endif

// The units of a seat that nobody has claimed, and the number of seats that their launch uses. Both are in one word,
// so that a thread that is late from a wider launch is refused in the same step in which it would have claimed.
#define UNIT_BITS 24
#define MAX_UNITS ((1 << UNIT_BITS) - 1)
typedef struct { int64_t first, end, seats; } Share;

static uint64_t pack_share(Share share) {
    return (uint64_t)share.seats << 2 * UNIT_BITS | (uint64_t)share.first << UNIT_BITS | share.end;
}

static Share unpack_share(uint64_t word) {
    return (Share){.first = word >> UNIT_BITS & MAX_UNITS, .end = word & MAX_UNITS, .seats = word >> 2 * UNIT_BITS};
}

// All tasks of one kernel.
struct Work {
    Function *function;
    void *const *buffers;
    const int64_t *sizes;
    int64_t tasks;
    // Each seat has `scratch_bytes` of the memory at `scratch`.
    char *scratch;
    size_t scratch_bytes;
    // `deal` fills in these two. A unit has several tasks only if there are more tasks than a share can count.
    int64_t tasks_per_unit;
    uint64_t float_mode;
};

// Work that has been dealt out.
typedef struct {
    struct { APART _Atomic uint64_t word; } shares[MAX_THREADS];
    // The number of units that are done.
    APART _Atomic int64_t finished;
    APART _Atomic int seats;
    // Only holders of an unfinished unit read this.
    struct Work work;
} Job;

static struct {
    Job job;
    // Whether a caller is using the team. Other callers then work alone.
    APART atomic_bool is_taken;
    // The number of workers that wait for `alarm`.
    atomic_int sleepers;
    APART atomic_bool is_ending;
    Mutex lock;
    Condition alarm;
    // Counts the alarms, so that a sleeper can tell one from a spurious wakeup.
    unsigned alarms;
    // The first `started` of these are running, in the seats from 1 on.
    Thread workers[MAX_THREADS];
    int started;
    // The most threads that run a launch. It is 0 until the first call.
    _Atomic int count;
    // Whether the system has refused a thread, after which no more are asked for.
    bool was_refused;
    // The user's callback, which takes the workers' place if it is set, and its first argument.
    Parallel *parallel;
    void *context;
} team = {.lock = UNLOCKED_MUTEX, .alarm = NEW_CONDITION};

static void pause_briefly(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

static int default_thread_count(void) {
    const char *chosen = getenv("RAYON_NUM_THREADS");
    if (chosen && atoi(chosen) > 0) return least(atoi(chosen), MAX_THREADS);
    return usable_cores(MAX_THREADS);
}

static void run_tasks(const struct Work *work, int64_t first, int64_t end, int seat) {
    for (int64_t task = first; task < end; task++) {
        work->function(work->buffers, work->sizes, task, work->scratch + seat * work->scratch_bytes);
    }
}

static void run_units(const struct Work *work, int64_t first, int64_t count, int seat) {
    const uint64_t before = read_float_state();
    const bool is_other_mode = (before & FLOAT_CONTROL_BITS) != work->float_mode;
    if (is_other_mode) write_float_state(work->float_mode);
    const int64_t end = least((first + count) * work->tasks_per_unit, work->tasks);
    run_tasks(work, first * work->tasks_per_unit, end, seat);
    if (is_other_mode) write_float_state(before);
}

// Takes a quarter of what is left of the share of `owner`: from the front for the owner, and from the back for others.
// Gives the number of units, which start at `first`.
static int64_t claim(Job *job, int owner, int seat, int64_t *first) {
    uint64_t word = job->shares[owner].word;
    while (true) {
        Share left = unpack_share(word);
        if (left.first == left.end || seat >= left.seats) return 0;
        const int64_t count = (left.end - left.first + 3) / 4;
        if (seat == owner) {
            *first = left.first;
            left.first += count;
        } else {
            left.end -= count;
            *first = left.end;
        }
        if (atomic_compare_exchange_weak(&job->shares[owner].word, &word, pack_share(left))) return count;
    }
}

// Runs the seat's share, and then what is left of the others'.
static void work_on(void *opaque, int seat) {
    Job *job = opaque;
    const int seats = atomic_load_explicit(&job->seats, memory_order_relaxed);
    for (int step = 0; step < seats; step++) {
        int64_t done = 0;
        const int owner = (seat + step) % seats;
        while (true) {
            int64_t first;
            const int64_t count = claim(job, owner, seat, &first);
            if (count == 0) break;
            run_units(&job->work, first, count, seat);
            done += count;
        }
        if (done > 0) job->finished += done;
    }
}

static bool has_share(int seat) {
    const Share share = unpack_share(team.job.shares[seat].word);
    return share.first != share.end;
}

// Works in the seat until no launch has come for SPIN_NANOSECONDS.
static void spin(int seat) {
    int64_t idle_since = nanoseconds();
    while (nanoseconds() - idle_since < SPIN_NANOSECONDS) {
        for (int look = 0; look < LOOKS_PER_READING && !has_share(seat); look++) pause_briefly();
        if (has_share(seat)) {
            work_on(&team.job, seat);
            idle_since = nanoseconds();
        }
    }
}

static void sleep_until_needed(int seat) {
    lock_mutex(&team.lock);
    team.sleepers++;
    const unsigned alarms_before = team.alarms;
    while (team.alarms == alarms_before && !team.is_ending && !has_share(seat)) {
        await_condition(&team.alarm, &team.lock);
    }
    team.sleepers--;
    unlock_mutex(&team.lock);
}

// The life of a worker. Its argument is the number of its seat.
static ThreadResult serve(void *opaque) {
    const int seat = (intptr_t)opaque;
    while (!team.is_ending) {
        spin(seat);
        sleep_until_needed(seat);
    }
    return 0;
}

static void wake_workers(void) {
    lock_mutex(&team.lock);
    team.alarms++;
    wake_all(&team.alarm);
    unlock_mutex(&team.lock);
}

// If the system refuses a thread, launches go on with the others.
static void start_workers(int count) {
    const int first = team.started;
    while (team.started < count) {
        team.was_refused = !start_thread(&team.workers[team.started], serve, (void *)(intptr_t)(team.started + 1));
        if (team.was_refused) break;
        team.started++;
    }
    give_all_cores(team.workers + first, team.started - first);
}

static void end_workers(void) {
    team.is_ending = true;
    wake_workers();
    while (team.started > 0) {
        team.started--;
        join_thread(team.workers[team.started]);
    }
    team.is_ending = false;
    team.was_refused = false;
}

// A forked child has none of its parent's other threads.
static void forget_workers(void) {
    memset(&team.job, 0, sizeof team.job);
    team.started = 0;
    team.sleepers = 0;
    team.is_taken = false;
    team.was_refused = false;
    team.lock = (Mutex)UNLOCKED_MUTEX;
    team.alarm = (Condition)NEW_CONDITION;
}

void tenweft_set_threads(int count, Parallel *parallel, void *context) {
    end_workers();
    team.count = count < 1 ? default_thread_count() : least(count, MAX_THREADS);
    team.parallel = parallel;
    team.context = context;
}

// The number is found at the first call, and not as the library loads, when OpenMP may not be ready to be asked.
static void count_threads_once(void) {
    int unknown = 0;
    if (team.count == 0) atomic_compare_exchange_strong(&team.count, &unknown, default_thread_count());
}

// Shares the tasks out among the first `seats` seats, and gives the number of units.
static int64_t deal(Job *job, struct Work work, int seats) {
    work.tasks_per_unit = (work.tasks - 1) / MAX_UNITS + 1;
    work.float_mode = read_float_state() & FLOAT_CONTROL_BITS;
    const int64_t units = (work.tasks - 1) / work.tasks_per_unit + 1;
    job->work = work;
    job->finished = 0;
    job->seats = seats;
    for (int seat = seats - 1; seat >= 0; seat--) {
        const int64_t first = (units * seat + seats - 1) / seats;
        const int64_t end = (units * (seat + 1) + seats - 1) / seats;
        job->shares[seat].word = pack_share((Share){first, end, seats});
    }
    return units;
}

// A job is large, so this function is kept out of the stack frames of other launches.
__attribute__((noinline)) static void run_in_callback(struct Work work, int seats) {
    Job job;
    deal(&job, work, seats);
    team.parallel(team.context, seats, work_on, &job);
    // Nothing is left, unless the callback ran nothing.
    work_on(&job, 0);
}

static void wait_for_units(int64_t units) {
    for (unsigned look = 1; team.job.finished != units; look++) {
        if (look % LOOKS_PER_YIELD == 0) {
            // The thread that we wait for may need this core.
            yield_core();
        } else {
            pause_briefly();
        }
    }
}

// The caller must have taken the team.
static void run_on_team(struct Work work, int seats) {
    if (team.started < team.count - 1 && !team.was_refused) start_workers(team.count - 1);
    const int64_t units = deal(&team.job, work, least(seats, team.started + 1));
    if (team.sleepers > 0) wake_workers();
    work_on(&team.job, 0);
    wait_for_units(units);
}

// Uses only the seats, and so the scratch areas, below both `work.tasks` and `team.count`.
static void run_in_parallel(struct Work work) {
    const int seats = least(team.count, work.tasks);
    if (seats > 1 && team.parallel) {
        run_in_callback(work, seats);
    } else if (seats > 1 && !atomic_exchange(&team.is_taken, true)) {
        run_on_team(work, seats);
        team.is_taken = false;
    } else {
        run_tasks(&work, 0, work.tasks, 0);
    }
}
