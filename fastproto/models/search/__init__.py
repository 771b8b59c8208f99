"""Finding the best classes among many, without scoring or storing them all."""
