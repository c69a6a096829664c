"""Debian's packages for what a CMake or autotools project looks for."""

import re

MPI = "libmpich-dev"
# Each package with its names in find_package, pkg_check_modules or AC_CHECK_LIB, in lower case. The last need none.
PACKAGES = """
    libblas-dev=blas libboost-all-dev=boost libbz2-dev=bzip2,bz2 libcurl4-openssl-dev=curl,libcurl
    libeigen3-dev=eigen,eigen3 libexpat1-dev=expat libfftw3-dev=fftw,fftw3,fftw3f,fftw3l libfmt-dev=fmt
    libgmp-dev=gmp libgsl-dev=gsl libgtest-dev=gtest libhdf5-dev=hdf5 libhwloc-dev=hwloc libjpeg-dev=jpeg,libjpeg
    liblapack-dev=lapack libmetis-dev=metis libmpich-dev=mpi,mpich libnetcdf-dev=netcdf
    libnetcdff-dev=netcdf-fortran libopenblas-dev=openblas libopencv-dev=opencv,opencv4 libpng-dev=png,libpng
    libspdlog-dev=spdlog libsqlite3-dev=sqlite3 libssl-dev=openssl,ssl,crypto libsuitesparse-dev=suitesparse
    libtbb-dev=tbb libtiff-dev=tiff libxml2-dev=libxml2,libxml-2.0 libyaml-cpp-dev=yaml-cpp libzstd-dev=zstd,libzstd
    nlohmann-json3-dev=nlohmann_json zlib1g-dev=zlib,z python3-dev=python,python3 pybind11-dev=pybind11 git=git
    bison=bison flex=flex =threads,openmp,pkgconfig,m,pthread,dl,rt
"""
OPTIONS = re.compile(r"REQUIRED|QUIET|IMPORTED_TARGET|GLOBAL|NO_CMAKE_\w+|[<>=]+|[\d.]+|\$.*")


def needed_by(text: str) -> tuple[list[str], list[str]]:
    """Return the packages for a project's build files, and the required libraries that have no known package."""
    text = re.sub(r"(?m)(#|^dnl ).*", "", text)
    wanted = {name: "REQUIRED" in rest for name, rest in re.findall(r"(?i)find_package\s*\(\s*([\w-]+)([^)]*)", text)}
    for words in re.findall(r"(?:(?i:pkg_(?:check|search)_modules?))\s*\(\s*\[?\w+\]?,?\s*\[?([^)\],]*)", text):
        names = (re.split(r"[<>=]", word)[0] for word in words.split() if not OPTIONS.fullmatch(word))
        wanted |= dict.fromkeys(filter(None, names), True)
    wanted |= dict.fromkeys(re.findall(r"AC_CHECK_LIB\(\s*\[?([\w+-]+)", text), False)
    known = {
        name: package for package, names in (pair.split("=") for pair in PACKAGES.split()) for name in names.split(",")
    }
    packages = [known.get(name.lower()) for name in wanted]
    if re.search(r"A\w+_MPI\b|\bmpicc\b", text):
        packages.append(MPI)
    if re.search(r"(?i)(project|enable_language)\s*\([^)]*Fortran|AC_PROG_F(C|77)", text):
        packages.append("gfortran")
    parallel = {"libhdf5-dev": "libhdf5-mpich-dev"} if MPI in packages else {}
    unknown = [name for name, is_required in wanted.items() if is_required and name.lower() not in known]
    return [parallel.get(name, name) for name in dict.fromkeys(packages) if name], unknown
