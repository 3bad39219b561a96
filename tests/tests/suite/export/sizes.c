// Calls the model of `sized_model` in `export.rs` with the length that is given, and prints its result.
#include <stdio.h>
#include <stdlib.h>

#include "sized.h"

int main(int count, char **arguments) {
    int64_t shape[] = {4, atoi(arguments[1])};
    float *values = malloc(4 * shape[1] * sizeof(float) + 1), result;
    // As `value` in `calls.c`, with the seed 1.
    for (int at = 0; at < 4 * shape[1]; at++) values[at] = (at * 7 + 3 + at / 11) % 5 - 2;
    DLTensor x = {values, {kDLCPU, 0}, 2, {kDLFloat, 32, 1}, shape, NULL, 0};
    DLTensor y = {&result, {kDLCPU, 0}, 0, {kDLFloat, 32, 1}, NULL, NULL, 0};
    if (sized(&x, &y)) return puts(sized_error()), 1;
    printf("%.0f", result);
}
