"""What pyproject.toml cannot say: the folder-to-package mapping and the optional C++ library."""

from glob import glob

from setuptools import Extension, find_packages, setup

FOLDERS = {
    "headrace": "async_engine",
    "headrace.api": "api",
    "headrace.cache": "cache",
    "headrace.load_tests": "load_tests",
    "headrace.sampler": "sampler",
}
NATIVE_FOLDERS = ["async_engine/backends/cpu/native", "sampler/native"]
# Python's own flags let signed integers wrap, which keeps index arithmetic in the inner loops.
OPTIMISATION = [
    "-O3",
    "-g0",
    "-fno-wrapv",
    "-fno-trapping-math",
    "-fvisibility=hidden",
    "-Wno-psabi",
]


def native_files(suffix: str) -> list[str]:
    return sorted(path for folder in NATIVE_FOLDERS for path in glob(f"{folder}/*{suffix}"))


setup(
    package_dir=FOLDERS,
    packages=[
        *FOLDERS,
        *(f"{name}.{sub}" for name, folder in FOLDERS.items() for sub in find_packages(folder)),
    ],
    ext_modules=[
        Extension(
            "headrace.backends.cpu._native",
            sources=native_files(".cpp"),
            depends=native_files(".h"),
            include_dirs=NATIVE_FOLDERS,
            language="c++",
            # No contraction: the compiler must not fuse a multiply and an add in one tile shape
            # and not in another, or a token would depend on its batch.
            extra_compile_args=[*OPTIMISATION, "-ffp-contract=off", "-std=c++17", "-pthread"],
            extra_link_args=["-pthread"],
            # Without a compiler the install still works, on the reference back end.
            optional=True,
        )
    ],
)
