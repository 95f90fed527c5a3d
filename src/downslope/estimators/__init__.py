"""scikit-learn estimators: thin doors to the same problems and methods."""
