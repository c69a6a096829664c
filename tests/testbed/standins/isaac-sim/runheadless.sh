#!/bin/sh
# Stands in for the entrypoint.
echo simulator
exec sleep 1000
