#include "link_type.h"

#include <structmember.h>
#include <unistd.h>

typedef struct {
    PyObject_HEAD
    Link link;
    Py_buffer pipes, counters;
} LinkObject;

static PyObject *Link_new(PyTypeObject *type, PyObject *args, PyObject *kwargs) {
    int fd, side = 0;
    Py_buffer pipes = {0};
    if (!PyArg_ParseTuple(args, "i|w*p:Link", &fd, &pipes, &side)) return NULL;
    LinkObject *self = NULL;
    if (pipes.obj && ((size_t)pipes.len != 2 * sizeof(Pipe) || (uintptr_t)pipes.buf % 128))
        PyErr_SetString(PyExc_ValueError, "the memory does not hold two pipes");
    else
        self = (LinkObject *)PyType_GenericAlloc(type, 0);
    if (!self) {
        PyBuffer_Release(&pipes);
        return NULL;
    }
    self->pipes = pipes;
    self->link.fd = fd;
    if (pipes.obj) {
        self->link.out = (Pipe *)pipes.buf + side;
        self->link.in = (Pipe *)pipes.buf + !side;
    }
    return (PyObject *)self;
}

static void Link_dealloc(LinkObject *self) {
    PyTypeObject *type = Py_TYPE((PyObject *)self);
    close(self->link.fd);
    PyBuffer_Release(&self->pipes);
    PyBuffer_Release(&self->counters);
    PyObject_Free(self);
    Py_DECREF(type);
}

Link *link_of(PyObject *object) {
    if (PyType_GetSlot(Py_TYPE(object), Py_tp_new) == (void *)Link_new)
        return &((LinkObject *)object)->link;
    PyErr_SetString(PyExc_TypeError, "a Link is required");
    return NULL;
}

static PyObject *transfer(Link *link, PyObject *object, int reads) {
    Py_buffer buffer;
    if (PyObject_GetBuffer(object, &buffer, reads ? PyBUF_WRITABLE : PyBUF_SIMPLE) < 0) return NULL;
    struct iovec part = {buffer.buf, (size_t)buffer.len};
    /* Beside a busy thread it takes 5 ms to get the GIL back, which only a long copy is worth. */
    PyThreadState *thread = part.iov_len > PIPE_BYTES ? PyEval_SaveThread() : NULL;
    size_t done = reads ? link_read(link, part.iov_base, part.iov_len) : link_write(link, &part, 1);
    if (thread) PyEval_RestoreThread(thread);
    PyBuffer_Release(&buffer);
    return PyLong_FromSize_t(done);
}

static PyObject *Link_read(LinkObject *self, PyObject *target) {
    return transfer(&self->link, target, 1);
}

static PyObject *Link_write(LinkObject *self, PyObject *source) {
    return transfer(&self->link, source, 0);
}

static PyObject *Link_doze(LinkObject *self, PyObject *args) {
    int reading, writing;
    if (!PyArg_ParseTuple(args, "pp:doze", &reading, &writing)) return NULL;
    return PyLong_FromLong(link_doze(&self->link, reading, writing));
}

static PyObject *Link_count_into(LinkObject *self, PyObject *object) {
    Py_buffer counters;
    if (PyObject_GetBuffer(object, &counters, PyBUF_WRITABLE) < 0) return NULL;
    if (self->counters.obj || counters.len != sizeof(Counters) || (uintptr_t)counters.buf % 8) {
        PyBuffer_Release(&counters);
        return PyErr_Format(PyExc_ValueError, "a link takes four int64 counters, once");
    }
    self->counters = counters;
    self->link.counters = counters.buf;
    Py_RETURN_NONE;
}

static PyMethodDef Link_methods[] = {
    {"count_into", (PyCFunction)Link_count_into, METH_O, NULL},
    {"read", (PyCFunction)Link_read, METH_O, NULL},
    {"write", (PyCFunction)Link_write, METH_O, NULL},
    {"doze", (PyCFunction)Link_doze, METH_VARARGS, NULL},
    {NULL},
};

static PyMemberDef Link_members[] = {
    {"fd", T_INT, offsetof(LinkObject, link.fd), READONLY, NULL},
    {"moved", T_ULONGLONG, offsetof(LinkObject, link.moved), READONLY, NULL},
    {NULL},
};

static PyObject *Link_is_severed(LinkObject *self, void *unused) {
    return PyBool_FromLong(!self->link.in && self->link.refuses);
}

static PyObject *Link_is_tcp(LinkObject *self, void *unused) {
    return PyBool_FromLong(!self->link.in);
}

static PyGetSetDef Link_getters[] = {
    {"is_tcp", (getter)Link_is_tcp, NULL, NULL, NULL},
    {"is_severed", (getter)Link_is_severed, NULL, NULL, NULL},
    {NULL},
};

static PyType_Slot Link_slots[] = {
    {Py_tp_new, Link_new},
    {Py_tp_dealloc, Link_dealloc},
    {Py_tp_methods, Link_methods},
    {Py_tp_members, Link_members},
    {Py_tp_getset, Link_getters},
    {0, NULL},
};

PyType_Spec Link_spec = {
    "actorcomm.arrays._native.Link", sizeof(LinkObject), 0, Py_TPFLAGS_DEFAULT, Link_slots,
};
