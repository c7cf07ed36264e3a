"""The scikit-learn estimators, which validate input and delegate to `training` and predictors."""
