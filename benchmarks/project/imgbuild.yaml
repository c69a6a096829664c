# The project that `make bench` edits and rebuilds. It replaces the base with a copy in its own registry.
name: project
base: debian:trixie-slim
steps:
  - packages: [python3, python3-numpy]
  - use: osmesa
  - copy: {from: solver.py, to: /app/}
checks: [{run: python3 /app/solver.py, expect: "solved"}]
