"""What the theory says of a network's kernels. It never sees a measurement.

- predictor.py answers a `Question` (answers.py) from the table in formulas.py, and thresholds.py
  holds every fitted cut-off.
- wang_zhu.py [WZ], benigni_peche.py [BP] and fan_wang.py have those papers' theorems.
- finite_width/ has the equations at a real width: λ_min, the spectrum and ridge regression.
- learning_curve.py and dynamics.py follow the number of rows, and training.
- mean_field.py is the limit of a two-layer network that learns features.
- limits/ reads a module's infinite-width kernels, and kernels.py gives those of one layer.
- laws/ and tracy_widom.py are spectral laws, and gaussian/ integrates over pairs of Gaussians.

docs/mathematics.md has the formulas, with an index from each to its function.
"""
