"""A user's own photos: folders or tables become one listing, which is checked and divided."""
