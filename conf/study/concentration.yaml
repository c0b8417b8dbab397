# the distance to the expected kernel, and the smallest eigenvalue, by width
name: concentration
