/* The fields of an operation. actorcomm/arrays/_native.pyi documents it. */
#ifndef ACTORCOMM_HANDLE_H
#define ACTORCOMM_HANDLE_H

#include <Python.h>

extern PyType_Spec Handle_spec;

#endif
