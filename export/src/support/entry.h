// What the functions of the library's interface call. The interface is compiled apart, so that its names can clash with
// none of the support code's.

typedef const DLTensor *const *Tensors;
typedef struct Bound Bound;
typedef void Parallel(void *context, int count, void (*work)(void *job, int index), void *job);

// Uses the params of `bound`, or else `given_params`, or else the params that were exported.
int tenweft_call(const Bound *bound, Tensors given_params, Tensors given_inputs, Tensors given_outputs);
int tenweft_shapes(Tensors given_params, Tensors given_inputs, Tensors given_outputs);
int tenweft_run(const Bound *bound, Tensors given_inputs, Tensors given_outputs);
int tenweft_bind(Tensors given_params, Bound **made);
void tenweft_free(Bound *bound);
const char *tenweft_error(void);
void tenweft_set_threads(int count, Parallel *parallel, void *context);
void tenweft_set_stream(void *stream);
