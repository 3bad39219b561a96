// Prints why the CUDA library `model` cannot run. It has one input and one output, of LENGTH floats each.
#include <stdio.h>

#include "model.h"

int main(void) {
    // The call fails before it uses these addresses.
    int64_t shape[] = {LENGTH};
    DLTensor x = {(void *)0x1000000, {kDLCUDA, 0}, 1, {kDLFloat, 32, 1}, shape, NULL, 0};
    DLTensor y = x;
    y.data = (void *)0x2000000;
    const int status = model(&x, &y);
    puts(model_error());
    return status != TENWEFT_UNAVAILABLE;
}
