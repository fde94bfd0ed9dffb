"""Tables with a known pattern."""

import numpy as np
import pandas as pd


def clicks(rows=6000, seed=0, first=0):
    """Each of 6 tastes has 20 films, of which the earlier ones are more popular."""
    random = np.random.default_rng(seed)
    users = first + random.integers(600, size=rows)
    films = users % 6 + 6 * (20 * random.random(rows) ** 1.5).astype(int)
    return pd.DataFrame({"user": [f"u{n}" for n in users], "film": films}).drop_duplicates()


def to_taste(top):
    return (top.user.str[1:].astype(int) % 6 == top.film % 6).mean()


def sales(shops=30, seed=0):
    """Weekly waves of very different sizes and lengths, with missing days, in no order."""
    random, parts = np.random.default_rng(seed), []
    for shop in range(shops):
        days = pd.date_range(end="2024-06-30", periods=60 + 3 * shop)
        wave = 1 + 0.5 * np.sin(2 * np.pi * (days.dayofweek + shop) / 7)
        noisy = 10.0 ** (shop % 5) * (wave + 0.05 * random.normal(size=len(days)))
        parts.append(pd.DataFrame({"shop": f"s{shop}", "day": days, "sold": noisy}))
    table = pd.concat(parts, ignore_index=True)
    past, future = table[table.day <= "2024-06-23"], table[table.day > "2024-06-23"]
    kept = (random.random(len(past)) > 0.05) | (past.day == "2024-06-23")
    return past[kept].sample(frac=1, random_state=0), future
