// The cores that the library's threads may use, and how many of them it has the time of.

#ifndef __linux__
// How many threads can run at once: at least 1, and at most `most`.
static int usable_cores(int most) { return online_cores() < 1 ? 1 : least(online_cores(), most); }

// Only on Linux do new threads inherit the cores that OpenMP has bound their starter to.
static void give_all_cores(const Thread *threads, int count) {}
#else

// OpenMP binds no thread unless one of these is set. Without them OpenMP is not asked, since asking may start it.
static bool may_openmp_bind(void) {
    return getenv("OMP_PROC_BIND") || getenv("OMP_PLACES") || getenv("GOMP_CPU_AFFINITY") || getenv("KMP_AFFINITY");
}

// Adds all places of this OpenMP library to `cores`, if that library has bound the calling thread to `bound`.
static void add_places(void *openmp, const cpu_set_t *bound, cpu_set_t *cores) {
    int (*count_places)(void) = dlsym(openmp, "omp_get_num_places");
    int (*count_cores)(int) = dlsym(openmp, "omp_get_place_num_procs");
    void (*list_cores)(int, int *) = dlsym(openmp, "omp_get_place_proc_ids");
    int (*in_parallel)(void) = dlsym(openmp, "omp_in_parallel");
    if (!count_places || !count_cores || !list_cores || !in_parallel) return;
    for (int place = 0; place < count_places(); place++) {
        const int count = count_cores(place);
        int numbers[count + 1];
        list_cores(place, numbers);
        cpu_set_t of_place;
        CPU_ZERO(&of_place);
        for (int n = 0; n < count; n++) CPU_SET(numbers[n], &of_place);
        // Outside a parallel region OpenMP binds only to its first place. Any other narrowing is the program's own.
        if (place == 0 && !in_parallel() && !CPU_EQUAL(&of_place, bound)) return;
        CPU_OR(cores, cores, &of_place);
    }
}

// The calling thread's cores, as if OpenMP had not bound it. `runtime/src/os/linux/cores.rs` says why, and does the same.
static bool find_cores(cpu_set_t *cores) {
    if (sched_getaffinity(0, sizeof *cores, cores) != 0) return false;
    FILE *mappings = may_openmp_bind() ? fopen("/proc/self/maps", "re") : NULL;
    if (!mappings) return true;
    const cpu_set_t bound = *cores;
    char *line = NULL;
    size_t room = 0;
    while (getline(&line, &room, mappings) > 0) {
        line[strcspn(line, "\n")] = 0;
        const char *name = strrchr(line, '/');
        if (!name || !(strstr(name, "/libgomp") || strstr(name, "/libomp") || strstr(name, "/libiomp"))) continue;
        void *openmp = dlopen(strchr(line, '/'), RTLD_LAZY | RTLD_NOLOAD);
        if (!openmp) continue;
        add_places(openmp, &bound, cores);
        dlclose(openmp);
    }
    free(line);
    fclose(mappings);
    return true;
}

static void give_all_cores(const Thread *threads, int count) {
    cpu_set_t cores;
    if (!find_cores(&cores)) return;
    for (int n = 0; n < count; n++) pthread_setaffinity_np(threads[n], sizeof cores, &cores);
}

// A container or a service of systemd may see every core, and have the time of a few. Its cgroup says how many.
#define NO_QUOTA INT64_MAX

// Reads up to two numbers from a cgroup's file, and gives how many there were.
static int read_numbers(const char *folder, const char *name, long long *first, long long *second) {
    char *path;
    if (asprintf(&path, "%s/%s", folder, name) < 0) return 0;
    FILE *file = fopen(path, "re");
    free(path);
    if (!file) return 0;
    const int count = fscanf(file, "%lld %lld", first, second);
    fclose(file);
    return count;
}

