/* Goes before every kernel: native/stored.h, an element at a time. */

enum Format { FLOAT16, BFLOAT16, FLOAT32, FLOAT64 };

template <typename Real> INLINE Real load(const void *array, Index format, Index i) {
    if (format == FLOAT32) return cast<Real>(((const float *)array)[i]);
    if (format == FLOAT64) return cast<Real>(((const double *)array)[i]);
    unsigned short half = ((const unsigned short *)array)[i];
    return cast<Real>(format == BFLOAT16 ? from_bfloat16(half) : from_float16(half));
}

template <typename Real> INLINE void store(void *array, Index format, Index i, Real value) {
    if (format == FLOAT32)
        ((float *)array)[i] = cast<float>(value);
    else if (format == FLOAT64)
        ((double *)array)[i] = cast<double>(value);
    else if (format == BFLOAT16)
        ((unsigned short *)array)[i] = to_bfloat16(cast<float>(value));
    else
        ((unsigned short *)array)[i] = to_float16(cast<float>(value));
}
