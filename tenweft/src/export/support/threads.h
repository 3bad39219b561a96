// Runs a launch's tasks on the caller and on other threads, as `runtime/src/cpu/team.rs` does. Each seat is dealt the
// same share every time, and whoever is done takes from the others, so a thread that is late holds nobody up.

#define MAX_THREADS 256
#define SPIN_NANOSECONDS 200000

typedef struct {
    // The units that nobody has claimed: the first in the high half, and the end in the low half.
    struct { _Alignas(128) _Atomic uint64_t range; } shares[MAX_THREADS];
    _Alignas(128) _Atomic int64_t finished;
    _Alignas(128) _Atomic int seats;
    // Read only by holders of an unfinished unit.
    struct Work {
        Function *function;
        void *const *buffers;
        const int64_t *sizes;
        int64_t tasks, per_unit;
        char *scratch;
        size_t scratch_bytes;
    } work;
} Job;

static struct {
    Job job;
    _Alignas(128) atomic_bool is_taken;
    atomic_int sleepers;
    _Alignas(128) atomic_bool is_ending;
    pthread_mutex_t lock;
    pthread_cond_t alarm;
    unsigned alarms;
    pthread_t workers[MAX_THREADS];
    int started, count;
    Parallel *parallel;
    void *context;
} team = {.lock = PTHREAD_MUTEX_INITIALIZER, .alarm = PTHREAD_COND_INITIALIZER};

static void pause_briefly(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

static int64_t nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * INT64_C(1000000000) + now.tv_nsec;
}

static int default_thread_count(void) {
    const char *chosen = getenv("RAYON_NUM_THREADS");
    if (chosen && atoi(chosen) > 0) return least(atoi(chosen), MAX_THREADS);
    cpu_set_t allowed;
    int64_t count = sched_getaffinity(0, sizeof allowed, &allowed) == 0 ? CPU_COUNT(&allowed) : MAX_THREADS;
    // A container may see every core, and have the time of a few.
    FILE *limit = fopen("/sys/fs/cgroup/cpu.max", "re");
    long quota, period;
    if (limit && fscanf(limit, "%ld %ld", &quota, &period) == 2 && period > 0) count = least(count, quota / period);
    if (limit) fclose(limit);
    return count < 1 ? 1 : least(count, MAX_THREADS);
}

static void run_tasks(const struct Work *work, int64_t first, int64_t end, int seat) {
    for (int64_t task = first; task < end; task++) {
        work->function(work->buffers, work->sizes, task, work->scratch + seat * work->scratch_bytes);
    }
}

// Runs the seat's share from the front, and then what is left of the others' from the back.
static void work_on(void *opaque, int own) {
    Job *job = opaque;
    const int seats = atomic_load_explicit(&job->seats, memory_order_relaxed);
    for (int step = 0; step < seats; step++) {
        _Atomic uint64_t *share = &job->shares[(own + step) % seats].range;
        int64_t done = 0;
        for (uint64_t range = *share; range >> 32 != (uint32_t)range;) {
            const int64_t count = ((uint32_t)range - (range >> 32) + 3) / 4;
            if (!atomic_compare_exchange_weak(share, &range, step == 0 ? range + (count << 32) : range - count)) continue;
            const int64_t first = step == 0 ? (int64_t)(range >> 32) : (uint32_t)range - count, unit = job->work.per_unit;
            run_tasks(&job->work, first * unit, least((first + count) * unit, job->work.tasks), own);
            done += count;
            range = *share;
        }
        if (done > 0) job->finished += done;
    }
}

static bool has_share(int seat) {
    const uint64_t range = team.job.shares[seat].range;
    return range >> 32 != (uint32_t)range;
}

static void *serve(void *opaque) {
    const int seat = (intptr_t)opaque;
    while (!team.is_ending) {
        for (int64_t idle_since = nanoseconds(); nanoseconds() - idle_since < SPIN_NANOSECONDS;) {
            for (int spin = 0; spin < 64 && !has_share(seat); spin++) pause_briefly();
            if (has_share(seat)) work_on(&team.job, seat), idle_since = nanoseconds();
        }
        pthread_mutex_lock(&team.lock);
        team.sleepers++;
        for (const unsigned seen = team.alarms; team.alarms == seen && !team.is_ending && !has_share(seat);) {
            pthread_cond_wait(&team.alarm, &team.lock);
        }
        team.sleepers--;
        pthread_mutex_unlock(&team.lock);
    }
    return NULL;
}

static void wake_workers(void) {
    pthread_mutex_lock(&team.lock);
    team.alarms++;
    pthread_cond_broadcast(&team.alarm);
    pthread_mutex_unlock(&team.lock);
}

// If the system refuses a thread, the others take its share. Signals are left to the program's own threads.
static void start_workers(int count) {
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    while (team.started < count) {
        if (pthread_create(&team.workers[team.started], NULL, serve, (void *)(intptr_t)(team.started + 1)) != 0) break;
        team.started++;
    }
    pthread_sigmask(SIG_SETMASK, &before, NULL);
}

static void end_workers(void) {
    team.is_ending = true;
    wake_workers();
    while (team.started > 0) pthread_join(team.workers[--team.started], NULL);
    team.is_ending = false;
}

// A forked child has none of its parent's other threads.
static void forget_workers(void) {
    memset(&team.job, 0, sizeof team.job);
    team.started = 0, team.sleepers = 0, team.is_taken = false;
    team.lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
    team.alarm = (pthread_cond_t)PTHREAD_COND_INITIALIZER;
}

void tenweft_set_threads(int count, Parallel *parallel, void *context) {
    end_workers();
    team.count = count < 1 ? default_thread_count() : least(count, MAX_THREADS);
    team.parallel = parallel;
    team.context = context;
}

// Gives the number of units.
static int64_t deal(Job *job, struct Work work) {
    work.per_unit = (work.tasks - 1) / UINT32_MAX + 1;
    const uint64_t units = (work.tasks - 1) / work.per_unit + 1, seats = team.count;
    job->work = work;
    job->finished = 0;
    job->seats = seats;
    for (int seat = seats - 1; seat >= 0; seat--) {
        job->shares[seat].range = (units * seat + seats - 1) / seats << 32 | (units * (seat + 1) + seats - 1) / seats;
    }
    return units;
}

__attribute__((noinline)) static void run_in_callback(struct Work work) {
    Job job;
    deal(&job, work);
    team.parallel(team.context, least(team.count, work.tasks), work_on, &job);
    // Nothing is left, unless the callback ran nothing.
    work_on(&job, 0);
}

static void run_in_parallel(struct Work work) {
    const bool is_worth_it = work.tasks > 1 && team.count > 1;
    if (is_worth_it && team.parallel) return run_in_callback(work);
    if (!is_worth_it || atomic_exchange(&team.is_taken, true)) return run_tasks(&work, 0, work.tasks, 0);
    if (team.started < team.count - 1) start_workers(team.count - 1);
    const int64_t units = deal(&team.job, work);
    if (team.sleepers > 0) wake_workers();
    work_on(&team.job, 0);
    // The thread that we wait for may need this core.
    for (unsigned spin = 1; team.job.finished != units; spin++) spin % 4096 ? pause_briefly() : (void)sched_yield();
    team.is_taken = false;
}
