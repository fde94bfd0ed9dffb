"""Images, and folders of them."""
