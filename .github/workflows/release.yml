name: release

on:
  release:
    types: [published]

permissions:
  contents: write

jobs:
  archive:
    runs-on: ubuntu-24.04
    timeout-minutes: 15
    steps:
      - uses: actions/checkout@v4
      - run: make dist
      - name: Attach the archive and its checksum to the release
        working-directory: dist
        env:
          GH_TOKEN: ${{ github.token }}
          TAG: ${{ github.event.release.tag_name }}
        run: |
          sha256sum -- *.tar.gz >SHA256SUMS
          gh release upload "$TAG" ./*.tar.gz SHA256SUMS --clobber
