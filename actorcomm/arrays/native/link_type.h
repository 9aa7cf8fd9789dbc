/* The Python face of a link. actorcomm/arrays/_native.pyi documents it. */
#ifndef ACTORCOMM_LINK_TYPE_H
#define ACTORCOMM_LINK_TYPE_H

#include <Python.h>

#include "link.h"

extern PyType_Spec Link_spec;

/* The link inside a Python object, or NULL with an exception set. */
Link *link_of(PyObject *object);

#endif
