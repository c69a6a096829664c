"""Any `Image` as one squashfs, in a .sqsh for enroot and a SIF for Apptainer."""
