"""Users' files, and the types of columns of text."""
