# Builds from the vendors' real downloads what the tests build only from stand-ins, and runs the checks.
# Nothing is published. Set these for the repository:
#
#   variable IMGBUILD_SET       optional; hpcx.accept_licence=true and isaaclab.accept_licence=true, with a space
#                               between, opt in to the variants with those licences
#   variable ISAAC_SIM_RUNNER   optional; the label of a runner with Docker, pipx and the disk for Isaac Sim's image,
#                               which GitHub's standard runners lack. Without it, isaaclab is not built
name: vendors

on:
  schedule:
    - cron: 23 4 * * 1
  workflow_dispatch:

permissions:
  contents: read

concurrency: vendors

jobs:
  plan:
    runs-on: ubuntu-24.04
    timeout-minutes: 10
    outputs:
      matrix: ${{ steps.plan.outputs.matrix }}
    steps:
      - &checkout
        uses: actions/checkout@v4
        with:
          persist-credentials: false
      - &install
        name: Install imgbuild
        run: |
          pipx install --force .
          pipx environment --value PIPX_BIN_DIR >>"$GITHUB_PATH"
      # `imgbuild matrix` leaves out the variants whose licence is not accepted.
      - id: plan
        shell: bash
        run: |
          matrix=$(imgbuild matrix | jq --compact-output '
            .include |= [
              (.[] | select(.variant | test("mpich-pmix|hpcx|^pv-(egl|osmesa)$"))),
              {variant: "mpich-pmix", set: ("cuda=true", "device=libfabric")},
              {variant: ("mpich", "openmpi"), set: "osu=true"},
              {variant: "mpich-pmix-glvnd", base: ("ubuntu:22.04", "ubuntu:24.04")},
              (.[] | select(.variant == "isaaclab" and env.ISAAC_SIM_RUNNER != "") | .runner = env.ISAAC_SIM_RUNNER)
            ]')
          echo "matrix=$matrix" >>"$GITHUB_OUTPUT"
        env:
          IMGBUILD_SET: ${{ vars.IMGBUILD_SET }}
          ISAAC_SIM_RUNNER: ${{ vars.ISAAC_SIM_RUNNER }}

  build:
    needs: plan
    runs-on: ${{ matrix.runner || 'ubuntu-24.04' }}
    timeout-minutes: 240
    strategy:
      fail-fast: false
      matrix: ${{ fromJSON(needs.plan.outputs.matrix) }}
    env:
      IMGBUILD_VARIANT: ${{ matrix.variant }}
      IMGBUILD_BASE: ${{ matrix.base }}
      IMGBUILD_SET: ${{ vars.IMGBUILD_SET }} ${{ matrix.set }}
    steps:
      - *checkout
      - *install
      # A runner that keeps its disk would otherwise download nothing.
      - run: imgbuild build --pull --no-cache --summary "$GITHUB_STEP_SUMMARY"
      - run: imgbuild verify

  projects:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        base: ["ubuntu:22.04", "ubuntu:24.04", "rockylinux/rockylinux:8", "rockylinux/rockylinux:9"]
    env:
      IMGBUILD_BASE: ${{ matrix.base }}
      IMGBUILD_RECIPE: .github/bases/imgbuild.yaml
    steps:
      - *checkout
      - *install
      - run: imgbuild lock
      - run: imgbuild build --all --locked --summary "$GITHUB_STEP_SUMMARY"
