"""Publishing from CI: the lock file's contents, what has changed, a bake file, and the workflow."""
