"""Statistics on scores: confidence intervals, correlations and saturation. Depends only on NumPy and SciPy."""
