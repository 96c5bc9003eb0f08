"""Builds the C++ kernels, and installs recipes/ as megatron_mpo.recipes."""

import sys
from pathlib import Path

from pybind11.setup_helpers import Pybind11Extension
from setuptools import find_packages, setup

# torch's Linux wheels use GNU OpenMP too, so the kernels share torch's threads. Apple's compiler has no OpenMP.
OPENMP = ["-fopenmp"] if sys.platform == "linux" else []
TEMPLATES = "megatron_mpo.jobs.report.templates"

setup(
    packages=sorted({*find_packages(include=["megatron_mpo*"]), "megatron_mpo.recipes", TEMPLATES}),
    package_dir={"megatron_mpo.recipes": "recipes"},
    package_data={"megatron_mpo": ["py.typed"], TEMPLATES: ["page.*"]},
    ext_modules=[
        Pybind11Extension(
            "megatron_mpo.kernels._cpu",
            ["csrc/module.cpp"],
            depends=sorted(map(str, Path("csrc").glob("*.h"))),
            cxx_std=17,
            extra_compile_args=["-O3", "-ffp-contract=fast", "-Wno-psabi", *OPENMP],
            extra_link_args=OPENMP,
            optional=True,  # without a compiler everything runs on plain torch, and says so
        )
    ],
)
