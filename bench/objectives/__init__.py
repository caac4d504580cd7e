"""What a network is trained to do: its forward pass, loss and predictions."""
