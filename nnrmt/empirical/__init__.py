"""What a network does. Nothing here imports the theory, so their agreement is evidence."""
