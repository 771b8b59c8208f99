"""A page that shows where a model looked in one episode."""
