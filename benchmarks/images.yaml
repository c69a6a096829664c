# The images that `make bench` converts. `--set change=N` makes the last step write another megabyte of noise.
name: bench
base: debian:trixie-slim
vars: {change: 0}
checks: [{run: wc -c /opt/change, expect: "1000000"}]

variants:
  science:
    steps:
      - packages: [build-essential, gfortran, cmake, git]
      - packages: [mpich, libmpich-dev]
      - packages: [python3-scipy, python3-pandas, python3-matplotlib, python3-h5py, python3-sklearn]
      - run: "head -c 1000000 /dev/urandom >/opt/change  # ${{ vars.change }}"
  small-files:
    steps:
      - packages: [python3]
      - copy: {from: small_files.py, to: /opt/}
      - run: python3 /opt/small_files.py /opt/files 200000
      - run: "head -c 1000000 /dev/urandom >/opt/change  # ${{ vars.change }}"
