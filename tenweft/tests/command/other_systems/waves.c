// Prints the bits of the sine, the cosine and the tangent of each argument, as the exported library `waves` gives them.
#include <stdio.h>
#include <stdlib.h>

#include "waves.h"

int main(int count, char **arguments) {
    for (int n = 1; n < count; n++) {
        double x = strtod(arguments[n], NULL);
        union { double number; unsigned long long bits; } y[3];
        int64_t one = 1, three = 3;
        DLTensor in = {&x, {kDLCPU, 0}, 1, {kDLFloat, 64, 1}, &one}, out = {y, {kDLCPU, 0}, 1, {kDLFloat, 64, 1}, &three};
        if (waves(&in, &out) != TENWEFT_OK) return 1;
        printf("%llu %llu %llu ", y[0].bits, y[1].bits, y[2].bits);
    }
}
