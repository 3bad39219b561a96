// Checks the four products that `build` exports, or with an argument N times one at N x N x N.
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#include "matmul_nn.h"
#include "matmul_nt.h"
#include "matmul_tn.h"
#include "matmul_tt.h"

static DLTensor matrix(int64_t rows, int64_t columns) {
    // A cache line's alignment is not needed, but is faster.
    float *data = aligned_alloc(64, (rows * columns / 16 + 1) * 64);
    int64_t *shape = malloc(2 * sizeof *shape);
    shape[0] = rows, shape[1] = columns;
    for (int64_t at = 0; at < rows * columns; at++) data[at] = (float)rand() / (float)RAND_MAX - 0.5f;
    return (DLTensor){.data = data, .device = {kDLCPU, 0}, .ndim = 2, .dtype = {kDLFloat, 32, 1}, .shape = shape};
}

static void release(DLTensor tensor) { free(tensor.data), free(tensor.shape); }

static double element(DLTensor tensor, int is_transposed, int64_t row, int64_t column) {
    return ((float *)tensor.data)[is_transposed ? column * tensor.shape[1] + row : row * tensor.shape[1] + column];
}

static int is_right(int transpose_a, int transpose_b, int64_t m, int64_t k, int64_t n) {
    int (*const products[2][2])(const DLTensor *, const DLTensor *, DLTensor *) = {{matmul_nn, matmul_nt}, {matmul_tn, matmul_tt}};
    DLTensor a = transpose_a ? matrix(k, m) : matrix(m, k), b = transpose_b ? matrix(n, k) : matrix(k, n), c = matrix(m, n);
    int right = products[transpose_a][transpose_b](&a, &b, &c) == 0;
    for (int64_t at = 0; at < m * n; at++) {
        double want = 0;
        for (int64_t step = 0; step < k; step++) want += element(a, transpose_a, at / n, step) * element(b, transpose_b, step, at % n);
        right &= fabs(((float *)c.data)[at] - want) <= 1e-4;
    }
    release(a), release(b), release(c);
    return right;
}

static double now(void) {
    struct timespec time;
    timespec_get(&time, TIME_UTC);
    return (double)time.tv_sec * 1e6 + (double)time.tv_nsec / 1e3;
}

static int compare(const void *a, const void *b) { return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b); }

static int print_median_time(int64_t size) {
    static double times[1000000];
    DLTensor a = matrix(size, size), b = matrix(size, size), c = matrix(size, size);
    size_t count = 0;
    for (const double end = now() + 5e5; count < sizeof times / sizeof *times && now() < end; count++) {
        const double start = now();
        if (matmul_nn(&a, &b, &c) != 0) return fprintf(stderr, "%s\n", matmul_nn_error()), 1;
        times[count] = now() - start;
    }
    qsort(times, count, sizeof *times, compare);
    return printf("%.1f microseconds\n", times[count / 2]), 0;
}

int main(int count, char **arguments) {
    if (count > 1) return print_median_time(atoi(arguments[1]));
    const int64_t sizes[][3] = {{1, 1, 1}, {5, 0, 3}, {0, 4, 3}, {7, 13, 19}, {64, 784, 128}, {201, 333, 97}};
    for (int which = 0; which < 4; which++) {
        for (size_t own = 0; own < sizeof sizes / sizeof *sizes; own++) {
            if (!is_right(which / 2, which % 2, sizes[own][0], sizes[own][1], sizes[own][2])) return printf("product %d is wrong\n", which), 1;
        }
    }
    DLTensor a = matrix(2, 3), b = matrix(4, 5), c = matrix(2, 5);
    const int status = matmul_nn(&a, &b, &c);
    return printf("all are right\na wrong shape gives %d: %s\n", status, matmul_nn_error()), 0;
}
