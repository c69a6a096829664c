"""Plans as Dockerfiles and definition files, with the build context that they share."""
