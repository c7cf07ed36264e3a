"""Forest fitting, leakage tests, quantile forests and standard errors: no conformal calibration."""
