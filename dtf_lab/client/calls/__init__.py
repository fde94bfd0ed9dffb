"""The cluster's methods, from their arguments to a job."""
