"""`init`: the files that a new project starts with."""
