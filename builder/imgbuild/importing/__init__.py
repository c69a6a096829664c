"""`init --from`: a Dockerfile or a definition file, written as a recipe."""
