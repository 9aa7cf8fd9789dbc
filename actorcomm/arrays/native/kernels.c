#include "kernels.h"

#include <stdint.h>
#include <string.h>

#include "halves.h"
#include "vectors.h"

#ifdef __x86_64__
#include <emmintrin.h>
#endif

const char *instruction_set(void) { /* by the loader's own tests, in its order */
#ifdef HAS_CLONES
    if (__builtin_cpu_supports("avx512f")) return "AVX-512";
    if (__builtin_cpu_supports("avx2")) return "AVX2";
#endif
    return "baseline";
}

#define BLOCK_BYTES 64 /* combined at a time, so that the running totals stay in registers */

/* An ordinary store first fetches the line that it overwrites, from memory or from another core.
 * A streaming one does not. */
INLINE void store_block(char *target, const char *block, int stream) {
#ifdef __x86_64__
    if (stream) {
        for (int i = 0; i < BLOCK_BYTES / 16; i++)
            _mm_stream_si128((__m128i *)target + i, _mm_loadu_si128((const __m128i *)block + i));
        return;
    }
#endif
    memcpy(target, block, BLOCK_BYTES);
}

/* Streaming stores are not ordered with the flag that announces them, unless fenced. */
INLINE void finish_stores(int stream) {
#ifdef __x86_64__
    if (stream) _mm_sfence();
#endif
}

#define SAME(x) (x)
#define TRUTH(x) ((x) != 0)

#define ADD(a, b) ((a) + (b))
#define MULTIPLY(a, b) ((a) * (b))
#define LOWER(a, b) ((b) < (a) ? (b) : (a))
#define HIGHER(a, b) ((b) > (a) ? (b) : (a))
/* A NaN wins from either side, as in numpy. */
#define LOWER_OR_NAN(a, b) ((((b) < (a)) | ((b) != (b))) ? (b) : (a))
#define HIGHER_OR_NAN(a, b) ((((b) > (a)) | ((b) != (b))) ? (b) : (a))
#define EITHER(a, b) ((a) | (b))
#define BOTH(a, b) ((a) & (b))

#define TOTAL(x, count) (x)
#define AVERAGE(x, count) ((x) / (count))

/* Elements are stored as T and combined as WIDE, so a narrow float is rounded only once. */
#define COMBINE_BLOCK(n, T, WIDE, load, store, combine, finish)                                  \
    WIDE total[BLOCK_BYTES / sizeof(T)];                                                         \
    T block[BLOCK_BYTES / sizeof(T)];                                                            \
    LOOP for (size_t i = 0; i < (n); i++) total[i] = load(((const T *)(inputs[0] + at))[i]);     \
    for (size_t k = 1; k < count; k++) {                                                         \
        __asm__ volatile(""); /* or GCC merges pairs of these passes into one scalar loop */     \
        LOOP for (size_t i = 0; i < (n); i++) {                                                  \
            WIDE a = total[i], b = load(((const T *)(inputs[k] + at))[i]);                       \
            total[i] = combine(a, b);                                                            \
        }                                                                                        \
    }                                                                                            \
    LOOP for (size_t i = 0; i < (n); i++) block[i] = store(finish(total[i], (int)count));

#define KERNEL(attribute, name, T, ...)                                                          \
    __attribute__((cold, noinline)) static void name##_tail(                                     \
        char *target, const char *const *inputs, size_t count, size_t at, size_t nbytes) {       \
        COMBINE_BLOCK(nbytes / sizeof(T), T, __VA_ARGS__)                                        \
        memcpy(target + at, block, nbytes);                                                      \
    }                                                                                            \
    INLINE void name##_blocks(char *target, const char *const *inputs, size_t count,             \
                              size_t nbytes, int stream) {                                       \
        for (size_t at = 0; at < nbytes; at += BLOCK_BYTES) {                                    \
            COMBINE_BLOCK(BLOCK_BYTES / sizeof(T), T, __VA_ARGS__)                               \
            store_block(target + at, (const char *)block, stream);                               \
        }                                                                                        \
    }                                                                                            \
    attribute static void name(char *target, const char *const *inputs, size_t count,            \
                               size_t nbytes, int stream) {                                      \
        size_t whole = nbytes - nbytes % BLOCK_BYTES;                                            \
        if (count == 2) /* a copy of the loop that keeps both pointers in registers */           \
            name##_blocks(target, (const char *[]){inputs[0], inputs[1]}, 2, whole, stream);     \
        else                                                                                     \
            name##_blocks(target, inputs, count, whole, stream);                                 \
        if (whole < nbytes) name##_tail(target, inputs, count, whole, nbytes - whole);           \
        finish_stores(stream);                                                                   \
    }

