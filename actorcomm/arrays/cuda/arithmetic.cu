/* Goes before every kernel: IEEE arithmetic, which gives the bits that the host's does.
 *
 * CuPy compiles with -ftz=true, whatever it is asked, so an operator on a float would flush
 * subnormals to zero. An instruction that is written out does not. Doubles are never flushed. */

typedef long long Index;

#define INLINE __device__ inline

#define FOR_EACH(i, length)                                                                      \
    for (Index i = (Index)blockIdx.x * blockDim.x + threadIdx.x; i < (length);                   \
         i += (Index)gridDim.x * blockDim.x)

#ifdef __CUDA_ARCH__
#define EXACTLY(expression, ...) asm(__VA_ARGS__)
#else /* A host's compiler, for checking the kernels without a GPU. */
#define EXACTLY(expression, ...) result = (expression)
#endif

#define OPERATOR(name, symbol, instruction)                                                      \
    INLINE double name(double a, double b) { return a symbol b; }                                \
    INLINE float name(float a, float b) {                                                        \
        float result;                                                                            \
        EXACTLY(a symbol b, instruction " %0, %1, %2;" : "=f"(result) : "f"(a), "f"(b));         \
        return result;                                                                           \
    }

OPERATOR(plus, +, "add.rn.f32")
OPERATOR(minus, -, "sub.rn.f32")
OPERATOR(times, *, "mul.rn.f32")
OPERATOR(over, /, "div.rn.f32")

INLINE double root(double a) { return sqrt(a); }
INLINE float root(float a) {
    float result;
    EXACTLY(sqrtf(a), "sqrt.rn.f32 %0, %1;" : "=f"(result) : "f"(a));
    return result;
}

INLINE bool below(double a, double b) { return a < b; }
INLINE bool below(float a, float b) {
    unsigned result;
    EXACTLY(a < b, "set.lt.u32.f32 %0, %1, %2;" : "=r"(result) : "f"(a), "f"(b));
    return result != 0;
}

INLINE bool is_nan(double a) { return a != a; }
INLINE bool is_nan(float a) {
    unsigned result;
    EXACTLY(a != a, "set.nan.u32.f32 %0, %1, %1;" : "=r"(result) : "f"(a));
    return result != 0;
}

INLINE void assign(double &result, double a) { result = a; }
INLINE void assign(float &result, float a) { result = a; }
INLINE void assign(double &result, float a) {
    EXACTLY(a, "cvt.f64.f32 %0, %1;" : "=d"(result) : "f"(a));
}
INLINE void assign(float &result, double a) {
    EXACTLY((float)a, "cvt.rn.f32.f64 %0, %1;" : "=f"(result) : "d"(a));
}

template <typename To, typename From> INLINE To cast(From a) {
    To result;
    assign(result, a);
    return result;
}

/* A `sign` of 0 writes the value; 1 and -1 add it and subtract it. */
template <typename T> INLINE void put(T &out, T value, Index sign) {
    out = !sign ? value : sign > 0 ? plus(out, value) : minus(out, value);
}
