// Prints what the exported ONNX model `sums` makes of two rows.
#include <stdio.h>

#include "sums.h"

int main(void) {
    float x[] = {1, 2, 1, 1}, y[2];
    int64_t axes[] = {1}, matrix[] = {2, 2}, one[] = {1}, rows[1];
    DLTensor in_x = {x, {kDLCPU, 0}, 2, {kDLFloat, 32, 1}, matrix};
    DLTensor in_axes = {axes, {kDLCPU, 0}, 1, {kDLInt, 64, 1}, one};
    DLTensor out = {.data = y, .ndim = 1, .shape = rows};
    // The model's other output has a size that comes from data.
    int64_t places[8], shape[2];
    DLTensor out_places = {.data = places, .ndim = 2, .shape = shape};
    if (sums_shapes(&in_x, &in_axes, &out, &out_places) != TENWEFT_OK || sums(&in_x, &in_axes, &out, &out_places) != TENWEFT_OK) {
        return fputs(sums_error(), stderr), 1;
    }
    printf("%g %g", y[0], y[1]);
}
