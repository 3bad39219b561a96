// Calls the exported digits model from several threads at once, while the library runs workers of its own.
// Prints how many digits each caller got right, and then how many threads the process had afterwards.
#include <stdio.h>
#include <stdlib.h>

#include "digits.h"

#ifdef _WIN32
#include <windows.h>
// This needs the types of the former.
#include <tlhelp32.h>
#else
#include <pthread.h>
#endif

enum { IMAGES = 1000, CALLERS = 3, WORKERS = 3 };
static uint8_t images[IMAGES * 28 * 28], labels[IMAGES];
static float logits[IMAGES * 10];

#define TENSOR(data, code, bits, rank, ...) \
    (&(DLTensor){data, {kDLCPU, 0}, rank, {code, bits, 1}, (int64_t[]){__VA_ARGS__}})

static void read_file(const char *name, void *to, size_t bytes) {
    FILE *file = fopen(name, "rb");
    if (!file || fread(to, 1, bytes, file) != bytes) exit(2);
    fclose(file);
}

static void classify(int64_t *right) {
    uint8_t first_labels[20];
    int64_t first_digits[20];
    float distance;
    for (int call = 0; call < 20; call++) {
        const int status = digits(TENSOR(images, kDLUInt, 8, 3, IMAGES, 28, 28), TENSOR(labels, kDLUInt, 8, 1, IMAGES),
                                  TENSOR(logits, kDLFloat, 32, 2, IMAGES, 10), TENSOR(first_labels, kDLUInt, 8, 1, 20),
                                  TENSOR(first_digits, kDLInt, 64, 1, 20), TENSOR(right, kDLInt, 64, 0, 0),
                                  TENSOR(&distance, kDLFloat, 32, 0, 0));
        if (status != TENWEFT_OK || !(distance < 1e-4)) {
            fprintf(stderr, "status %d, distance %g: %s\n", status, distance, digits_error());
            exit(1);
        }
    }
}

#ifdef _WIN32
static DWORD caller(void *right) { return classify(right), 0; }

static void call_side_by_side(int64_t *right) {
    HANDLE threads[CALLERS];
    for (int n = 0; n < CALLERS; n++) threads[n] = CreateThread(NULL, 0, caller, &right[n], 0, NULL);
    WaitForMultipleObjects(CALLERS, threads, TRUE, INFINITE);
}

static void print_thread_count(void) {
    HANDLE snapshot = CreateToolhelp32Snapshot(TH32CS_SNAPTHREAD, 0);
    THREADENTRY32 thread = {.dwSize = sizeof thread};
    int count = 0;
    for (BOOL has_one = Thread32First(snapshot, &thread); has_one; has_one = Thread32Next(snapshot, &thread)) {
        count += thread.th32OwnerProcessID == GetCurrentProcessId();
    }
    printf("%d threads", count);
}
#else
static void *caller(void *right) { return classify(right), NULL; }

static void call_side_by_side(int64_t *right) {
    pthread_t threads[CALLERS];
    for (int n = 0; n < CALLERS; n++) pthread_create(&threads[n], NULL, caller, &right[n]);
    for (int n = 0; n < CALLERS; n++) pthread_join(threads[n], NULL);
}

static void print_thread_count(void) {}
#endif

int main(void) {
    read_file("images", images, sizeof images);
    read_file("labels", labels, sizeof labels);
    read_file("pytorch_logits", logits, sizeof logits);
    digits_set_threads(1 + WORKERS, NULL, NULL);
    int64_t right[CALLERS];
    call_side_by_side(right);
    for (int n = 0; n < CALLERS; n++) printf("%d ", (int)right[n]);
    print_thread_count();
    // This waits for the workers to end.
    digits_set_threads(1, NULL, NULL);
    return digits(NULL, NULL, NULL, NULL, NULL, NULL, NULL) != TENWEFT_INVALID;
}
