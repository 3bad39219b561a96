// Prints the quota that an exported library would find if the working folder were the root of the file system.
#include "unix.h"

static int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }
#define fopen(path, mode) fopen(&(path)[1], mode)

#include "cores.h"

int main(void) {
    const int64_t quota = quota_of_process();
    return quota == NO_QUOTA ? printf("none") < 0 : printf("%d", (int)quota) < 0;
}
