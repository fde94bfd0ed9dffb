"""Speed and recovery, measured. docs/performance.md describes the method."""
