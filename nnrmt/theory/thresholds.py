"""Every cut-off of the theory that was fitted to simulations, or chosen, rather than derived.

A formula refuses to answer beyond its cut-offs. Unless a line says otherwise, each is an upper
bound that lies where simulations over many activations and data sets begin to miss by 15 to 25%.
`python -m benchmarks accuracy` counts the result on cases that set none. The statistics of the
finite-width formulas are defined in `finite_width/diagnostics.py`, under the names used here.
"""

# ── What the finite-width equations omit, as `python -m benchmarks.cutoffs` derives it ──

# For the scatter, the missed loss and the bottleneck of `finite_width/omissions.py`: the slopes of
# the logarithm of the correction, and then the cut-offs. Only a deep NTK has a bottleneck.
OMISSIONS: dict[tuple[str, str], tuple[tuple[float, ...], tuple[float, ...]]] = {
    ("effective_dimension", "ck"): ((-0.1, -2.1), (1.5, 0.06)),
    ("effective_dimension", "deep ntk"): ((-0.5, -0.1, -0.2), (0.25, 2.5, 0.08)),
    ("effective_dimension", "ntk"): ((-0.6, -0.1), (0.2, 2.5)),
    ("lambda_min", "ck"): ((-1.0, -0.1), (0.06, 0.1)),
    ("lambda_min", "deep ntk"): ((-0.6, -0.5, 0.5), (0.12, 0.08, 0.2)),
    ("lambda_min", "ntk"): ((-1.5, -1.1), (0.05, 0.12)),
    ("test_error", "ck"): ((0.3, 0.0), (0.4, 0.3)),
    ("test_error", "deep ntk"): ((0.4, 0.0, -0.1), (0.6, 8.0, 0.6)),
    ("test_error", "ntk"): ((0.3, 0.2), (0.8, 0.8)),
    ("train_error", "ck"): ((1.4, 1.5), (0.08, 0.08)),
    ("train_error", "deep ntk"): ((3.6, 0.3, -1.2), (0.15, 0.8, 0.08)),
    ("train_error", "ntk"): ((4.1, 0.5), (0.08, 0.5)),
}

NORMS_LOSS = 0.05  # the loss in the NTK's part from the norms' parameters, which none corrects

# ── Scatter: the relative variance of eᵀKe between draws, along the directions e that decide ──

SCATTER_WORTH_SOLVING = 2.0  # of K's diagonal; beyond it the equations are not even solved
SCATTER_CK_LAW = 1.0  # for the law by the general solver
SCATTER_NTK_LAW = 0.04  # for the law of an NTK with one hidden layer

# ── When a closed form replaces the general solver ──

CLOSED_RIDGE = 0.06  # the loss that only the closed form misses; below it they are as accurate
CLOSED_EDGE = 0.05  # likewise, for the NTK's λ_min
CHEAP_LEEWAY = 2.0  # the factor on both under theory=cheap, where the general solver does not run

# ── λ_min ──

CK_EDGE_CORRECTION = 0.15  # the closed form's relative correction for a neuron's true law
CK_EDGE_LOAD_SPREAD = 0.25  # the relative standard deviation of 1 + yᵀRy/width, in the closed form
LAMBDA_MIN_SPREAD = 0.3  # its standard deviation over its mean; beyond it there is no clear edge
LEAST_FEATURES_A_ROW = 1.05  # a lower bound: nearer to a short rank, only one CK formula holds

# ── One hidden layer: how far a neuron's outputs y may be from a Gaussian vector ──

COUNT_ERROR = 0.05  # the change that y's true law makes to the CK's distribution function
FOURTH_MOMENT_EXCESS = 0.35  # of whitened y, relative to a Gaussian vector's, for the centred law
TANGENT_NOISE = 0.35  # the noise of Ψ over the CK's, whitened, for the NTK's centred law
NOISE_RATIO = 0.3, 2.5  # the range of the exact noise over the law's, for the ends of K − EK
FEW_DIRECTIONS = 2.0  # an end of K − EK that fewer directions shape depends on the top one's law
TOP_SPREAD_FACTOR = 1.15  # then, between the spread along it and a Gaussian vector's, either way
SAMPLED_NOISE_FACTOR = 1.4  # between the sampled noise and the exact one, either way
NOISE_VARIANCE = 0.6  # the relative variance of ‖K − EK‖_F² between draws
NEGLIGIBLE_NOISE = 0.1  # of a squared norm; below it the noise need not be typical
HEAVIEST_NEURON = 0.33  # the share of an extreme eigenvalue that one neuron may add
EDGE_SPREAD = 0.6  # the standard deviation of an end of K − EK, over its mean
SEPARATED_SPIKE = 0.5  # a lower bound on z′ at Φ's top eigenvalue, for λ_max to be an outlier

# ── K − EK under weights that are not Gaussian, where EK itself has an error ──

CUBATURE_WIDTH = 0.25  # the width, over the number of points that integrate the first layer
SHIFT_NOISE = 0.15  # Edgeworth's shift of a Gaussian EK over ‖K − EK‖_F, with both squared
SHIFT_CENTRED_EDGE = 0.3  # that shift in spectral norm, over an end of K − EK

# ── Eigenvalues by rank, with the statistics of `finite_width/ranks.py` ──

