description: Keeps manuals, translations, static libraries and unused GPU stacks out of what later steps install
once: true

params:
  keep:
    type: list
    default: []
    choices: [manuals, translations, static, symbols, rocm]
    description: What to install after all. A package that a step names itself is always installed

steps:
  - copy: {from: slim/configure.sh, to: /.imgbuild/build/slim.sh}
  - run: sh /.imgbuild/build/slim.sh ${{ params.keep }}

# What a build stage installs stays out of the image anyway, and its compilers may need static libraries.
before_builds:
  - run: rm -f /etc/dpkg/dpkg.cfg.d/imgbuild-slim
after_builds:
  - copy: {from: slim/trim.sh, to: /src/}
  - run: KEEP="${{ params.keep }}" sh /src/trim.sh ${{ outputs | map("quote") | join(" ") }}
