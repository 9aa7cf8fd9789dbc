#include "handle.h"

#include <structmember.h>

/* The constructor's arguments come first, in their order. */
enum { NAME, VALUE, CONTRIBUTORS, BYTES_SENT, ALGORITHM, ERROR, WAKERS, SEEN, FIELDS };

typedef struct {
    PyObject_HEAD
    PyObject *fields[FIELDS];
} Handle;

static void set(Handle *self, int field, PyObject *value) {
    PyObject *old = self->fields[field];
    self->fields[field] = Py_NewRef(value);
    Py_XDECREF(old);
}

static int Handle_init(Handle *self, PyObject *args, PyObject *kwargs) {
    Py_ssize_t count = PyTuple_Size(args);
    if (kwargs || (count != 1 && count != ALGORITHM + 1)) {
        PyErr_SetString(PyExc_TypeError, "a handle takes a name, or a name and all of its result");
        return -1;
    }
    for (int field = 0; field < SEEN; field++)
        set(self, field, field < count ? PyTuple_GetItem(args, field) : Py_None);
    if (count == 1) {
        PyObject *result = PyObject_CallMethod((PyObject *)self, "_begin", NULL);
        if (!result) return -1;
        Py_DECREF(result);
    }
    set(self, SEEN, Py_False);
    return 0;
}

static void Handle_finalize(Handle *self) {
    if (self->fields[SEEN] != Py_False) return;
    PyObject *type, *error, *traceback;
    PyErr_Fetch(&type, &error, &traceback);
    PyObject *result = PyObject_CallMethod((PyObject *)self, "_on_forgotten", NULL);
    if (!result) PyErr_WriteUnraisable((PyObject *)self);
    Py_XDECREF(result);
    PyErr_Restore(type, error, traceback);
}

static int Handle_traverse(Handle *self, visitproc visit, void *arg) {
    Py_VISIT(Py_TYPE((PyObject *)self));
    for (int field = 0; field < FIELDS; field++) Py_VISIT(self->fields[field]);
    return 0;
}

static int Handle_clear(Handle *self) {
    for (int field = 0; field < FIELDS; field++) Py_CLEAR(self->fields[field]);
    return 0;
}

/* The Python subclass's own deallocator has called the finalizer. */
static void Handle_dealloc(Handle *self) {
    PyTypeObject *type = Py_TYPE((PyObject *)self);
    PyObject_GC_UnTrack(self);
    Handle_clear(self);
    PyObject_GC_Del(self);
    Py_DECREF(type);
}

#define MEMBER(name, field) {name, T_OBJECT_EX, offsetof(Handle, fields[field]), 0, NULL}

static PyMemberDef Handle_members[] = {
    MEMBER("_name", NAME),
    MEMBER("_value", VALUE),
    MEMBER("contributors", CONTRIBUTORS),
    MEMBER("bytes_sent", BYTES_SENT),
    MEMBER("algorithm", ALGORITHM),
    MEMBER("_error", ERROR),
    MEMBER("_wakers", WAKERS),
    MEMBER("_seen", SEEN),
    {NULL},
};

static PyType_Slot Handle_slots[] = {
    {Py_tp_new, PyType_GenericNew},
    {Py_tp_init, Handle_init},
    {Py_tp_finalize, Handle_finalize},
    {Py_tp_traverse, Handle_traverse},
    {Py_tp_clear, Handle_clear},
    {Py_tp_dealloc, Handle_dealloc},
    {Py_tp_members, Handle_members},
    {0, NULL},
};

PyType_Spec Handle_spec = {
    "actorcomm.arrays._native.Handle", sizeof(Handle), 0,
    Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE | Py_TPFLAGS_HAVE_GC, Handle_slots,
};
