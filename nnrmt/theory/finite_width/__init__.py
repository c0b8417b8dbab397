"""The kernels of a chain of dense layers at their real width, by deterministic equivalents.

Each formula is a function of a `Ladder`, a kernel's name and a width. It returns its prediction, or
raises a `Refusal` with the cause. docs/finite_width.md derives them.

    lambda_min      the smallest eigenvalue of the CK and of the NTK
    spectrum        the law of the eigenvalues, and the effective rank
    ranks           a CK's eigenvalues by rank, and the labels' share in its eigenvectors
    trained         those and the errors of a trained network, from a mean field and no ladder
    concentration   the law, the ends and the norms of K − EK, for one hidden layer
    ridge           the training error, test outputs and effective dimension of ridge regression

They rest on these modules, of which each imports only from those after it:

    ladder          what the widths of one network share, and the budget of work
    omissions       what the equations leave out, and the corrections and refusals that follow
    diagnostics     the scatter, and the checks of the formulas for one hidden layer
    equations       the self-consistent equations for the mean resolvent, and their solver
    pooled          the moments of one convolution with global pooling
    moments         the infinite-width moments of each layer, and a kernel as a sum of them
    kinds           a layer's neurons, sorted into kinds of nearly one load
    neurons         the law of one neuron: its exact moments, and a Monte Carlo sample
    bordered        the form in which kernels on the training and test rows are stored
"""