SCATTER_RANK = 0.25  # the relative variance along the eigenvector, summed over the layers
TOP_RANKS = 0.25  # the share of the ranks that an effective width serves, however neurons differ
IMBALANCE_RANK = 0.05  # below those: the variance of the neurons' weights, times rank/(ranks below)
IMBALANCE_LAW = 0.07  # that variance at the middle rank, for the law at depth
HEAVIEST_RANK = 0.5  # the share of an eigenvalue that the heaviest neuron may add
STRAY_TOP = 0.05  # the outlier from the noise in the rows' norms, over the top eigenvalue
STRAY_RANK = 0.3  # that outlier over any other eigenvalue, which it only pushes down by a rank
STRAY_LAW = 3.0  # that outlier over the middle eigenvalue, for the law at depth
RESOLVED_RANK = 1e-7  # a lower bound on an eigenvalue, over the kernel's diagonal

# ── The law by the general solver, and ridge regression ──

LAW_MISFIT = 5e-3  # between the fitted law's effective dimensions and the equations', over n
PEAK_AMPLIFICATION = 2.0, 1 / 3  # (a, b): feedback may amplify noise a + b·Tr K(K + λ)⁻¹ times
UNDECIDED_SLOPE = 0.05, 0.95  # the residuals' slopes in log λ at which a tiny ridge is refused

# ── What float64 and the integrals resolve, as lower bounds relative to the kernel's diagonal ──

RESOLVED_LAMBDA_MIN = 1e-9  # ten times the tolerance of the finite-width moments
RESOLVED_LIMIT = 1e-6  # ten times the tolerance of the infinite-width kernels
TIED_RANKS = 1e-6  # likewise, of the gap between two eigenvalues whose vectors are told apart
LEAST_RIDGE = 1e-8  # the general solver takes it in place of any smaller ridge
LEAST_RIDGE_MARGIN = 100  # which it may only if the eigenvalues are this many times larger
RESOLVED_NOISE = 1e-11  # of ‖EK‖_F²; one neuron's noise is a difference of two such numbers

# ── Depth ──

DEEP_LAW_ERROR = 0.04  # the estimated Kolmogorov error at which `deep_ck_laws` warns
DEEPEST_LAW = 12  # the last inner layer with a prediction: each costs as much as all below it

# ── The limits of Wang and Zhu. Gaussian rows with n = dim have about 1 and 2 ──

N_EPSILON4 = 5.0  # nε⁴, which their theorems take to 0
ORTHONORMALITY_B = 5.0  # B, which they take as bounded
PSI_OVER_PHI = 2.0  # the weight of Ψ in the NTK over that of Φ, for the CK's centred law to serve
FIRST_VARIANCE = 0.05  # how far from 1 the first weights' variance may be, for the ridge errors

# ── A centring other than the exact one, relative to the breadth of the centred law ──

CENTRING_LARGEST_ERROR = 0.25  # beyond it an eigenvalue of the error leaves the semicircle
CENTRING_TYPICAL_ERROR = 0.05  # the root mean square of those eigenvalues, which moves the bulk

# ── The linear equivalent of Benigni and Péché: what it leaves out, relative to the right edge ──

LINEAR_UNEVEN_NORMS = 0.15  # from the rows of W and X of largest and smallest norm
LINEAR_LARGEST_ENTRY = 0.3  # from the largest entry of Y
LINEAR_QUADRATIC_RANK = 0.3  # from the low rank of σ's quadratic part

# ── A quantity of a mean over initialisations, by the jackknife ──

SAMPLED_ERROR = 0.15  # its relative bias and standard error, added in quadrature
SAMPLED_BIAS_WEIGHT = 2.0  # as an edge's bias falls as 1/√draws, where the jackknife takes 1/draws

# ── A trained network, with the statistics of `finite_width/trained.py` ──

MEAN_FIELD_TARGET = 0.02  # the relative error of the limit's integral, down to which it adds points
MEAN_FIELD_ERROR = 0.05  # that error in any one value, or the absolute one of a share
STABLE_RATE = 1.15  # a factor on the rate that training must bear, as draws differ in sharpness
STABLE_LEAP = 0.25  # the share of the loss by which a draw may leap from the limit in one step
BURST = 0.02  # what either may exceed its bound by, over the initial loss, for all but that loss
TRAINED_LOSS = 0.1  # the share of the training error that the noise of the finite width adds
TRAINED_TEST_ERROR = 0.25  # that share of the test error
TRAINED_ACCURACY = 0.1  # the change that this noise makes to an accuracy
TRAINED_FEEDBACK = 0.3  # the relative noise in the sum of the residuals, for any spectrum
TRAINED_SHARE = 0.025  # that noise times the change that the width makes to the labels' share
TRAINED_RIDGE = 3.2  # the read-out's share of a ridge's error, amplified, times E y²/error
TRAINED_IMBALANCE = 0.14  # the variance's share of that error, times that of the neurons' weights
TRAINED_DIMENSION = 0.25  # the ridge's effective dimension, over the points in half of the integral

# ── Lazy training: the real network at the linearised network's weights ──

LAZY_REMAINDER = 0.5  # the gap between the two networks' outputs, over how far those have moved
LAZY_SPEED = 1.6  # the ratio of the speeds at which their two NTKs would reduce the residuals
LAZY_FITTED = 0.01  # the share of the initial loss below which that speed no longer matters

# ── Other formulas ──

LEARNING_CURVE_FLUCTUATION = 0.6  # the relative variance of a row's posterior variance
LEARNING_CURVE_ROUNDING = 0.2  # the relative error that the kernel's rounding leaves in residuals

# ── Where a first layer takes its real law. Beyond, a Gaussian one has λ_min to about 10% ──

FEW_INPUTS = 32  # the most inputs that take it, whatever the samples are
FEW_INPUTS_BIAS = 2  # in its place, if the weights are Gaussian and only the bias is not
GAUSSIAN_EXCESS = 0.13  # the largest excess kurtosis of a pre-activation that is taken for Gaussian
GAUSSIAN_EXCESS_BIAS = 0.6  # in its place, for the part of it that comes from a small bias
