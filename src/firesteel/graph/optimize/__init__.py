"""The passes that a graph takes on its way to a target: the user's, `dtype`, attention and `freeze`."""
