#include "step_calls.h"

#include "buffers.h"
#include "sums.h"
#include "updates.h"

#define MAX_LANES_EACH_WAY (1 << 12)

static int is_stored(const Py_buffer *array, int format, size_t size) {
    return format >= 0 && format < FORMAT_COUNT && holds(array, width_of(format), size);
}

static PyObject *call_add_scaled(PyObject *module, PyObject *args) {
    Arrays a = {0};
    Py_buffer *total = a.at, *values = a.at + 1;
    int format, is_first;
    double factor;
    if (!PyArg_ParseTuple(args, "w*y*idp:add_scaled", total, values, &format, &factor, &is_first))
        return NULL;
    size_t size = size_of(total);
    if (begin(&a, is_stored(values, format, size)))
        (is_double(total) ? add_scaled_double : add_scaled_float)(
            total->buf, (Stored){values->buf, format}, factor, is_first, size);
    return end_with_none(&a);
}

static PyObject *call_add_fixed(PyObject *module, PyObject *args) {
    Arrays a = {0};
    Py_buffer *total = a.at, *values = a.at + 1, *spilled = a.at + 2;
    int format, is_first;
    double factor, limit;
    if (!PyArg_ParseTuple(args, "w*y*idpdw*:add_fixed", total, values, &format, &factor, &is_first,
                          &limit, spilled))
        return NULL;
    size_t size = size_of(total);
    int fits = holds(total, sizeof(int64_t), size) && is_stored(values, format, size) &&
               holds(spilled, sizeof(int64_t), 1);
    if (begin(&a, fits) &&
        add_fixed(total->buf, (Stored){values->buf, format}, factor, is_first, limit, size))
        *(int64_t *)spilled->buf = 1;
    return end_with_none(&a);
}

static PyObject *call_from_fixed(PyObject *module, PyObject *args) {
    Arrays a = {0};
    Py_buffer *total = a.at, *out = a.at + 1;
    int format;
    double factor;
    if (!PyArg_ParseTuple(args, "y*w*id:from_fixed", total, out, &format, &factor)) return NULL;
    size_t size = size_of(total);
    int fits = holds(total, sizeof(int64_t), size) && is_stored(out, format, size) && is_real(out);
    if (begin(&a, fits)) from_fixed(total->buf, (Stored){out->buf, format}, factor, size);
    return end_with_none(&a);
}

static PyObject *squares_of(const Py_buffer *arrays, size_t count, size_t rows, size_t columns) {
    size_t nbytes = 0, width = rows * columns;
    for (const Py_buffer *array = arrays; array < arrays + count; array++) {
        if (!is_real(array)) return refuse_arrays(), NULL;
        nbytes += (size_t)array->len;
    }
    double *lanes = PyMem_Calloc(width, sizeof *lanes);
    if (!lanes) return PyErr_NoMemory();
    PyThreadState *thread = nbytes > LONG_BYTES ? PyEval_SaveThread() : NULL;
    for (const Py_buffer *array = arrays; array < arrays + count; array++)
        (is_double(array) ? add_squares_double : add_squares_float)(lanes, width, array->buf,
                                                                    size_of(array));
    double total = total_of_rows(lanes, rows, columns);
    if (thread) PyEval_RestoreThread(thread);
    PyMem_Free(lanes);
    return PyFloat_FromDouble(total);
}

/* One call for all the arrays, so that the GIL has to come back only once. */
static PyObject *sum_of_squares(PyObject *module, PyObject *args) {
    PyObject *tuple;
    Py_ssize_t rows, columns;
    if (!PyArg_ParseTuple(args, "O!nn:sum_of_squares", &PyTuple_Type, &tuple, &rows, &columns))
        return NULL;
    if (rows < 1 || columns < 1 || rows > MAX_LANES_EACH_WAY || columns > MAX_LANES_EACH_WAY)
        return PyErr_Format(PyExc_ValueError, "rows and columns go from 1 to %d",
                            MAX_LANES_EACH_WAY);
    Py_ssize_t count = PyTuple_Size(tuple), held = 0;
    Py_buffer *arrays = PyMem_Calloc((size_t)count, sizeof *arrays);
    if (!arrays) return PyErr_NoMemory();
    while (held < count &&
           !PyObject_GetBuffer(PyTuple_GetItem(tuple, held), arrays + held, PyBUF_SIMPLE))
        held++;
    PyObject *total = held == count ? squares_of(arrays, count, rows, columns) : NULL;
    while (held) PyBuffer_Release(&arrays[--held]);
    PyMem_Free(arrays);
    return total;
}

/* A converter like "w*", for which None leaves the buffer empty. */
static int optional_array(PyObject *object, void *array) {
    if (!object) return PyBuffer_Release(array), 0; /* A later argument was refused. */
    if (object != Py_None && PyObject_GetBuffer(object, array, PyBUF_WRITABLE) < 0) return 0;
    return Py_CLEANUP_SUPPORTED;
}

/* The gradient, the weights, and then any moments. */
static int fit_an_update(const Arrays *a, int format) {
    size_t size = size_of(a->at);
    for (const Py_buffer *moment = a->at + 2; moment < a->at + MAX_ARRAYS; moment++)
        if (moment->obj && !is_like(moment, a->at, size)) return 0;
    return is_stored(a->at + 1, format, size);
}

static PyObject *sgd(PyObject *module, PyObject *args) {
    Arrays a = {0};
    Py_buffer *gradient = a.at, *weights = a.at + 1, *velocity = a.at + 2;
    int format;
    Sgd r;
    if (!PyArg_ParseTuple(args, "y*w*idO&dddp:sgd", gradient, weights, &format, &r.scale,
                          optional_array, velocity, &r.lr, &r.momentum, &r.decay, &r.is_nesterov))
        return NULL;
    r.velocity = velocity->buf;
    if (begin(&a, fit_an_update(&a, format)))
        (is_double(gradient) ? sgd_double : sgd_float)(
            gradient->buf, (Stored){weights->buf, format}, &r, size_of(gradient));
    return end_with_none(&a);
}

static PyObject *adam(PyObject *module, PyObject *args) {
    Arrays a = {0};
    Py_buffer *gradient = a.at, *weights = a.at + 1;
    Py_buffer *mean = a.at + 2, *square = a.at + 3, *average = a.at + 4;
    int format;
    Adam r;
    if (!PyArg_ParseTuple(args, "y*w*idw*w*dddddddddO&d:adam", gradient, weights, &format, &r.scale,
                          mean, square, &r.beta1, &r.rest1, &r.beta2, &r.rest2, &r.correction,
                          &r.eps, &r.rate, &r.decay, &r.kept, optional_array, average, &r.share))
        return NULL;
    r.mean = mean->buf, r.square = square->buf, r.average = average->buf;
    if (begin(&a, fit_an_update(&a, format)))
        (is_double(gradient) ? adam_double : adam_float)(
            gradient->buf, (Stored){weights->buf, format}, &r, size_of(gradient));
    return end_with_none(&a);
}

PyMethodDef step_calls[] = {
    {"add_scaled", call_add_scaled, METH_VARARGS, NULL},
    {"add_fixed", call_add_fixed, METH_VARARGS, NULL},
    {"from_fixed", call_from_fixed, METH_VARARGS, NULL},
    {"sum_of_squares", sum_of_squares, METH_VARARGS, NULL},
    {"sgd", sgd, METH_VARARGS, NULL},
    {"adam", adam, METH_VARARGS, NULL},
    {NULL},
};
