# Builds, verifies and publishes the variants that have changed. Set these for the repository:
#
#   variable IMGBUILD_IMAGE         such as docker.io/TEAM/NAME or REGISTRY.azurecr.io/NAME; without it, nothing is published
#   variable IMGBUILD_REQUIREMENT   optional; what pip installs imgbuild from, such as git+https://HOST/PATH@COMMIT
#   for Docker Hub or your own      the secrets IMGBUILD_USERNAME and IMGBUILD_PASSWORD (an access token)
#   for ACR, by OIDC                the variables AZURE_CLIENT_ID, AZURE_TENANT_ID and AZURE_SUBSCRIPTION_ID
#   variable IMGBUILD_SET           optional; hpcx.accept_licence=true opts in to variants with a licence
#   variable IMGBUILD_VARIANT       optional; globs, with spaces between
#   variable IMGBUILD_LOCKED        optional; true fails on a stale imgbuild.lock
name: images

on:
  push:
    branches: [main, master]
    tags: [v*]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: images-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

# A pull request from a fork gets no variables, and so uses the values after ||.
env:
  IMGBUILD_REQUIREMENT: ${{ vars.IMGBUILD_REQUIREMENT || '' }}
  IMGBUILD_LOCKED: ${{ vars.IMGBUILD_LOCKED || '' }}
  IMGBUILD_SET: ${{ vars.IMGBUILD_SET || '' }}

jobs:
  # A pull request gets no credentials, no secret and no OIDC token.
  try-plan:
    if: github.event_name == 'pull_request'
    runs-on: ubuntu-24.04
    outputs:
      matrix: ${{ steps.plan.outputs.matrix }}
    steps:
      - &checkout
        uses: actions/checkout@v4
        with:
          persist-credentials: false
          fetch-depth: 0  # A version may come from the last tag.
          submodules: recursive
          lfs: true
      - &install
        name: Install imgbuild
        run: pipx install "${IMGBUILD_REQUIREMENT:?write it under env in this workflow}"
      - id: plan
        run: |
          matrix=$(imgbuild matrix)
          echo "matrix=$matrix" >>"$GITHUB_OUTPUT"
        env:
          IMGBUILD_VARIANT: ${{ vars.IMGBUILD_VARIANT }}

  try:
    needs: try-plan
    if: contains(needs.try-plan.outputs.matrix, 'variant')
    runs-on: ubuntu-24.04
    strategy:
      fail-fast: false
      matrix: ${{ fromJSON(needs.try-plan.outputs.matrix) }}
    env:
      IMGBUILD_VARIANT: ${{ matrix.variant }}
    steps:
      - *checkout
      - *install
      - run: imgbuild build --summary "$GITHUB_STEP_SUMMARY"
      - run: imgbuild verify

  plan:
    if: github.event_name != 'pull_request' && vars.IMGBUILD_IMAGE != ''
    runs-on: ubuntu-24.04
    permissions:
      contents: read
      id-token: write
    outputs:
      matrix: ${{ steps.plan.outputs.matrix }}
    env:
      IMGBUILD_IMAGE: ${{ vars.IMGBUILD_IMAGE }}
    steps:
      - *checkout
      - *install
      # Azure's assertion lasts five minutes and ACR's token three hours, so both come before the build.
      - &azure
        if: contains(vars.IMGBUILD_IMAGE, '.azurecr.io/')
        uses: azure/login@v2
        with:
          client-id: ${{ vars.AZURE_CLIENT_ID }}
          tenant-id: ${{ vars.AZURE_TENANT_ID }}
          subscription-id: ${{ vars.AZURE_SUBSCRIPTION_ID }}
      - &acr
        if: contains(vars.IMGBUILD_IMAGE, '.azurecr.io/')
        run: az acr login --name "${IMGBUILD_IMAGE%%[.-]*}"
      - id: plan
        run: |
          matrix=$(imgbuild matrix --changed)
          echo "matrix=$matrix" >>"$GITHUB_OUTPUT"
        env:
          IMGBUILD_VARIANT: ${{ vars.IMGBUILD_VARIANT }}
          IMGBUILD_USERNAME: ${{ secrets.IMGBUILD_USERNAME }}
          IMGBUILD_PASSWORD: ${{ secrets.IMGBUILD_PASSWORD }}

  publish:
    needs: plan
    if: contains(needs.plan.outputs.matrix, 'variant')
    runs-on: ubuntu-24.04
    permissions:
      contents: read
      id-token: write
    strategy:
      fail-fast: false
      matrix: ${{ fromJSON(needs.plan.outputs.matrix) }}
    env:
      IMGBUILD_IMAGE: ${{ vars.IMGBUILD_IMAGE }}
      IMGBUILD_VARIANT: ${{ matrix.variant }}
    steps:
      - *checkout
      - *install
      - *azure
      - *acr
      - run: imgbuild build
        env: &credentials
          IMGBUILD_USERNAME: ${{ secrets.IMGBUILD_USERNAME }}
          IMGBUILD_PASSWORD: ${{ secrets.IMGBUILD_PASSWORD }}
      - run: imgbuild verify
      - run: imgbuild push --format sqsh,sif --summary "$GITHUB_STEP_SUMMARY"
        env: *credentials
