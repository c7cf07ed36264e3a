"""A frame with every common kind of column, and the usual preprocessing of it."""

import numpy as np
import pandas as pd
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, StandardScaler, TargetEncoder

CITIES = ["Bern", "Graz", "Lyon", "Oslo", "Pisa", "Riga"]


def make_listings(row_count, seed):
    generator = np.random.default_rng(seed)
    city = generator.choice(len(CITIES), row_count, p=[0.3, 0.3, 0.2, 0.1, 0.05, 0.05])
    X = pd.DataFrame(
        {
            "area": generator.lognormal(4, 0.5, row_count),
            "age": generator.normal(30, 10, row_count).round(1).astype(np.float32),
            "rooms": generator.integers(1, 6, row_count),
            "city": np.array(CITIES)[city],
            "heating": pd.Categorical(generator.choice(["gas", "oil", "wood"], row_count)),
            "has_lift": generator.random(row_count) < 0.3,
            "id": [f"listing {seed}-{index}" for index in range(row_count)],
        }
    )
    y = np.log(X.area) + city / 2 + X.rooms / 3 + generator.normal(0, 0.2, row_count)
    for name in "area", "city":
        X[name] = X[name].mask(generator.random(row_count) < 0.1)
    return X, y.to_numpy()


def make_listing_encoder(uses_target=False, **options):
    numbers = make_pipeline(SimpleImputer(), FunctionTransformer(np.log1p), StandardScaler())
    labels = make_pipeline(
        SimpleImputer(strategy="most_frequent"), OneHotEncoder(handle_unknown="ignore")
    )
    heating = TargetEncoder() if uses_target else OneHotEncoder(handle_unknown="ignore")
    return make_column_transformer(
        (numbers, ["area"]),
        (labels, ["city"]),
        (heating, ["heating", "rooms"]),
        ("passthrough", ["age", "has_lift"]),
        **options,
    )
