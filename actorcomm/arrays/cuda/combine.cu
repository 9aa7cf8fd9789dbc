/* The reductions of native/kernels.c. KIND is one of the structs here, which says how elements are
 * stored, and how they are combined. */

enum Op { SUM, MEAN, PROD, MIN, MAX }; /* as in dtypes.OPS */

template <typename T> struct Unchanged {
    typedef T Stored;
    typedef T Wide;
    static INLINE T load(T stored) { return stored; }
    static INLINE T store(T wide) { return wide; }
    static INLINE T average(T total, int) { return total; } /* Only floats are asked for one. */
};

struct Bool : Unchanged<unsigned char> {
    static INLINE Wide load(Stored stored) { return stored != 0; }
    static INLINE Wide join(Op op, Wide a, Wide b) {
        return op == SUM || op == MAX ? a | b : a & b;
    }
};

template <typename T> struct Integer : Unchanged<T> {
    static INLINE T join(Op op, T a, T b) {
        if (op == MIN) return b < a ? b : a;
        if (op == MAX) return b > a ? b : a;
        unsigned long long x = a, y = b; /* Wrapping is defined only for unsigned. */
        return (T)(op == PROD ? x * y : x + y);
    }
};

typedef Integer<signed char> Int8;
typedef Integer<short> Int16;
typedef Integer<int> Int32;
typedef Integer<long long> Int64;
typedef Integer<unsigned char> Uint8;
typedef Integer<unsigned short> Uint16;
typedef Integer<unsigned> Uint32;
typedef Integer<unsigned long long> Uint64;

template <typename T> struct Float : Unchanged<T> {
    static INLINE T average(T total, int count) { return over(total, (T)count); }
    static INLINE T join(Op op, T a, T b) {
        if (op == MIN) return below(b, a) || is_nan(b) ? b : a;
        if (op == MAX) return below(a, b) || is_nan(b) ? b : a;
        return op == PROD ? times(a, b) : plus(a, b);
    }
};

typedef Float<float> Float32;
typedef Float<double> Float64;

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

struct Bfloat16 : Float32 {
    typedef unsigned short Stored;
    static INLINE float load(Stored stored) { return float_of_bits((unsigned)stored << 16); }
    static INLINE Stored store(float value) {
        unsigned bits = bits_of_float(value);
        return is_nan(value) ? (bits >> 16) | 0x40 : (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16;
    }
};

#define HALF_REBIAS ((127u - 15u) << 23)

struct Float16 : Float32 {
    typedef unsigned short Stored;
    static INLINE float load(Stored half) {
        unsigned magnitude = half & 0x7FFFu, bits = (magnitude << 13) + HALF_REBIAS;
        if (magnitude >= 0x7C00) bits |= 0x7F800000;
        if (magnitude < 0x400) bits = bits_of_float(times((float)magnitude, 1.0f / (1 << 24)));
        return float_of_bits(bits | ((half & 0x8000u) << 16));
    }
    static INLINE Stored store(float value) {
        unsigned bits = bits_of_float(value), magnitude = bits & 0x7FFFFFFF;
        unsigned half = (magnitude - HALF_REBIAS + 0xFFF + ((magnitude >> 13) & 1)) >> 13;
        /* Beside 0.5 a float's last place is 2^-24, so this sum rounds as a subnormal half does. */
        if (magnitude < bits_of_float(1.0f / (1 << 14)))
            half = bits_of_float(plus(float_of_bits(magnitude), 0.5f)) - bits_of_float(0.5f);
        if (magnitude >= bits_of_float(65520.0f)) half = 0x7C00;
        if (magnitude > 0x7F800000) half = 0x7E00;
        return half | ((bits >> 16) & 0x8000);
    }
};

template <typename T> struct Pair {
    T re, im;
};

template <typename T> struct Complex : Unchanged<Pair<T> > {
    typedef Pair<T> Z;

    static INLINE Z average(Z total, int count) {
        return Z{over(total.re, (T)count), over(total.im, (T)count)};
    }
    static INLINE Z join(Op op, Z a, Z b) {
        if (op != PROD) return Z{plus(a.re, b.re), plus(a.im, b.im)};
        Z z = product(a, b);
        /* In C, a product that has an infinite factor or term is infinite, even beside a NaN. */
        if (!is_nan(z.re) || !is_nan(z.im) || !meets_infinity(a, b)) return z;
        z = product(direction(a), direction(b));
        T infinity = cast<T>(float_of_bits(0x7F800000));
        return Z{times(infinity, z.re), times(infinity, z.im)};
    }

    static INLINE Z product(Z a, Z b) {
        return Z{minus(times(a.re, b.re), times(a.im, b.im)),
                 plus(times(a.re, b.im), times(a.im, b.re))};
    }
    static INLINE bool is_infinite(T x) { return !is_nan(x) && is_nan(minus(x, x)); }
    static INLINE bool is_infinite(Z z) { return is_infinite(z.re) || is_infinite(z.im); }
    static INLINE bool meets_infinity(Z a, Z b) {
        return is_infinite(a) || is_infinite(b) ||
               is_infinite(Z{times(a.re, b.re), times(a.im, b.im)}) ||
               is_infinite(Z{times(a.re, b.im), times(a.im, b.re)});
    }
    static INLINE Z direction(Z z) {
        return Z{part(z.re, is_infinite(z)), part(z.im, is_infinite(z))};
    }
    static INLINE T part(T x, bool of_infinite) {
        if (is_infinite(x)) return below(x, (T)0) ? (T)-1 : (T)1;
        return of_infinite || is_nan(x) ? (T)0 : x;
    }
};

typedef Complex<float> Complex64;
typedef Complex<double> Complex128;

template <Op op>
INLINE void combine_as(KIND::Stored *target, const KIND::Stored *rows, int count, Index length) {
    FOR_EACH(i, length) {
        KIND::Wide total = KIND::load(rows[i]);
        for (int row = 1; row < count; row++)
            total = KIND::join(op, total, KIND::load(rows[row * length + i]));
        target[i] = KIND::store(op == MEAN ? KIND::average(total, count) : total);
    }
}

extern "C" __global__ void combine(void *target, const void *rows, int count, Index length,
                                   int op) {
    KIND::Stored *to = (KIND::Stored *)target;
    const KIND::Stored *from = (const KIND::Stored *)rows;
    if (op == SUM) combine_as<SUM>(to, from, count, length);
    if (op == MEAN) combine_as<MEAN>(to, from, count, length);
    if (op == PROD) combine_as<PROD>(to, from, count, length);
    if (op == MIN) combine_as<MIN>(to, from, count, length);
    if (op == MAX) combine_as<MAX>(to, from, count, length);
}
