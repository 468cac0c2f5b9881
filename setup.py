"""Builds each csrc/LAYER/NAME.pyx as shmvec.native.NAME. The metadata is in pyproject.toml."""

import os
import re
import shutil
import sys
import sysconfig
from pathlib import Path

import numpy
from Cython.Build import cythonize
from setuptools import Extension, setup

SOURCES = Path("csrc")
HEADERS = sorted(SOURCES.glob("*/*.h"))

# Cython finds a .pxd by its module's dotted name, both in this build and in a user's cimport. So
# the .pxd files, and the headers that they need, are copied into the package.
for declaration in [*SOURCES.glob("*/*.pxd"), *HEADERS]:
    shutil.copy2(declaration, "shmvec/native")

# If CFLAGS has an optimisation level, that level is used. Otherwise -O2 is added, because setting
# CFLAGS replaces Python's own flags, and their optimisation level with them.
OPTIMISE = [] if re.search(r"(^|\s)-O", os.environ.get("CFLAGS", "")) else ["-O2"]
# These flags let the wrappers' loops be vectorised, and make them round after every operation as
# NumPy does.
ARITHMETIC = ["-fno-math-errno", "-ffp-contract=off"]
FLAGS = [*OPTIMISE, "-ftree-vectorize", "-g0"]
if sys.platform == "win32":
    # These flags are for MSVC, whose optimisation setuptools already turns on. Only /fp:strict lets
    # code read the floating-point exception flags.
    FLAGS, ARITHMETIC = ["/std:c11"], ["/fp:strict"]

extensions = [
    Extension(
        f"shmvec.native.{source.stem}",
        [str(source)],
        depends=[str(header) for header in HEADERS],
        include_dirs=[str(SOURCES / "system"), str(source.parent), numpy.get_include()],
        define_macros=[("NPY_NO_DEPRECATED_API", "NPY_1_7_API_VERSION")],
        extra_compile_args=[*FLAGS, *ARITHMETIC * (source.parent.name == "wrappers")],
        libraries=["rt"] if "linux" in sysconfig.get_platform() else [],  # for glibc before 2.34
    )
    for source in sorted(SOURCES.glob("*/*.pyx"))
]

setup(
    ext_modules=cythonize(
        extensions,
        build_dir="build/cython",
        compiler_directives={
            "language_level": 3,
            "boundscheck": False,
            "wraparound": False,
            "cdivision": True,
            "auto_pickle": False,
            "autotestdict": False,
        },
    ),
    options={"build_ext": {"parallel": os.cpu_count()}},
)
