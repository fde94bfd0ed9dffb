"""The state of a fit, as the driver keeps it between rounds and as the nodes hold it."""
