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

struct Bfloat16 : Float32 {
    typedef unsigned short Stored;
    static INLINE float load(Stored stored) { return from_bfloat16(stored); }
    static INLINE Stored store(float value) { return to_bfloat16(value); }
};

struct Float16 : Float32 {
    typedef unsigned short Stored;
    static INLINE float load(Stored stored) { return from_float16(stored); }
    static INLINE Stored store(float value) { return to_float16(value); }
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
