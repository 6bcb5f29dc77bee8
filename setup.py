"""The optional CPU kernels. Everything else about the package is in setup.cfg."""

import platform

from setuptools import Extension, setup

SOURCES = "wdsproc/codecs/kernels/native"
HEADERS = ("attention", "channelwise", "points", "products", "smooth_snake", "vectors")
BUILDS = {"avx2": ["-DLANES=8", "-mavx2"], "avx512": ["-DLANES=16", "-mavx512f"]}

setup(
    ext_modules=[
        Extension(
            f"wdsproc.codecs.kernels.native._native_{name}",
            [f"{SOURCES}/native.c"],
            depends=[f"{SOURCES}/{part}.h" for part in HEADERS],
            extra_compile_args=["-O3", "-fno-wrapv", "-mfma", "-ffp-contract=fast", *flags],
            optional=True,  # without a compiler, torch's kernels take over
        )
        for name, flags in BUILDS.items()
        if platform.machine() == "x86_64"
    ]
)
