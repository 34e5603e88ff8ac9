"""What every layer shares: options, errors, requests, outputs and the step."""
