"""Converts an `Image` to squashfs: a .sqsh for enroot, a SIF for Apptainer."""
