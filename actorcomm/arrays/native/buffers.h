/* The arrays of a call from Python. Checking their sizes is all that keeps a loop within them. */
#ifndef ACTORCOMM_BUFFERS_H
#define ACTORCOMM_BUFFERS_H

#include <Python.h>

#define MAX_ARRAYS 5
#define LONG_BYTES (256 << 10) /* A shorter loop ends sooner than the GIL would come back. */

/* The first has elements of 4 or 8 bytes, and picks the loop. */
typedef struct {
    Py_buffer at[MAX_ARRAYS];
    PyThreadState *thread;
} Arrays;

static inline size_t size_of(const Py_buffer *array) {
    return (size_t)(array->len / array->itemsize);
}

static inline int holds(const Py_buffer *array, Py_ssize_t itemsize, size_t size) {
    return array->itemsize == itemsize && size_of(array) == size &&
           (!size || (uintptr_t)array->buf % (size_t)itemsize == 0);
}

static inline int is_like(const Py_buffer *array, const Py_buffer *floats, size_t size) {
    return holds(array, floats->itemsize, size);
}

static inline int is_double(const Py_buffer *floats) { return floats->itemsize == sizeof(double); }

static inline int is_real(const Py_buffer *floats) {
    return holds(floats, is_double(floats) ? sizeof(double) : sizeof(float), size_of(floats));
}

static inline int refuse_arrays(void) {
    PyErr_SetString(PyExc_ValueError, "the arrays' types or sizes do not fit together");
    return 0;
}

/* False, with the error set, unless the arrays fit. `end` must follow either way. */
static inline int begin(Arrays *arrays, int fits) {
    if (!fits || !is_real(arrays->at)) return refuse_arrays();
    if (arrays->at->len > LONG_BYTES) arrays->thread = PyEval_SaveThread();
    return 1;
}

static inline int end(Arrays *arrays) {
    if (arrays->thread) PyEval_RestoreThread(arrays->thread);
    for (int i = 0; i < MAX_ARRAYS; i++) PyBuffer_Release(&arrays->at[i]);
    return !PyErr_Occurred();
}

static inline PyObject *end_with_none(Arrays *arrays) {
    return end(arrays) ? Py_NewRef(Py_None) : NULL;
}

#endif
