name: pendulum
base: debian:trixie-slim

steps:
  - use: cluster-defaults
  - use: python
    with: {project: .}
  - use: osmesa
