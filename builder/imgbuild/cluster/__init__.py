"""`submit`: ssh, transfers and the store on a cluster. Also `attach`, and pyxis's importer."""
