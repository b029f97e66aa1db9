"""The betting rules in plain float64 NumPy, on one bettor whose coin is a vector."""

import numpy as np


def lecture(gradients, initial_wealth=1.0, bound=1.0, max_wealth=np.inf):
    """The bet after each round, and the last wealth and coin sum."""
    wealth, total = initial_wealth, np.zeros(np.shape(gradients)[1])
    bet, bets = total, []
    for played, gradient in enumerate(np.asarray(gradients, float), start=1):
        coin = -gradient / max(bound, np.linalg.norm(gradient))
        if wealth + coin @ bet <= max_wealth:
            wealth, total = wealth + coin @ bet, total + coin
        bet = wealth * total / (played + 1)
        bets.append(bet)
    return np.array(bets), wealth, total


def learned(gradients, initial_wealth=1.0):
    """Likewise, with the sums kept in the gradient's units so that nothing is ever halved."""
    total = np.zeros(np.shape(gradients)[1])
    bound, gains, squares, wealth = 0.0, 0.0, 0.0, initial_wealth / 16
    bet, bets = total, []
    for gradient in np.asarray(gradients, float):
        size = np.linalg.norm(gradient)
        bound = bound or size * (1 + 2**-11)
        if size:
            clipped = gradient * min(1, bound / size)
            evidence = clipped @ clipped / bound
            gains, total, squares = gains - clipped @ bet, total - clipped, squares + evidence
            bound *= 2 if size > bound * (1 - 2**-12) else 1
            is_ahead = gains / bound > initial_wealth * 15 / 16
            if squares / bound <= (256 if is_ahead else 16):
                gains += initial_wealth * 15 / (128 if is_ahead else 256) * evidence
            if size < bound / 16 and squares / bound < 257 / 256:
                share = size * (1 + 2**-11) / bound
                gains, total, squares, bound = (share * x for x in (gains, total, squares, bound))
            wealth = initial_wealth / 16 + gains / bound
            bet = wealth * total / (3 * bound + 2 * squares + np.linalg.norm(total))
        bets.append(bet)
    return np.array(bets), wealth, total / (bound or 1)


def experts(losses, prior):
    """Orabona and Pál's unshifted algorithm: the weights after each round."""
    wealth, total = np.ones_like(prior), np.zeros_like(prior)
    bets, weights, history = total, prior, []
    for played, loss in enumerate(losses, start=1):
        coins = weights @ loss - loss
        coins = np.where(bets > 0, coins, np.maximum(coins, 0))
        wealth, total = wealth + coins * bets, total + coins
        bets = wealth * total / (played + 1)
        backing = prior * np.maximum(bets, 0)
        weights = backing / backing.sum() if backing.any() else prior
        history.append(weights)
    return np.array(history)
