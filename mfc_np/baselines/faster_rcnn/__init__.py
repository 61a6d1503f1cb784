"""The fourth generation: the network proposes the boxes too."""
