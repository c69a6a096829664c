description: MPICH built from source with PMIx, for srun --mpi=pmix, with OSU and IMB. It has no mpiexec

params:
  version: {default: 4.3.2}
  url: {default: "https://www.mpich.org/static/downloads/${{ params.version }}/mpich-${{ params.version }}.tar.gz"}
  sha256: {default: 47d774587a7156a53752218c811c852e70ac44db9c502dc3f399b4cb817e3818}
  device: {default: ucx, choices: [ucx, libfabric], description: What carries messages between nodes}
  cuda: {type: bool, default: false, description: Take buffers in GPU memory; this adds the cuda block}
  compilers: {type: bool, default: false, description: Keep mpicc working in the image}
  osu: {type: bool, default: true, description: Add the OSU micro-benchmarks}
  imb: {type: bool, default: true, description: Add IMB-MPI1}

build:
  - packages: {apt: [g++, gfortran, libhwloc-dev, libpmix-dev, make, perl, pkg-config, python3]}
  - packages: {apt: "${{ 'libucx-dev' if params.device == 'ucx' else 'libfabric-dev' }}"}
    when: not params.cuda
  - packages: {apt: [libibverbs-dev, libnuma-dev, librdmacm-dev]}
    when: params.cuda
  - use: cuda
    with: {packages: [cuda-cudart-dev, cuda-driver-dev, cuda-nvml-dev, cuda-nvcc]}
    when: params.cuda
  - fetch: {url: "${{ params.url }}", sha256: "${{ params.sha256 }}", to: /src/mpich, unpack: true, strip: 1}
  - copy: {from: mpi/mpi-selftest.c, to: /src/}
  - copy: {from: mpi/build-mpich.sh, to: /src/}
  - run: sh /src/build-mpich.sh ${{ params.device }} ${{ params.cuda }}
  - env: {PATH: {prepend: /opt/mpi/mpich/bin}}
  - run: mpicc -O2 -Wall -s -o /opt/mpi/mpich/bin/mpi-selftest /src/mpi-selftest.c
  - {use: osu, with: {mpi: mpich}, when: params.osu}
  - {use: imb, with: {mpi: mpich}, when: params.imb}
outputs: [/opt/mpi/mpich]

steps:
  - packages:
      apt:
        - libgfortran5 libhwloc15 libpmix2
        - ${{ "libnuma1" if params.cuda else "libucx0" if params.device == "ucx" else "libfabric1" }}
  - packages: {apt: [g++, gfortran, libhwloc-dev, libpmix-dev]}
    when: params.compilers
  - use: mpi
  - {use: cuda, with: {packages: [cuda-cudart]}, when: params.cuda}
  - run: echo /opt/mpi/mpich/lib >/etc/ld.so.conf.d/mpich.conf && ldconfig
  - copy: {from: mpi/modulefile, to: /opt/mpi/modulefiles/mpi/mpich}
  - env: {PATH: {prepend: /opt/mpi/mpich/bin}}
  - labels: {imgbuild.srun-mpi: pmix}

checks:
  # Only a scheduler can start its ranks. The driver's own libraries arrive on a GPU node.
  - run: |
      ldd /opt/mpi/mpich/bin/mpi-selftest | grep -v -e libcuda.so -e libnvidia | tee /dev/stderr |
          { ! grep -q 'not found'; }
    expect: libpmix.so
