"""Parquet in, joins, groups and strings with pandas, Parquet out. Arrow has a pool of its own."""

import io

import numpy as np
import pandas as pd
import pyarrow


def build(threads):
    pyarrow.set_cpu_count(threads)
    rng, rows = np.random.default_rng(0), 700_000
    shops = pd.DataFrame(
        {"shop": np.arange(3000), "town": [f"town {k % 211}" for k in range(3000)]}
    )
    sales = {
        "shop": rng.integers(3000, size=rows),
        "price": rng.random(rows),
        "count": rng.integers(1, 9, rows),
    }
    source = pd.DataFrame(sales).to_parquet()

    def step(i):
        table = pd.read_parquet(io.BytesIO(source)).merge(shops, on="shop")
        table["total"] = table["price"] * table["count"] + i
        table["town"] = table["town"].str.upper().str.replace(" ", "_")
        table["share"] = table["total"] / table.groupby("town")["total"].transform("sum")
        best = table.sort_values(["town", "share"]).groupby("town").tail(500)
        return len(best.to_parquet()) + float(best["share"].sum())

    return step
