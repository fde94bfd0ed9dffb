"""What runs in the Jupyter server: the sidebar's routes."""
