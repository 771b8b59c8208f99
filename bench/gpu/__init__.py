"""`make gpu`: everything that has to be done on a GPU, with the figures first."""
