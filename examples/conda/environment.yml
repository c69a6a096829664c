name: orbits
channels: [conda-forge]
dependencies:
  - python=3.12
  - pip
  - pip:
      - tqdm
variables:
  ORBIT_STEPS: "1000"
