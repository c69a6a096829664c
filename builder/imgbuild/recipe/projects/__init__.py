"""The files in which projects say what they need: requirements files, pyproject.toml and environment.yml."""
