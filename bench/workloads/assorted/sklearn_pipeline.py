"""A scikit-learn pipeline fills gaps, expands and scales features, and is cross-validated."""

import numpy as np
from sklearn.impute import SimpleImputer
from sklearn.linear_model import Ridge
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import PolynomialFeatures, StandardScaler


def build(threads):
    rng = np.random.default_rng(0)
    features = rng.normal(size=(24_000, 14))
    target = features[:, 0] * features[:, 1] + features[:, 2] + rng.normal(size=len(features))
    features[rng.random(features.shape) < 0.03] = np.nan

    def step(i):
        model = make_pipeline(
            SimpleImputer(), PolynomialFeatures(2), StandardScaler(), Ridge(1 + i)
        )
        return cross_val_score(model, features, target, cv=3).sum()

    return step
