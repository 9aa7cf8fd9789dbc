#include "codec_calls.h"

#include "buffers.h"
#include "codecs.h"

/* `begin`, which gives the loops for the first array's type, or NULL. */
static const Codecs *begin_codecs(Arrays *arrays, int fits) {
    if (!begin(arrays, fits)) return NULL;
    return is_double(arrays->at) ? &codecs_double : &codecs_float;
}

static PyObject *owe(PyObject *module, PyObject *args) {
    Arrays a = {0};
    Py_buffer *out = a.at, *values = a.at + 1, *residual = a.at + 2;
    double scale, energy = 0;
    if (!PyArg_ParseTuple(args, "w*y*d|y*:owe", out, values, &scale, residual)) return NULL;
    size_t size = size_of(out);
    int fits = is_like(values, out, size) && (!residual->obj || is_like(residual, out, size));
    const Codecs *codecs = begin_codecs(&a, fits);
    if (codecs) energy = codecs->owe(out->buf, values->buf, scale, residual->buf, size);
    return end(&a) ? PyFloat_FromDouble(energy) : NULL;
}

static PyObject *energy(PyObject *module, PyObject *args) {
    Arrays a = {0};
    if (!PyArg_ParseTuple(args, "y*:energy", a.at)) return NULL;
    const Codecs *codecs = begin_codecs(&a, 1);
    double total = codecs ? codecs->energy(a.at->buf, size_of(a.at)) : 0;
    return end(&a) ? PyFloat_FromDouble(total) : NULL;
}

static PyObject *between(PyObject *module, PyObject *args) {
    Arrays a = {0};
    Py_buffer *values = a.at, *places = a.at + 1;
    unsigned long long low, high;
    if (!PyArg_ParseTuple(args, "w*y*KK:between", places, values, &low, &high)) return NULL;
    size_t room = size_of(places), found = 0;
    const Codecs *codecs = begin_codecs(&a, holds(places, sizeof(int64_t), room));
    if (codecs) found = codecs->between(places->buf, room, values->buf, size_of(values), low, high);
    return end(&a) ? PyLong_FromSize_t(found) : NULL;
}

static PyObject *add_at(PyObject *module, PyObject *args) {
    Arrays a = {0};
    Py_buffer *total = a.at, *places = a.at + 1, *values = a.at + 2;
    if (!PyArg_ParseTuple(args, "w*y*y*:add_at", total, places, values)) return NULL;
    size_t count = size_of(places);
    int fits = holds(places, sizeof(uint32_t), count) && is_like(values, total, count);
    uint32_t last = 0;
    for (size_t i = 0; fits && i < count; i++) {
        uint32_t place = ((const uint32_t *)places->buf)[i];
        last = place > last ? place : last;
    }
    const Codecs *codecs = begin_codecs(&a, fits && (!count || last < size_of(total)));
    if (codecs) codecs->add_at(total->buf, places->buf, values->buf, count);
    return end_with_none(&a);
}

static int is_quantized(const Arrays *a, Py_ssize_t block, int bits) {
    size_t size = size_of(a->at);
    return bits >= 1 && bits <= 8 && block > 0 && block % 8 == 0 &&
           holds(a->at + 1, 1, (size * (size_t)bits + 7) / 8) &&
           is_like(a->at + 2, a->at, (size + (size_t)block - 1) / (size_t)block);
}

static PyObject *quantize(PyObject *module, PyObject *args) {
    Arrays a = {0};
    Py_buffer *values = a.at, *codes = a.at + 1, *scales = a.at + 2;
    Py_ssize_t block;
    int bits;
    long long seed;
    if (!PyArg_ParseTuple(args, "w*w*y*niL:quantize", codes, scales, values, &block, &bits, &seed))
        return NULL;
    const Codecs *codecs = begin_codecs(&a, is_quantized(&a, block, bits));
    if (codecs)
        codecs->quantize(codes->buf, scales->buf, values->buf, size_of(values), block, bits, seed);
    return end_with_none(&a);
}

static PyObject *dequantize(PyObject *module, PyObject *args) {
    Arrays a = {0};
    Py_buffer *out = a.at, *codes = a.at + 1, *scales = a.at + 2;
    Py_ssize_t block;
    int bits, sign;
    if (!PyArg_ParseTuple(args, "w*y*y*nii:dequantize", out, codes, scales, &block, &bits, &sign))
        return NULL;
    const Codecs *codecs = begin_codecs(&a, is_quantized(&a, block, bits));
    if (codecs)
        codecs->dequantize(out->buf, codes->buf, scales->buf, size_of(out), block, bits, sign);
    return end_with_none(&a);
}

static PyObject *narrow(PyObject *module, PyObject *args) {
    Arrays a = {0};
    Py_buffer *values = a.at, *halves = a.at + 1;
    int is_brain;
    if (!PyArg_ParseTuple(args, "w*y*p:narrow", halves, values, &is_brain)) return NULL;
    const Codecs *codecs = begin_codecs(&a, holds(halves, sizeof(uint16_t), size_of(values)));
    if (codecs) codecs->narrow(halves->buf, values->buf, size_of(values), is_brain);
    return end_with_none(&a);
}

