// Prints the quota that an exported library would find if the working folder were the root of the file system.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <sched.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }
#define fopen(path, mode) fopen(&(path)[1], mode)

#include "cores.h"

int main(void) {
    const int64_t quota = quota_of_process();
    return quota == NO_QUOTA ? printf("none") < 0 : printf("%d", (int)quota) < 0;
}
