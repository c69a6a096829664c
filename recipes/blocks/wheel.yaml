description: For a build stage. Downloads one wheel from the package index into /opt/wheels, and checks it

params:
  requirement: {description: "Such as name==1.0"}
  sha256: {}

steps:
  - packages: {apt: [ca-certificates, python3-pip]}
  - file: {path: /opt/wheels/wanted, content: "${{ params.requirement }} --hash=sha256:${{ params.sha256 }}\n"}
  - run: |
      python3 -m pip download --no-cache-dir --no-deps --only-binary :all: --ignore-requires-python \
          --require-hashes --requirement /opt/wheels/wanted --dest /opt/wheels
