"""The feeds' queues."""
