description: Debian's ParaView on Open MPI. It needs an X server, so pvbatch, pvpython and pvserver start their own

steps:
  - packages: {apt: [python3-paraview, libgl1-mesa-dri, xauth, xvfb]}
  - copy: {from: paraview/xvfb.sh, to: /opt/launchers/}
  - copy: {from: paraview/pv-selftest.py, to: /usr/local/share/}
  - alias:
      pvbatch: /opt/launchers/xvfb.sh /usr/bin/pvbatch
      pvpython: /opt/launchers/xvfb.sh /usr/bin/pvpython
      pvserver: /opt/launchers/xvfb.sh /usr/bin/pvserver

checks:
  - run: mpiexec --oversubscribe -n 2 pvbatch /usr/local/share/pv-selftest.py "$(mktemp --suffix .png)"
    expect: rendered by 2 ranks
