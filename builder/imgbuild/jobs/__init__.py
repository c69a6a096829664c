"""`imgbuild jobs`: what happens to a job after it has been queued."""
