name: kept
base: localhost/stand-in/busybox:1
vars: {word: hello}
stages:
  assets:
    steps:
      - run: echo made >/made
steps:
  - use: cluster-defaults
  - use: greeter
    with: {word: "${{ vars.word }}"}
  - workdir: /work
  - copy: {from: conf, to: conf}
  - copy: {stage: assets, from: /made, to: made}
  - file:
      path: /root/.profile
      content: |
        export FROM_PROFILE='a "b" $c'
        export PATH=/opt/greeter:$PATH
        alias pack='tar -c'
  - env: {DECLARED: "1", LD_LIBRARY_PATH: {prepend: /opt/lib}}
  - alias: {hi: /opt/greeter/greet}
  - labels: {imgbuild.srun-mpi: pmix, imgbuild.writable: /work/conf}
checks:
  - {run: hi, expect: hello}
variants:
  small: {}
