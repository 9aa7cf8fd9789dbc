/* Goes before every kernel: native/halves.h. */

union Word {
    float value;
    unsigned bits;
};

INLINE float float_of_bits(unsigned bits) {
    Word word;
    word.bits = bits;
    return word.value;
}

INLINE unsigned bits_of_float(float value) {
    Word word;
    word.value = value;
    return word.bits;
}

INLINE float from_bfloat16(unsigned short half) { return float_of_bits((unsigned)half << 16); }

INLINE unsigned short to_bfloat16(float value) {
    unsigned bits = bits_of_float(value);
    return is_nan(value) ? (bits >> 16) | 0x40 : (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16;
}

#define HALF_REBIAS ((127u - 15u) << 23)

INLINE float from_float16(unsigned short half) {
    unsigned magnitude = half & 0x7FFFu, bits = (magnitude << 13) + HALF_REBIAS;
    if (magnitude >= 0x7C00) bits |= 0x7F800000;
    if (magnitude < 0x400) bits = bits_of_float(times((float)magnitude, 1.0f / (1 << 24)));
    return float_of_bits(bits | ((half & 0x8000u) << 16));
}

INLINE unsigned short to_float16(float value) {
    unsigned bits = bits_of_float(value), magnitude = bits & 0x7FFFFFFF;
    unsigned half = (magnitude - HALF_REBIAS + 0xFFF + ((magnitude >> 13) & 1)) >> 13;
    /* Beside 0.5 a float's last place is 2^-24, so this sum rounds as a subnormal half does. */
    if (magnitude < bits_of_float(1.0f / (1 << 14)))
        half = bits_of_float(plus(float_of_bits(magnitude), 0.5f)) - bits_of_float(0.5f);
    if (magnitude >= bits_of_float(65520.0f)) half = 0x7C00;
    if (magnitude > 0x7F800000) half = 0x7E00;
    return half | ((bits >> 16) & 0x8000);
}
