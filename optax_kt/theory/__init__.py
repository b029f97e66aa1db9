"""The theory of coin betting as JAX functions: the game, its potentials and its regret bounds.

The formulas broadcast, and work under `jit`, `vmap` and `grad`. They compute in the widest float
dtype among their arguments, float32 at least. An argument outside its domain raises `ValueError`
if it is concrete, and gives NaN if it is traced.

"The lecture" is Francesco Orabona's post "Parameter-free Online Learning I: Coin-Betting and 1-d
OCO". "Orabona and Pál (2016)" is "Coin Betting and Parameter-Free Online Learning".
"""

from optax_kt.theory._bounds import (
    adaptive_regret_bound,
    closed_form_regret_bound,
    oracle_learning_rate,
    regret_bound,
    subgradient_regret_bound,
)
from optax_kt.theory._certificate import Certificate, certificate
from optax_kt.theory._duality import gaussian_conjugate, regret_from_wealth, wealth_from_regret
from optax_kt.theory._game import FixedFraction, Game, best_fixed_fraction, log_wealth_regret, play
from optax_kt.theory._lambert import lambert_w, lambert_w_bounds
from optax_kt.theory._lower_bound import regret_lower_bound
from optax_kt.theory._measured import Run, measured_linear_regret, measured_regret
from optax_kt.theory._potentials import adaptive_log_potential, log_potential
from optax_kt.theory._reductions import (
    adaptive_experts_regret_bound,
    experts_regret_bound,
    online_to_batch_rate,
    steps_for_accuracy,
)
from optax_kt.theory._tracking import tracking_regret_bound
from optax_kt.theory._wealth_bounds import (
    best_log_wealth_bound,
    log_wealth_bound,
    log_wealth_regret_bound,
)

__all__ = [
    "Certificate",
    "FixedFraction",
    "Game",
    "Run",
    "adaptive_experts_regret_bound",
    "adaptive_log_potential",
    "adaptive_regret_bound",
    "best_fixed_fraction",
    "best_log_wealth_bound",
    "certificate",
    "closed_form_regret_bound",
    "experts_regret_bound",
    "gaussian_conjugate",
    "lambert_w",
    "lambert_w_bounds",
    "log_potential",
    "log_wealth_bound",
    "log_wealth_regret",
    "log_wealth_regret_bound",
    "measured_linear_regret",
    "measured_regret",
    "online_to_batch_rate",
    "oracle_learning_rate",
    "play",
    "regret_bound",
    "regret_from_wealth",
    "regret_lower_bound",
    "steps_for_accuracy",
    "subgradient_regret_bound",
    "tracking_regret_bound",
    "wealth_from_regret",
]
