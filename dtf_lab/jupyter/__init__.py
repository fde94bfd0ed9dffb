"""The magic, the widget panel and the Jupyter server extension."""
