import numpy as np
from sklearn.dummy import DummyClassifier


class IdentityClassifier(DummyClassifier):
    """A classifier whose probabilities are the features."""

    def predict_proba(self, X):
        return np.asarray(X, float)

    def predict(self, X):
        return self.classes_[self.predict_proba(X).argmax(axis=1)]
