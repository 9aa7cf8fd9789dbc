/* The Python face of the lane. actorcomm/arrays/_native.pyi documents it. */
#include <Python.h>
#include <stdlib.h>
#include <string.h>
#include <structmember.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "codec_calls.h"
#include "handle.h"
#include "kernels.h"
#include "lane.h"
#include "link_type.h"
#include "step_calls.h"

#define BUFFERS_ON_STACK 8
#define LONG_COPY_BYTES (4 << 20)
#define STREAM_FROM_BYTES (8 << 20)

typedef struct {
    PyObject_HEAD
    Lane lane;
    Py_buffer segment;
    PyObject *links;  /* a list that keeps the attached ones alive */
    PyObject *paused; /* the program that stands at a pause */
} LaneObject;

static PyObject *Lane_new(PyTypeObject *type, PyObject *args, PyObject *kwargs) {
    Py_buffer segment;
    Py_ssize_t index, size, slots, cells;
    if (!PyArg_ParseTuple(args, "w*nnnn:Lane", &segment, &index, &size, &slots, &cells))
        return NULL;
    LaneObject *self = NULL;
    if (index < 0 || index >= size || slots < 0 || cells < 0 ||
        (size_t)segment.len != (size_t)size * sizeof(Flag) + 2 * ((size_t)slots + (size_t)cells))
        PyErr_SetString(PyExc_ValueError, "the segment does not have that layout");
    else
        self = (LaneObject *)PyType_GenericAlloc(type, 0);
    if (!self) {
        PyBuffer_Release(&segment);
        return NULL;
    }
    self->segment = segment;
    self->lane.flags = segment.buf;
    char *next = (char *)(self->lane.flags + size);
    for (int i = 0; i < 2; i++, next += slots) self->lane.slots[i] = (Region){next, slots, 1};
    for (int i = 0; i < 2; i++, next += cells) self->lane.cells[i] = (Region){next, cells, 1};
    self->lane.index = (size_t)index;
    self->lane.size = (size_t)size;
    return (PyObject *)self;
}

static void Lane_dealloc(LaneObject *self) {
    PyTypeObject *type = Py_TYPE((PyObject *)self);
    if (self->lane.traffic.links) close(self->lane.traffic.wake_fd);
    free(self->lane.traffic.links);
    free(self->lane.traffic.sends);
    Py_XDECREF(self->links);
    Py_XDECREF(self->paused);
    PyBuffer_Release(&self->segment);
    PyObject_Free(self);
    Py_DECREF(type);
}

/* Another program takes the paused one's place in one step, which no Ctrl-C can cut in two. */
static int end_pause(LaneObject *self, PyObject *program) {
    int same = PyObject_RichCompareBool(self->paused, program, Py_EQ);
    if (!same) self->lane.position = 0;
    Py_CLEAR(self->paused);
    return same;
}

/* The arguments are the program, the patience in nanoseconds, and the caller's regions. */
static PyObject *run(LaneObject *self, PyObject *const *args, Py_ssize_t nargs, int keep_gil) {
    if (nargs < 2) {
        PyErr_SetString(PyExc_TypeError, "a program and a patience are required");
        return NULL;
    }
    char *program;
    Py_ssize_t program_bytes;
    if (PyBytes_AsStringAndSize(args[0], &program, &program_bytes) < 0) return NULL;
    int64_t patience_ns = PyLong_AsLongLong(args[1]);
    if (patience_ns == -1 && PyErr_Occurred()) return NULL;

    size_t count = (size_t)nargs - 2, acquired = 0;
    Py_buffer few_buffers[BUFFERS_ON_STACK], *buffers = few_buffers;
    Region few_regions[SEGMENT_REGIONS + BUFFERS_ON_STACK], *regions = few_regions;
    if (count > BUFFERS_ON_STACK) {
        size_t region_bytes = (SEGMENT_REGIONS + count) * sizeof(Region);
        buffers = PyMem_Malloc(count * sizeof(Py_buffer) + region_bytes);
        if (!buffers) return PyErr_NoMemory();
        regions = (Region *)(buffers + count);
    }
    for (; acquired < count; acquired++) {
        Py_buffer *buffer = &buffers[acquired];
        if (PyObject_GetBuffer(args[2 + acquired], buffer, PyBUF_SIMPLE) < 0) break;
        regions[SEGMENT_REGIONS + acquired] =
            (Region){buffer->buf, (size_t)buffer->len, !buffer->readonly};
    }

    PyObject *result = NULL;
    if (acquired == count && (!self->paused || end_pause(self, args[0]) >= 0)) {
        PyThreadState *thread = keep_gil ? NULL : PyEval_SaveThread();
        Status status = lane_run(&self->lane, (const Instruction *)program,
                                 (size_t)program_bytes / sizeof(Instruction), regions,
                                 SEGMENT_REGIONS + count, patience_ns);
        if (thread) PyEval_RestoreThread(thread);
        if (status == PAUSED) self->paused = Py_NewRef(args[0]);
        if (status == NO_MEMORY)
            PyErr_NoMemory();
        else if (status == INVALID)
            PyErr_Format(PyExc_ValueError, "instruction %zu is invalid", self->lane.position);
        else
            result = PyLong_FromLong(status);
    }
    while (acquired) PyBuffer_Release(&buffers[--acquired]);
    if (buffers != few_buffers) PyMem_Free(buffers);
    return result;
}

