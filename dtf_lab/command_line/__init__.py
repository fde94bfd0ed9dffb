"""`dask dtf`, for scripts and scheduled jobs."""
