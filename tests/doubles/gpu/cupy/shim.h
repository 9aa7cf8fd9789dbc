// Lets g++ compile CUDA kernels that use no shared memory and no barriers. Like NVRTC, it offers
// no standard headers. __CUDA_ARCH__ stays undefined, so that a kernel can leave out its PTX.
#define __global__
#define __device__
#define __host__
#define __constant__
#define __forceinline__ inline __attribute__((always_inline))
#define __launch_bounds__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __CUDACC_RTC__ 1

typedef __SIZE_TYPE__ size_t;
struct dim3 { unsigned x, y, z; };
static __thread dim3 gridDim, blockDim, blockIdx, threadIdx;

#define SHIM_BITS(name, To, From) \
    inline To name(From value) { return __builtin_bit_cast(To, value); }
SHIM_BITS(__float_as_uint, unsigned, float)
SHIM_BITS(__uint_as_float, float, unsigned)
SHIM_BITS(__float_as_int, int, float)
SHIM_BITS(__int_as_float, float, int)
SHIM_BITS(__double_as_longlong, long long, double)
SHIM_BITS(__longlong_as_double, double, long long)

#define SHIM_MATH(name) \
    inline float name##f(float x) { return __builtin_##name##f(x); } \
    inline float name(float x) { return __builtin_##name##f(x); } \
    inline double name(double x) { return __builtin_##name(x); }
SHIM_MATH(sqrt) SHIM_MATH(fabs) SHIM_MATH(exp) SHIM_MATH(log) SHIM_MATH(floor) SHIM_MATH(rint)

#define SHIM_ROUNDED(name, op) \
    inline float __f##name##_rn(float a, float b) { return a op b; } \
    inline double __d##name##_rn(double a, double b) { return a op b; }
SHIM_ROUNDED(add, +) SHIM_ROUNDED(sub, -) SHIM_ROUNDED(mul, *) SHIM_ROUNDED(div, /)

template <class T> bool isnan(T x) { return __builtin_isnan(x); }
template <class T> bool isinf(T x) { return __builtin_isinf(x); }
template <class T> bool isfinite(T x) { return __builtin_isfinite(x); }
template <class T> bool signbit(T x) { return __builtin_signbit(x); }
template <class T> T min(T a, T b) { return b < a || a != a ? b : a; }
template <class T> T max(T a, T b) { return b > a || a != a ? b : a; }
template <class T> T atomicAdd(T* at, T x) { T old = *at; *at += x; return old; }
inline int __clz(int x) { return x ? __builtin_clz(x) : 32; }
inline int __popc(unsigned x) { return __builtin_popcount(x); }

namespace shim {

// The alignment that a pointer parameter needs, or 0 for a value.
template <class T> constexpr int alignment = 0;
template <class T> constexpr int alignment<T*> = alignof(T);
template <> constexpr int alignment<void*> = 1;
template <> constexpr int alignment<const void*> = 1;

template <class... Parameters> int describe(void (*)(Parameters...), int* out) {
    ((*out++ = sizeof(Parameters), *out++ = alignment<Parameters>), ...);
    return sizeof...(Parameters);
}

template <class T> T load(const void* bytes) {
    T value;
    __builtin_memcpy(&value, bytes, sizeof value);
    return value;
}

template <int... Places> struct Sequence {};

// Backwards, because a kernel must not depend on the order of its threads.
#define SHIM_EACH(index, size) \
    for (index.z = size.z; index.z--;) for (index.y = size.y; index.y--;) \
        for (index.x = size.x; index.x--;)

template <class... Parameters, int... Places>
void run(void (*kernel)(Parameters...), void** arguments, Sequence<Places...>) {
    SHIM_EACH(blockIdx, gridDim) SHIM_EACH(threadIdx, blockDim)
        kernel(load<Parameters>(arguments[Places])...);
}

template <class... Parameters>
void launch(void (*kernel)(Parameters...), const dim3* sizes, void** arguments) {
    gridDim = sizes[0], blockDim = sizes[1];
    run(kernel, arguments, Sequence<__integer_pack(int(sizeof...(Parameters)))...>());
}

}  // namespace shim
