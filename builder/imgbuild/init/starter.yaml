# `imgbuild show` prints what this resolves to, and `imgbuild build` builds it.
name: myimage                   # the image is localhost/<name>:<variant>
base: debian:trixie-slim        # with --bootstrap it is made here, and no registry is needed

vars:                           # override with --set greeting=hi
  greeting: hello

steps:                          # every variant starts with these
  - use: cluster-defaults       # caches outside the home directory, mount points, HOME and TERM
  - packages: [ca-certificates]
  - workdir: /opt/app
  - file:
      path: bin/greet
      mode: 0755
      content: |
        #!/bin/sh
        echo "$GREETING from $(uname -n)"
  - env:
      GREETING: ${{ vars.greeting }}
      PATH: {prepend: /opt/app/bin}
  # - copy: {from: src/, to: src/}
  # - run: make -C src install
  # - use: mpich                # `imgbuild list --blocks` shows the blocks

# matrix:                       # gives the variants mpich and mpich-glvnd
#   mpi:
#     mpich: {steps: [use: mpich]}
#   gl:
#     "": {}
#     glvnd: {steps: [use: glvnd]}

checks:                         # run in the new image; it is tagged only if they pass
  - run: greet
    expect: ${{ vars.greeting }}
