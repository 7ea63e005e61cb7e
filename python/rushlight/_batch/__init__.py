"""Auto-batching: code for one example, run on a ragged batch."""
