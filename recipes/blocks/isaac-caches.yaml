description: Keeps the caches of Warp and Omniverse off the home directory; both Isaac Lab blocks use it

steps:
  - use: cluster-defaults
  # Any user may write to these directories, but not to their parents.
  # hadolint ignore=SC2174
  - run: mkdir -p -m 1777 /var/cache/imgbuild/warp /var/cache/imgbuild/xdg-cache /var/cache/imgbuild/xdg-data
  - env:
      WARP_CACHE_PATH: /var/cache/imgbuild/warp
      XDG_CACHE_HOME: /var/cache/imgbuild/xdg-cache
      XDG_DATA_HOME: /var/cache/imgbuild/xdg-data
      IMGBUILD_PER_USER: {append: [WARP_CACHE_PATH, XDG_CACHE_HOME, XDG_DATA_HOME]}
