description: Part of the python and conda blocks. Puts their installers, and a Python for those, into the build stage
once: true

steps:
  - copy: {from: installers/, to: /src/installers/}
  # Find a Python for the installers.
  - run: sh /src/installers/python.sh
