"""What every layer shares: errors, notices, sizes and the step."""