static PyObject *Lane_run(LaneObject *self, PyObject *const *args, Py_ssize_t nargs) {
    return run(self, args, nargs, 0);
}

static PyObject *Lane_run_briefly(LaneObject *self, PyObject *const *args, Py_ssize_t nargs) {
    return run(self, args, nargs, 1);
}

static PyObject *Lane_attach(LaneObject *self, PyObject *args) {
    Traffic *traffic = &self->lane.traffic;
    Py_ssize_t member;
    PyObject *object;
    Link *link;
    if (!PyArg_ParseTuple(args, "nO:attach", &member, &object) || !(link = link_of(object)))
        return NULL;
    if ((size_t)member >= self->lane.size) return PyErr_Format(PyExc_ValueError, "no such member");
    if (!self->links && !(self->links = PyList_New(0))) return NULL;
    if (PyList_Append(self->links, object) < 0) return NULL;
    if (!traffic->links) {
        if ((traffic->wake_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)) < 0)
            return PyErr_SetFromErrno(PyExc_OSError);
        if (!(traffic->links = calloc(self->lane.size, sizeof(Link *)))) {
            close(traffic->wake_fd);
            return PyErr_NoMemory();
        }
    }
    traffic->links[member] = link;
    Py_RETURN_NONE;
}

static PyObject *Lane_halt(LaneObject *self, PyObject *unused) {
    lane_halt(&self->lane);
    Py_RETURN_NONE;
}

static PyObject *Lane_allow_commit(LaneObject *self, PyObject *unused) {
    atomic_store(&self->lane.halted, 0);
    Py_RETURN_NONE;
}

static PyObject *Lane_behind(LaneObject *self, PyObject *unused) {
    Flag *flags = self->lane.flags;
    uint64_t own = atomic_load(&flags[self->lane.index].progress);
    PyObject *behind = PyList_New(0);
    for (size_t member = 0; behind && member < self->lane.size; member++) {
        if ((int64_t)(atomic_load(&flags[member].progress) - own) >= 0) continue;
        PyObject *index = PyLong_FromSize_t(member);
        if (!index || PyList_Append(behind, index) < 0) Py_CLEAR(behind);
        Py_XDECREF(index);
    }
    return behind;
}

static PyMethodDef Lane_methods[] = {
    {"run", (PyCFunction)(void (*)(void))Lane_run, METH_FASTCALL, NULL},
    {"run_briefly", (PyCFunction)(void (*)(void))Lane_run_briefly, METH_FASTCALL, NULL},
    {"attach", (PyCFunction)Lane_attach, METH_VARARGS, NULL},
    {"halt", (PyCFunction)Lane_halt, METH_NOARGS, NULL},
    {"allow_commit", (PyCFunction)Lane_allow_commit, METH_NOARGS, NULL},
    {"behind", (PyCFunction)Lane_behind, METH_NOARGS, NULL},
    {NULL},
};

static PyMemberDef Lane_members[] = {
    {"finished", T_ULONGLONG, offsetof(LaneObject, lane.finished), READONLY, NULL},
    {"met_ns", T_LONGLONG, offsetof(LaneObject, lane.met_ns), READONLY, NULL},
    {"awake_ns", T_LONGLONG, offsetof(LaneObject, lane.awake_ns), 0, NULL},
    {"link_awake_ns", T_LONGLONG, offsetof(LaneObject, lane.traffic.awake_ns), 0, NULL},
    {"in_progress", T_BOOL, offsetof(LaneObject, lane.in_progress), READONLY, NULL},
    {"held", T_BOOL, offsetof(LaneObject, lane.held), READONLY, NULL},
    {NULL},
};

static PyType_Slot Lane_slots[] = {
    {Py_tp_new, Lane_new},
    {Py_tp_dealloc, Lane_dealloc},
    {Py_tp_methods, Lane_methods},
    {Py_tp_members, Lane_members},
    {0, NULL},
};

static PyType_Spec Lane_spec = {
    "actorcomm.arrays._native.Lane", sizeof(LaneObject), 0, Py_TPFLAGS_DEFAULT, Lane_slots,
};