// The whole cores that one cgroup has the time of. For no limit, version 2 writes `max` and version 1 writes -1.
static int64_t quota_of_group(const char *folder) {
    long long time, period, unused;
    const bool is_known = read_numbers(folder, "cpu.max", &time, &period) == 2
        || (read_numbers(folder, "cpu.cfs_quota_us", &time, &unused) == 1
            && read_numbers(folder, "cpu.cfs_period_us", &period, &unused) == 1);
    return is_known && time > 0 && period > 0 ? time / period : NO_QUOTA;
}

// The least quota of the cgroup `group` and of those above it, in a mount that shows the cgroup `root` at `mount_point`.
static int64_t quota_in_mount(const char *group, const char *root, const char *mount_point) {
    const size_t hidden = strcmp(root, "/") == 0 ? 0 : strlen(root);
    if (strncmp(group, root, hidden) != 0 || (group[hidden] != '/' && group[hidden] != 0)) return NO_QUOTA;
    char *folder;
    if (asprintf(&folder, "%s%s", mount_point, group + hidden) < 0) return NO_QUOTA;
    int64_t quota = quota_of_group(folder);
    while (true) {
        char *slash = strrchr(folder + strlen(mount_point), '/');
        if (!slash) break;
        *slash = 0;
        quota = least(quota, quota_of_group(folder));
    }
    free(folder);
    return quota;
}

// Whether a list such as `cpu,cpuacct` has the controller `cpu`. The list is overwritten.
static bool lists_cpu(char *controllers) {
    while (controllers) {
        if (strcmp(strsep(&controllers, ","), "cpu") == 0) return true;
    }
    return false;
}

// The quota of `group` in the hierarchy of version 2, or else in the one of version 1 that has the controller `cpu`.
static int64_t quota_in_hierarchy(const char *group, bool is_version_2) {
    FILE *mounts = fopen("/proc/self/mountinfo", "re");
    if (!mounts) return NO_QUOTA;
    int64_t quota = NO_QUOTA;
    char *line = NULL;
    size_t room = 0;
    // A line is: ID, parent's ID, device, root, mount point, options, any tags, `-`, type, source, the type's options.
    while (getline(&line, &room, mounts) > 0) {
        char *type = strstr(line, is_version_2 ? " - cgroup2 " : " - cgroup ");
        if (!type) continue;
        line[strcspn(line, "\n")] = 0;
        if (!is_version_2 && !lists_cpu(strrchr(type, ' ') + 1)) continue;
        char *rest = line;
        for (int skipped = 0; skipped < 3; skipped++) strsep(&rest, " ");
        const char *root = strsep(&rest, " ");
        const char *mount_point = strsep(&rest, " ");
        if (root && mount_point) quota = least(quota, quota_in_mount(group, root, mount_point));
    }
    free(line);
    fclose(mounts);
    return quota;
}

static int64_t quota_of_process(void) {
    // Some sandboxes have no /proc, and show a container its own cgroup here.
    FILE *groups = fopen("/proc/self/cgroup", "re");
    if (!groups) return quota_of_group("/sys/fs/cgroup");
    int64_t quota = NO_QUOTA;
    char *line = NULL;
    size_t room = 0;
    // A line is `ID:controllers:group`. The line of version 2 lists no controllers.
    while (getline(&line, &room, groups) > 0) {
        line[strcspn(line, "\n")] = 0;
        char *group = line;
        strsep(&group, ":");
        char *controllers = strsep(&group, ":");
        if (!group) continue;
        const bool is_version_2 = controllers[0] == 0;
        if (is_version_2 || lists_cpu(controllers)) quota = least(quota, quota_in_hierarchy(group, is_version_2));
    }
    free(line);
    fclose(groups);
    return quota;
}

static int usable_cores(int most) {
    cpu_set_t cores;
    int64_t count = find_cores(&cores) ? least(CPU_COUNT(&cores), most) : most;
    count = least(count, quota_of_process());
    return count < 1 ? 1 : count;
}
#endif
