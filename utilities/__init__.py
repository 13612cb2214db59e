"""What every model family shares. Nothing here is public, imports `handlers` or names a family."""
