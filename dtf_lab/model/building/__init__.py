"""From the user's model or model function to a traced step in another process."""
