description: Part of the cmake and autotools blocks. Gets the source, and enters its directory

params:
  source: {}
  git: {}
  ref: {}
  url: {}
  sha256: {}
  exclude: {type: list}

steps:
  - git: {url: "${{ params.git }}", ref: "${{ params.ref }}", to: /src/project}
    when: params.git != ""
  - fetch: {url: "${{ params.url }}", sha256: "${{ params.sha256 }}", to: /src/project, unpack: true, strip: 1}
    when: params.url != ""
  # Copy the project's code.
  - sources: {paths: ["${{ params.source }}"], to: /src/project, exclude: "${{ params.exclude }}"}
    when: params.git == "" and params.url == "" and not params.source.startswith("/")
  - workdir: ${{ params.source if params.source.startswith("/") else "/src/project/" ~ params.source }}
