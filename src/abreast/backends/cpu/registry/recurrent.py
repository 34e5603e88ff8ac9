"""The ops that carry a recurrent state."""
