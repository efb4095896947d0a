"""Builds the two optional extensions. Neither includes a torch header, so torch is not needed here.

SMOOTHCIOU_STRICT_BUILD=1 makes a failed build an error. SMOOTHCIOU_CUDA_ARCHS="80 90" picks the GPUs
to compile for, and an empty value leaves CUDA out.
"""

import hashlib
import json
import os
import platform
import re
import shutil
import subprocess
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

STRICT = os.environ.get("SMOOTHCIOU_STRICT_BUILD") == "1"
# Machine code runs on later desktop GPUs of the same major version. Any other GPU compiles the PTX at first use.
CUDA_ARCHS = os.environ.get("SMOOTHCIOU_CUDA_ARCHS", "60 70 75 80 90 100 120").split()
# Free-threaded Python has no limited API.
LIMITED_API = not sysconfig.get_config_var("Py_GIL_DISABLED")
SOURCES = sorted(path for path in Path("csrc").iterdir() if path.suffix in (".h", ".cpp", ".cu"))
SOURCES_DIGEST = "sha" + hashlib.sha256(b"".join(path.read_bytes() for path in SOURCES)).hexdigest()[:16]
SIMD_BUILDS = {"portable": (4, [])}
if platform.machine().lower() in ("x86_64", "amd64") and sys.platform != "darwin":
    SIMD_BUILDS["avx2"] = (8, ["-mavx2", "-mfma", "-mf16c"])
    SIMD_BUILDS["avx512"] = (16, ["-mavx512f", "-mavx512dq", "-mfma", "-mf16c"])


class NoToolkitError(Exception):
    """The machine has no CUDA toolkit, which even a strict build accepts."""


def find_nvcc() -> str:
    home = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH")
    folders = [f"{home}/bin"] if home else [os.environ.get("PATH", ""), "/usr/local/cuda/bin"]
    nvcc = shutil.which("nvcc", path=os.pathsep.join(folders))
    if not CUDA_ARCHS:
        raise NoToolkitError("SMOOTHCIOU_CUDA_ARCHS was empty")
    if nvcc is None:
        raise NoToolkitError("nvcc was not found")
    return nvcc


def output_of(*command: str) -> str:
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    if result.returncode:
        raise RuntimeError(f"{command[0]} failed: {result.stderr.strip()[-1000:]}")
    return result.stdout + result.stderr


