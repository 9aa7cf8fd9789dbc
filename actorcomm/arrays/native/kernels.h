/* Element-wise reductions over several inputs, and a copy that bypasses the cache. */
#ifndef ACTORCOMM_KERNELS_H
#define ACTORCOMM_KERNELS_H

#include <stddef.h>

/* Combines `count` inputs, one or more, in their order. `target` may be one of them, but must not
 * overlap any in another way. With `stream` it is 16-byte aligned, and bypasses the cache. */
typedef void Kernel(char *target, const char *const *inputs, size_t count, size_t nbytes,
                    int stream);

typedef struct {
    const char *name; /* "op:dtype", as numpy names the dtype */
    Kernel *run;
} NamedKernel;

extern const NamedKernel kernels[];
extern const size_t kernel_count;
const char *instruction_set(void);

void copy_streaming(char *target, const char *source, size_t nbytes);

#endif
