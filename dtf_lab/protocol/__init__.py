"""What every process shares: errors, settings, states, typed messages and the wire."""
