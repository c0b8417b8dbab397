from nnrmt.theory.gaussian import pair_means as pair_means
