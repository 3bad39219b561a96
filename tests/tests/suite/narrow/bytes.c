// Calls an exported product of bytes, and counts the results that differ from plain sums.
#include <stdio.h>

#include "product.h"

enum { ROWS = 20, DEPTH = 70, COLUMNS = 33 };

static DLTensor matrix(void *data, DLDataType dtype, int64_t *shape) {
    return (DLTensor){.data = data, .device = {kDLCPU, 0}, .ndim = 2, .dtype = dtype, .shape = shape};
}

int main(void) {
    static uint8_t a[ROWS][DEPTH];
    static int8_t b[DEPTH][COLUMNS];
    static int32_t y[ROWS][COLUMNS];
    for (int k = 0; k < DEPTH; k++) {
        for (int i = 0; i < ROWS; i++) a[i][k] = i == 0 ? 255 : i * 37 + k * k;
        for (int j = 0; j < COLUMNS; j++) b[k][j] = j == 0 ? -128 : j * j + k * 59;
    }
    DLTensor left = matrix(a, (DLDataType){kDLUInt, 8, 1}, (int64_t[]){ROWS, DEPTH});
    DLTensor right = matrix(b, (DLDataType){kDLInt, 8, 1}, (int64_t[]){DEPTH, COLUMNS});
    DLTensor result = matrix(y, (DLDataType){kDLInt, 32, 1}, (int64_t[]){ROWS, COLUMNS});
    if (product(&left, &right, &result) != 0) return puts(product_error()) < 0;

    int wrong = 0;
    for (int at = 0; at < ROWS * COLUMNS; at++) {
        int32_t sum = 0;
        for (int k = 0; k < DEPTH; k++) sum += a[at / COLUMNS][k] * b[k][at % COLUMNS];
        wrong += sum != y[at / COLUMNS][at % COLUMNS];
    }
    printf("%d of %d are wrong\n", wrong, ROWS * COLUMNS);
    return 0;
}
