"""A user's own photos: class folders, or a CSV file of paths and labels."""
