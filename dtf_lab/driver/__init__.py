"""One job from request to result. It needs a Dask client, but not the user's kernel."""
