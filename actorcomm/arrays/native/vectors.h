/* What lets the compiler turn plain loops into SIMD ones. */
#ifndef ACTORCOMM_VECTORS_H
#define ACTORCOMM_VECTORS_H

#include <stddef.h>
#include <stdint.h>

/* The loader picks the widest version that this processor runs. That needs glibc's ifunc. */
#if defined(__x86_64__) && defined(__GLIBC__) && defined(__has_attribute)
#if __has_attribute(target_clones)
#define HAS_CLONES
#endif
#endif
#ifdef HAS_CLONES
#define VECTORISED __attribute__((target_clones("avx512f", "avx2", "default")))
#else
#define VECTORISED
#endif

#define INLINE static inline __attribute__((always_inline))

/* Unrolled before it is vectorised, a short loop would stay scalar. */
#define LOOP _Pragma("GCC unroll 1")

/* A loop whose rounds do not depend on each other. */
#define EACH(i, count) _Pragma("GCC ivdep") for (size_t i = 0; i < (count); i++)

#define STRETCH 256 /* elements that are worked on at a time, in the cache's first level */

INLINE size_t least(size_t a, size_t b) { return a < b ? a : b; }

#endif
