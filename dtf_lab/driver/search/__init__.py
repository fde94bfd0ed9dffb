"""Many fits, as Optuna suggests them."""
