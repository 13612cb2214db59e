"""Weight formats: how a matrix is stored, and how it is rounded to fewer bits."""
