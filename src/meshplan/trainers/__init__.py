"""What each trainer can run, and how it stores weights, gradients and activations."""
