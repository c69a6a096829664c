description: Keeps the caches of Warp and Omniverse off the home folder; both Isaac Lab blocks use it

steps:
  - use: cluster-defaults
  - run: for folder in warp xdg-cache xdg-data; do mkdir -p -m 1777 "/var/cache/imgbuild/$folder"; done
  - env:
      WARP_CACHE_PATH: /var/cache/imgbuild/warp
      XDG_CACHE_HOME: /var/cache/imgbuild/xdg-cache
      XDG_DATA_HOME: /var/cache/imgbuild/xdg-data
      IMGBUILD_PER_USER: {append: [WARP_CACHE_PATH, XDG_CACHE_HOME, XDG_DATA_HOME]}