static PyObject *kernel_names(void) {
    PyObject *names = PyTuple_New((Py_ssize_t)kernel_count);
    for (size_t i = 0; names && i < kernel_count; i++) {
        PyObject *name = PyUnicode_FromString(kernels[i].name);
        if (!name || PyTuple_SetItem(names, (Py_ssize_t)i, name) < 0) Py_CLEAR(names);
    }
    return names;
}

static int add_owned(PyObject *module, const char *name, PyObject *value) {
    int status = value ? PyModule_AddObjectRef(module, name, value) : -1;
    Py_XDECREF(value);
    return status;
}

static int fill_module(PyObject *module) {
    if (PyModule_AddFunctions(module, codec_calls) || PyModule_AddFunctions(module, step_calls) ||
        add_owned(module, "Handle", PyType_FromSpec(&Handle_spec)) ||
        add_owned(module, "Lane", PyType_FromSpec(&Lane_spec)) ||
        add_owned(module, "Link", PyType_FromSpec(&Link_spec)) ||
        PyModule_AddIntConstant(module, "PIPES_BYTES", 2 * sizeof(Pipe)) ||
        add_owned(module, "KERNELS", kernel_names()) ||
        PyModule_AddStringConstant(module, "INSTRUCTION_SET", instruction_set()) ||
        PyModule_AddIntConstant(module, "FLAG_BYTES", sizeof(Flag)) ||
        PyModule_AddIntMacro(module, MAX_MEMBERS) || PyModule_AddIntMacro(module, DONE) ||
        PyModule_AddIntMacro(module, STALLED) || PyModule_AddIntMacro(module, PAUSED))
        return -1;
    return 0;
}

static PyObject *address(PyObject *module, PyObject *object) {
    Py_buffer buffer;
    if (PyObject_GetBuffer(object, &buffer, PyBUF_SIMPLE) < 0) return NULL;
    PyObject *result = PyLong_FromVoidPtr(buffer.buf);
    PyBuffer_Release(&buffer);
    return result;
}

static PyObject *copy_dense(PyObject *module, PyObject *args) {
    Py_buffer target, source;
    if (!PyArg_ParseTuple(args, "w*y*:copy_dense", &target, &source)) return NULL;
    size_t nbytes = (size_t)target.len;
    int fits = target.len == source.len;
    if (fits && target.buf != source.buf) {
        PyThreadState *thread = nbytes > LONG_COPY_BYTES ? PyEval_SaveThread() : NULL;
        if (nbytes >= STREAM_FROM_BYTES)
            copy_streaming(target.buf, source.buf, nbytes);
        else
            memcpy(target.buf, source.buf, nbytes);
        if (thread) PyEval_RestoreThread(thread);
    }
    PyBuffer_Release(&target);
    PyBuffer_Release(&source);
    return fits ? Py_NewRef(Py_None) : PyErr_Format(PyExc_ValueError, "the lengths differ");
}

static PyObject *combine(PyObject *module, PyObject *args) {
    Py_ssize_t kernel, count;
    Py_buffer target, rows;
    if (!PyArg_ParseTuple(args, "nw*y*n:combine", &kernel, &target, &rows, &count)) return NULL;
    const char **inputs = NULL;
    PyObject *result = NULL;
    if ((size_t)kernel >= kernel_count || count < 1 || rows.len % count ||
        rows.len / count != target.len)
        PyErr_SetString(PyExc_ValueError, "there is no such kernel, or the lengths differ");
    else if (!(inputs = PyMem_Calloc((size_t)count, sizeof *inputs)))
        PyErr_NoMemory();
    else {
        for (Py_ssize_t i = 0; i < count; i++) inputs[i] = (const char *)rows.buf + i * target.len;
        PyThreadState *thread = PyEval_SaveThread();
        kernels[kernel].run(target.buf, inputs, (size_t)count, (size_t)target.len, 0);
        PyEval_RestoreThread(thread);
        result = Py_NewRef(Py_None);
    }
    PyMem_Free(inputs);
    PyBuffer_Release(&target);
    PyBuffer_Release(&rows);
    return result;
}

static PyMethodDef functions[] = {
    {"combine", combine, METH_VARARGS, NULL},
    {"address", address, METH_O, NULL},
    {"copy_dense", copy_dense, METH_VARARGS, NULL},
    {NULL},
};

static PyModuleDef_Slot module_slots[] = {{Py_mod_exec, fill_module}, {0, NULL}};

static struct PyModuleDef module = {
    PyModuleDef_HEAD_INIT, .m_name = "actorcomm.arrays._native", .m_methods = functions,
    .m_slots = module_slots,
};

PyMODINIT_FUNC PyInit__native(void) { return PyModuleDef_Init(&module); }