class BuildKernels(build_ext):
    """Records why a build failed, since pip hides that, for `backends()` to tell."""

    def build_extensions(self) -> None:
        self.msvc = self.compiler.compiler_type == "msvc"
        self.flags = ["/std:c++17", "/O2", "/EHsc"] if self.msvc else ["-std=c++17", "-O3", "-g0", "-pthread"]
        self.flags += [] if self.msvc else ["-fno-trapping-math", "-fno-math-errno", "-Wno-psabi"]
        failures, built = {}, []
        for extension in self.extensions:
            try:
                extension.extra_compile_args = self.flags
                extension.extra_link_args = [] if self.msvc else ["-pthread"]
                (self.add_cuda if extension.name.endswith("_cuda") else self.add_simd)(extension)
                self.build_extension(extension)
                built.append(extension)
            except Exception as error:
                if STRICT and not isinstance(error, NoToolkitError):
                    raise
                failures[extension.name] = str(error)
                self.warn(f"{extension.name} was not built: {error}")
        self.extensions = built
        package = Path(self.build_lib, "smoothciou_kernels")
        package.mkdir(parents=True, exist_ok=True)
        (package / "_build_failures.json").write_text(json.dumps(failures))

    def copy_extensions_to_source(self) -> None:
        super().copy_extensions_to_source()
        shutil.copy(Path(self.build_lib, "smoothciou_kernels", "_build_failures.json"), "smoothciou_kernels")

    def add_simd(self, extension: Extension) -> None:
        if self.msvc:  # it has no vector types, and gets the scalar kernel
            return
        # Ordering instructions before registers are allocated makes GCC's loops 5 to 20% quicker.
        is_gcc = "Free Software Foundation" in output_of(*self.compiler.compiler_cxx, "--version")
        scheduling = ["-fschedule-insns", "-fsched-pressure"] if is_gcc else []

        def compiled(name: str) -> list[str]:
            lanes, flags = SIMD_BUILDS[name]
            return self.compiler.compile(
                ["csrc/cpu_simd.cpp"],
                output_dir=str(Path(self.build_temp, name)),
                macros=[("SMOOTHCIOU_LANES", str(lanes)), ("SMOOTHCIOU_SET", name)],
                extra_postargs=[*self.flags, *flags, *scheduling],
            )

        with ThreadPoolExecutor() as pool:
            extension.extra_objects += [file for files in pool.map(compiled, SIMD_BUILDS) for file in files]
        extension.define_macros += [(f"SMOOTHCIOU_HAS_{name.upper()}", None) for name in SIMD_BUILDS]

    def add_cuda(self, extension: Extension) -> None:
        nvcc = find_nvcc()
        if self.msvc and not self.compiler.initialized:
            self.compiler.initialize()
        host = ["-ccbin", self.compiler.cc, "-Xcompiler", "/MD"] if self.msvc else ["-Xcompiler", "-fPIC"]
        known = re.findall(r"sm_(\d+)\b", output_of(nvcc, "--list-gpu-code"))
        if "SMOOTHCIOU_CUDA_ARCHS" in os.environ and not set(CUDA_ARCHS) <= set(known):
            raise RuntimeError(f"SMOOTHCIOU_CUDA_ARCHS is {' '.join(CUDA_ARCHS)}, and {nvcc} knows {' '.join(known)}")
        targets = [f"-gencode=arch=compute_{arch},code=sm_{arch}" for arch in CUDA_ARCHS if arch in known]
        oldest = min(known, key=int)  # PTX runs on its own architecture and on all later ones
        targets.append(f"-gencode=arch=compute_{oldest},code=compute_{oldest}")
        kernels = Path(self.build_temp, f"gpu{self.compiler.obj_extension}")
        kernels.parent.mkdir(parents=True, exist_ok=True)
        # Division as Triton does it: within 2 ulp, without a slow path.
        command = [nvcc, "-std=c++17", "-O3", "--prec-div=false", "-Wno-deprecated-gpu-targets", *host, *targets]
        command += ["-c", "csrc/gpu.cu", "-o", str(kernels)]
        output_of(*command, "--threads=0")  # before 12.9, --dryrun fails beside it
        extension.extra_objects.append(str(kernels))
        # nvcc may be a wrapper script, so ask it where its libraries are.
        libraries = re.search(r"LIBRARIES=(.*)", output_of(*command, "--dryrun"))
        folders = re.findall(r'"(?:-L|/LIBPATH:)([^"]+)"|-L(\S+)', libraries[1] if libraries else "")
        extension.library_dirs += [quoted or bare for quoted, bare in folders]
        extension.libraries += ["cudart_static"] if self.msvc else ["cudart_static", "dl", "rt"]


def optional_extension(name: str, *sources: str) -> Extension:
    return Extension(
        f"smoothciou_kernels.{name}",
        list(sources),
        depends=[path.as_posix() for path in SOURCES],
        define_macros=[
            ("SMOOTHCIOU_SOURCES_DIGEST", SOURCES_DIGEST),
            *[("Py_LIMITED_API", "0x030A0000")] * LIMITED_API,
        ],
        py_limited_api=LIMITED_API,
        language="c++",
        optional=True,
    )


setup(
    ext_modules=[
        optional_extension("_cpu", "csrc/cpu_module.cpp", "csrc/cpu.cpp"),
        optional_extension("_cuda", "csrc/gpu_module.cpp"),
    ],
    cmdclass={"build_ext": BuildKernels},
    options={"bdist_wheel": {"py_limited_api": "cp310"}} if LIMITED_API else {},
)
