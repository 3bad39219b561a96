// Gives the exported library `numbers` as many doubles from the file `x` as the argument says, and prints the bits of its results.
#include <stdio.h>
#include <stdlib.h>

#include "numbers.h"

int main(int count, char **arguments) {
    int64_t inputs = atoi(arguments[1]), outputs = 3 * inputs;
    double *x = malloc(inputs * sizeof *x);
    unsigned long long *y = malloc(outputs * sizeof *y);
    if (fread(x, sizeof *x, inputs, fopen("x", "rb")) != inputs) return 1;
    DLTensor in = {x, {kDLCPU, 0}, 1, {kDLFloat, 64, 1}, &inputs}, out = {y, {kDLCPU, 0}, 1, {kDLFloat, 64, 1}, &outputs};
    if (numbers(&in, &out) != TENWEFT_OK) return 1;
    for (int n = 0; n < outputs; n++) printf("%llu ", y[n]);
}
