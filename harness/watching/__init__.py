"""`watch`: a job that a scheduler starts, followed with no Ray, through a shared directory."""
