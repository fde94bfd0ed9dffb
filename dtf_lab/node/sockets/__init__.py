"""The connections between the nodes of a fit, and what goes over them."""
