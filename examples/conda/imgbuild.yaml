name: orbits
base: debian:trixie-slim

steps:
  - use: cluster-defaults
  - use: conda
    with: {file: environment.yml}
  - copy: {from: ., to: /app, gitignore: true, late: true}
  - workdir: /app

checks:
  - {run: python orbit.py, expect: radius 1.00}
