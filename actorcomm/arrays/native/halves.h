/* float16 and bfloat16, to and from float32. Rounding is to the nearest, and ties go to even. */
#ifndef ACTORCOMM_HALVES_H
#define ACTORCOMM_HALVES_H

#include <string.h>

#include "vectors.h"

INLINE float float_of_bits(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

INLINE uint32_t bits_of_float(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

/* A choice without a branch, which the compiler can vectorise around float arithmetic. */
INLINE uint32_t pick(int condition, uint32_t yes, uint32_t no) {
    uint32_t mask = -(uint32_t)(condition != 0);
    return (yes & mask) | (no & ~mask);
}

INLINE float from_bfloat16(uint16_t bits) { return float_of_bits((uint32_t)bits << 16); }

INLINE uint16_t to_bfloat16(float value) {
    uint32_t bits = bits_of_float(value);
    uint32_t nearest_even = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16;
    return (uint16_t)pick((bits & 0x7FFFFFFF) > 0x7F800000, (bits >> 16) | 0x40, nearest_even);
}

#define HALF_REBIAS ((127u - 15u) << 23)

INLINE float from_float16(uint16_t half) {
    uint32_t magnitude = half & 0x7FFFu;
    uint32_t normal = (magnitude << 13) + HALF_REBIAS;
    uint32_t bits = pick(magnitude >= 0x7C00, normal | 0x7F800000, normal);
    bits = pick(magnitude < 0x400, bits_of_float((float)(int32_t)magnitude * 0x1p-24f), bits);
    return float_of_bits(bits | ((uint32_t)(half & 0x8000u) << 16));
}

INLINE uint16_t to_float16(float value) {
    uint32_t bits = bits_of_float(value), magnitude = bits & 0x7FFFFFFF;
    uint32_t half = (magnitude - HALF_REBIAS + 0xFFF + ((magnitude >> 13) & 1)) >> 13;
    /* Beside 0.5 a float's last place is 2^-24, so this sum rounds as a subnormal half does. */
    uint32_t subnormal = bits_of_float(float_of_bits(magnitude) + 0.5f) - bits_of_float(0.5f);
    half = pick(magnitude < bits_of_float(0x1p-14f), subnormal, half);
    half = pick(magnitude >= bits_of_float(65520.0f), 0x7C00, half);
    half = pick(magnitude > 0x7F800000, 0x7E00, half);
    return (uint16_t)(half | ((bits >> 16) & 0x8000));
}

#endif
