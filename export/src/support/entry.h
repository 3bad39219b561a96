// What the library's own functions call. They are compiled apart, so that their names can clash with no others.

typedef const DLTensor *const *Tensors;
typedef struct Bound Bound;
typedef void Parallel(void *context, int count, void (*work)(void *job, int index), void *job);

// With the params of `bound`, or else with `weights`, or else as exported.
int tenweft_call(const Bound *bound, Tensors weights, Tensors given, Tensors results);
int tenweft_shapes(Tensors weights, Tensors given, Tensors results);
int tenweft_run(const Bound *bound, Tensors given, Tensors results);
int tenweft_bind(Tensors weights, Bound **made);
void tenweft_free(Bound *bound);
const char *tenweft_error(void);
void tenweft_set_threads(int count, Parallel *parallel, void *context);
void tenweft_set_stream(void *stream);
