"""Builds the C extension. Everything else is in pyproject.toml."""

from setuptools import Extension, setup

NATIVE = "actorcomm/arrays/native"
PARTS = (
    *("codec_calls", "codecs", "kernels", "lane", "link", "link_type"),
    *("step_calls", "sums", "traffic", "updates"),
)
HEADERS = (*PARTS, "buffers", "codecs_of_real", "halves", "stored", "updates_of_real", "vectors")

setup(
    ext_modules=[
        Extension(
            "actorcomm.arrays._native",
            sources=[f"{NATIVE}/{name}.c" for name in ("module", *PARTS)],
            depends=[f"{NATIVE}/{name}.h" for name in HEADERS],
            define_macros=[("Py_LIMITED_API", "0x030B0000")],
            py_limited_api=True,
            extra_compile_args=[
                "-O3",
                "-g0",
                "-std=gnu11",
                "-ffp-contract=off",  # A fused multiply-add would round unlike other processors.
                "-fno-math-errno",  # A square root that sets errno cannot be vectorised.
                "-Wall",
                "-fvisibility=hidden",
            ],
        )
    ],
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