/* Sums and products wrap alike for both signs, and wrapping is defined only for unsigned. */
#define MULTIPLY_WRAPPING(a, b) (1u * (a) * (b))
#define INTEGER_KERNELS(bits, S, U)                                                              \
    KERNEL(VECTORISED, sum_##bits, U, U, SAME, SAME, ADD, TOTAL)                                 \
    KERNEL(VECTORISED, prod_##bits, U, U, SAME, SAME, MULTIPLY_WRAPPING, TOTAL)                  \
    KERNEL(VECTORISED, min_int##bits, S, S, SAME, SAME, LOWER, TOTAL)                            \
    KERNEL(VECTORISED, max_int##bits, S, S, SAME, SAME, HIGHER, TOTAL)                           \
    KERNEL(VECTORISED, min_uint##bits, U, U, SAME, SAME, LOWER, TOTAL)                           \
    KERNEL(VECTORISED, max_uint##bits, U, U, SAME, SAME, HIGHER, TOTAL)

#define FLOAT_KERNELS(attribute, dtype, T, WIDE, load, store)                                    \
    KERNEL(attribute, sum_##dtype, T, WIDE, load, store, ADD, TOTAL)                             \
    KERNEL(attribute, mean_##dtype, T, WIDE, load, store, ADD, AVERAGE)                          \
    KERNEL(attribute, prod_##dtype, T, WIDE, load, store, MULTIPLY, TOTAL)                       \
    KERNEL(attribute, min_##dtype, T, WIDE, load, store, LOWER_OR_NAN, TOTAL)                    \
    KERNEL(attribute, max_##dtype, T, WIDE, load, store, HIGHER_OR_NAN, TOTAL)

#define COMPLEX_PRODUCT(dtype, T) KERNEL(, prod_##dtype, T, T, SAME, SAME, MULTIPLY, TOTAL)

KERNEL(VECTORISED, any_bool, uint8_t, uint8_t, TRUTH, SAME, EITHER, TOTAL)
KERNEL(VECTORISED, all_bool, uint8_t, uint8_t, TRUTH, SAME, BOTH, TOTAL)
INTEGER_KERNELS(8, int8_t, uint8_t)
INTEGER_KERNELS(16, int16_t, uint16_t)
INTEGER_KERNELS(32, int32_t, uint32_t)
INTEGER_KERNELS(64, int64_t, uint64_t)
FLOAT_KERNELS(VECTORISED, float16, uint16_t, float, from_float16, to_float16)
FLOAT_KERNELS(VECTORISED, bfloat16, uint16_t, float, from_bfloat16, to_bfloat16)
FLOAT_KERNELS(VECTORISED, float32, float, float, SAME, SAME)
FLOAT_KERNELS(VECTORISED, float64, double, double, SAME, SAME)
FLOAT_KERNELS(, longdouble, long double, long double, SAME, SAME)
COMPLEX_PRODUCT(complex64, float _Complex)
COMPLEX_PRODUCT(complex128, double _Complex)
COMPLEX_PRODUCT(clongdouble, long double _Complex)

/* An x87 long double fills 10 of its 16 bytes. The rest must not differ between ranks. */
#define ZERO_PADDED(name)                                                                        \
    static void padded_##name(char *target, const char *const *inputs, size_t count,             \
                              size_t nbytes, int stream) {                                       \
        name(target, inputs, count, nbytes, 0);                                                  \
        if (__LDBL_MANT_DIG__ == 64)                                                             \
            for (size_t at = 0; at < nbytes; at += sizeof(long double))                          \
                memset(target + at + 10, 0, sizeof(long double) - 10);                           \
    }
ZERO_PADDED(sum_longdouble)
ZERO_PADDED(mean_longdouble)
ZERO_PADDED(prod_longdouble)
ZERO_PADDED(min_longdouble)
ZERO_PADDED(max_longdouble)
ZERO_PADDED(prod_clongdouble)

#define INTEGER_NAMES(dtype, bits)                                                               \
    {"sum:" #dtype, sum_##bits}, {"prod:" #dtype, prod_##bits}, {"min:" #dtype, min_##dtype},    \
        {"max:" #dtype, max_##dtype}
#define FLOAT_NAMES(prefix, dtype)                                                               \
    {"sum:" #dtype, prefix##sum_##dtype}, {"mean:" #dtype, prefix##mean_##dtype},                \
        {"prod:" #dtype, prefix##prod_##dtype}, {"min:" #dtype, prefix##min_##dtype},            \
        {"max:" #dtype, prefix##max_##dtype}
#define COMPLEX_NAMES(prefix, dtype, part)                                                       \
    {"sum:" #dtype, prefix##sum_##part}, {"mean:" #dtype, prefix##mean_##part},                  \
        {"prod:" #dtype, prefix##prod_##dtype}

const NamedKernel kernels[] = {
    {"sum:bool", any_bool},
    {"prod:bool", all_bool},
    {"min:bool", all_bool},
    {"max:bool", any_bool},
    INTEGER_NAMES(int8, 8),
    INTEGER_NAMES(uint8, 8),
    INTEGER_NAMES(int16, 16),
    INTEGER_NAMES(uint16, 16),
    INTEGER_NAMES(int32, 32),
    INTEGER_NAMES(uint32, 32),
    INTEGER_NAMES(int64, 64),
    INTEGER_NAMES(uint64, 64),
    FLOAT_NAMES(, float16),
    FLOAT_NAMES(, bfloat16),
    FLOAT_NAMES(, float32),
    FLOAT_NAMES(, float64),
    FLOAT_NAMES(padded_, longdouble),
    COMPLEX_NAMES(, complex64, float32),
    COMPLEX_NAMES(, complex128, float64),
    COMPLEX_NAMES(padded_, clongdouble, longdouble),
};
const size_t kernel_count = sizeof kernels / sizeof kernels[0];

/* Loads come in long runs before their stores. A load that follows a streaming store with the same
 * low address bits waits for it, and numpy's arrays begin just 16 bytes into a page: taking turns
 * made one array in eight four times slower. */
void copy_streaming(char *target, const char *source, size_t nbytes) {
    size_t at = 0;
#ifdef __x86_64__
    __m128i run[16];
    at = -(uintptr_t)target % 64; /* Whole cache lines need no merging. */
    if (at > nbytes) at = nbytes;
    memcpy(target, source, at);
    for (; at + sizeof run <= nbytes; at += sizeof run) {
        for (int i = 0; i < 16; i++) run[i] = _mm_loadu_si128((const __m128i *)(source + at) + i);
        for (int i = 0; i < 16; i++) _mm_stream_si128((__m128i *)(target + at) + i, run[i]);
    }
    finish_stores(1);
#endif
    memcpy(target + at, source + at, nbytes - at);
}
