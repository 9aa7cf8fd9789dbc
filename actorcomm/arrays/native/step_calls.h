/* The Python face of sums.h and updates.h: the arithmetic of a training step. */
#ifndef ACTORCOMM_STEP_CALLS_H
#define ACTORCOMM_STEP_CALLS_H

#include <Python.h>

extern PyMethodDef step_calls[];

#endif
