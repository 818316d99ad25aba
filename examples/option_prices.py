"""Prices an Asian call option by Monte Carlo, for a range of strikes. Plain NumPy.

allocator compare examples/option_prices.py
"""

import numpy as np

SPOT, RATE, VOLATILITY, YEARS = 100.0, 0.03, 0.25, 1.0
PATHS, FIXINGS = 20_000, 12


def price(shocks: np.ndarray, strike: float, spot: float) -> float:
    step = YEARS / FIXINGS
    returns = (RATE - VOLATILITY**2 / 2) * step + VOLATILITY * np.sqrt(step) * shocks
    paths = spot * np.exp(np.cumsum(returns, axis=0))
    payoffs = np.maximum(paths.mean(axis=0) - strike, 0)
    return float(np.exp(-RATE * YEARS) * payoffs.mean())


def main() -> None:
    shocks = np.random.default_rng(0).standard_normal((FIXINGS, PATHS))
    shocks = np.concatenate([shocks, -shocks], axis=1)
    print("strike   price   delta")
    for strike in np.linspace(80, 120, 81):
        low, middle, high = (price(shocks, strike, SPOT + bump) for bump in (-0.5, 0, 0.5))
        print(f"{strike:6.1f} {middle:7.3f} {high - low:7.3f}")


if __name__ == "__main__":
    main()
