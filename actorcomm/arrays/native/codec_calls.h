/* The Python face of codecs.h. */
#ifndef ACTORCOMM_CODEC_CALLS_H
#define ACTORCOMM_CODEC_CALLS_H

#include <Python.h>

extern PyMethodDef codec_calls[];

#endif
