# What `imgbuild adapt` adds to an image. It sets the vars from what doctor has found.
name: adapt
base: localhost/source

vars:
  defaults: true
  egl_vendor: false
  vulkan_icd: false
  gpu: false

steps:
  - {use: cluster-defaults, when: vars.defaults}
  - {use: egl-vendor, when: vars.egl_vendor}
  - {use: vulkan-icd, when: vars.vulkan_icd}
  - {use: nvidia, when: vars.gpu}