static PyObject *widen(PyObject *module, PyObject *args) {
    Arrays a = {0};
    Py_buffer *out = a.at, *halves = a.at + 1;
    int is_brain, sign;
    if (!PyArg_ParseTuple(args, "w*y*pi:widen", out, halves, &is_brain, &sign)) return NULL;
    const Codecs *codecs = begin_codecs(&a, holds(halves, sizeof(uint16_t), size_of(out)));
    if (codecs) codecs->widen(out->buf, halves->buf, size_of(out), is_brain, sign);
    return end_with_none(&a);
}

static int are_factors(const Py_buffer *matrix, const Py_buffer *left, const Py_buffer *right,
                       Py_ssize_t rank, size_t *rows, size_t *columns) {
    if (rank <= 0) return 0;
    *rows = size_of(left) / rank, *columns = size_of(right) / rank;
    return size_of(matrix) == *rows * *columns && is_like(left, matrix, rank * *rows) &&
           is_like(right, matrix, rank * *columns);
}

static PyObject *project(PyObject *module, PyObject *args) {
    Arrays a = {0};
    Py_buffer *matrix = a.at, *out = a.at + 1, *basis = a.at + 2;
    Py_ssize_t rank;
    int on_rows;
    if (!PyArg_ParseTuple(args, "w*y*y*np:project", out, basis, matrix, &rank, &on_rows))
        return NULL;
    size_t rows, columns;
    Py_buffer *left = on_rows ? out : basis, *right = on_rows ? basis : out;
    const Codecs *codecs = begin_codecs(&a, are_factors(matrix, left, right, rank, &rows, &columns));
    if (codecs) codecs->project(out->buf, basis->buf, matrix->buf, rank, rows, columns, on_rows);
    return end_with_none(&a);
}

static PyObject *outer(PyObject *module, PyObject *args) {
    Arrays a = {0};
    Py_buffer *out = a.at, *left = a.at + 1, *right = a.at + 2;
    Py_ssize_t rank;
    int sign;
    if (!PyArg_ParseTuple(args, "w*y*y*ni:outer", out, left, right, &rank, &sign)) return NULL;
    size_t rows, columns;
    double energy = 0;
    const Codecs *codecs = begin_codecs(&a, are_factors(out, left, right, rank, &rows, &columns));
    if (codecs) energy = codecs->outer(out->buf, left->buf, right->buf, rank, rows, columns, sign);
    return end(&a) ? PyFloat_FromDouble(energy) : NULL;
}

static int are_within(const Py_buffer *places, size_t limit) {
    if (!holds(places, sizeof(int64_t), size_of(places))) return 0;
    for (size_t i = 0; i < size_of(places); i++)
        if (((const uint64_t *)places->buf)[i] >= limit) return 0;
    return 1;
}

static PyObject *sum_runs(PyObject *module, PyObject *args) {
    Arrays a = {0};
    Py_buffer *out = a.at, *rows = a.at + 1, *order = a.at + 2, *starts = a.at + 3;
    Py_ssize_t width;
    if (!PyArg_ParseTuple(args, "w*y*y*y*n:sum_runs", out, rows, order, starts, &width)) return NULL;
    size_t count = size_of(order), runs = size_of(starts) - 1;
    int fits = width >= 0 && starts->len && are_within(order, count) &&
               are_within(starts, count + 1) && size_of(out) == runs * width &&
               is_like(rows, out, count * width);
    const Codecs *codecs = begin_codecs(&a, fits);
    if (codecs) codecs->sum_runs(out->buf, rows->buf, order->buf, starts->buf, runs, width);
    return end_with_none(&a);
}

static PyObject *orthonormalise_rows(PyObject *module, PyObject *args) {
    Arrays a = {0};
    Py_ssize_t count;
    if (!PyArg_ParseTuple(args, "w*n:orthonormalise", a.at, &count)) return NULL;
    size_t length = count > 0 ? size_of(a.at) / count : 0;
    if (begin(&a, count > 0 && holds(a.at, sizeof(double), count * length)))
        orthonormalise(a.at->buf, count, length);
    return end_with_none(&a);
}

PyMethodDef codec_calls[] = {
    {"owe", owe, METH_VARARGS, NULL},
    {"energy", energy, METH_VARARGS, NULL},
    {"between", between, METH_VARARGS, NULL},
    {"add_at", add_at, METH_VARARGS, NULL},
    {"quantize", quantize, METH_VARARGS, NULL},
    {"dequantize", dequantize, METH_VARARGS, NULL},
    {"narrow", narrow, METH_VARARGS, NULL},
    {"widen", widen, METH_VARARGS, NULL},
    {"project", project, METH_VARARGS, NULL},
    {"outer", outer, METH_VARARGS, NULL},
    {"sum_runs", sum_runs, METH_VARARGS, NULL},
    {"orthonormalise", orthonormalise_rows, METH_VARARGS, NULL},
    {NULL},
};
