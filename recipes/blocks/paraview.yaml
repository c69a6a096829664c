description: Kitware's ParaView in /opt/paraview, on the image's MPICH. It follows glvnd or osmesa

params:
  backend: {default: egl, choices: [egl, osmesa]}
  version: {default: 6.2.1}
  python: {default: "3.12", description: The one that the tarball holds}
  url:
    default: "https://www.paraview.org/files/v${{ params.version.split('.')[:2] | join('.') }}/\
      ParaView-${{ params.version }}-MPI-Linux-Python${{ params.python }}-x86_64.tar.gz"
  sha256: {default: 91eab8deadb0314856c8780fb7ccb272515cfc4bac417766103cb658ec8be7f5}

steps:
  - packages: {apt: [libgl1, libgomp1, libx11-6, libxcursor1, libxext6, libxrender1, libxt6]}
  - fetch: {url: "${{ params.url }}", sha256: "${{ params.sha256 }}", to: /opt/paraview, unpack: true, strip: 1}
  - copy: {from: paraview/pv-selftest.py, to: /usr/local/share/}
  - copy: {from: paraview/system-mpi.sh, to: /usr/local/libexec/}
  - env:
      # Last, because that directory has an mpiexec for the MPICH that ParaView comes with.
      PATH: {append: /opt/paraview/bin}
      VTK_DEFAULT_OPENGL_WINDOW: ${{ "vtkEGLRenderWindow" if params.backend == "egl" else "vtkOSOpenGLRenderWindow" }}
  # That MPICH has no PMIx: under srun, every rank would run alone.
  - alias:
      pvbatch: /usr/local/libexec/system-mpi.sh pvbatch
      pvserver: /usr/local/libexec/system-mpi.sh pvserver
      pvdataserver: /usr/local/libexec/system-mpi.sh pvdataserver
      pvrenderserver: /usr/local/libexec/system-mpi.sh pvrenderserver

checks:
  - {run: pvpython --version, expect: "${{ params.version }}"}
  # pvpython ran on ParaView's own MPICH; jobs run on the image's. The driver's libraries arrive on a GPU node.
  - run: |
      ldd /opt/paraview/bin/pvbatch-real | grep -v -e libcuda.so -e libnvidia | tee /dev/stderr |
          { ! grep 'not found'; }
    expect: libmpi.so.12
