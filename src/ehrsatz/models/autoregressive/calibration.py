"""Selection from a larger pool of sampled patients, so that the output has the training patients' moments.

Regularization shrinks every association that the network learns. The inclusion probabilities with the most entropy that
restore the moments are a logistic function of the moments' terms (logit calibration; Deville and Särndal 1992).
"""

import math
from typing import NamedTuple

import numpy as np
from scipy import optimize, sparse
from scipy.special import expit, logit

from ehrsatz.arrays import Array
from ehrsatz.arrays.moments import Moments
from ehrsatz.arrays.operations import compiled_kernel, iterate_groups

# Matching a moment's sampling error costs half its variance in relative entropy, and a pool of r times the output's
# size has log(r) to spend. This is the fraction of it for the moments that are always matched.
_ENTROPY_FRACTION = 0.6
_MIN_Z_SCORE, _MAX_ADDED_COUNT = 2.0, 1000  # for the other moments
# These keep the selection random where the pool cannot reach a moment.
_RIDGE_PENALTY, _MAX_MEAN_COEFFICIENT, _MAX_COEFFICIENT = 0.003, 1.0, 0.2
_MAX_ITERATIONS = 50


def estimate_pool_ratio(variables: Array, moments: Moments) -> float:
    """Return how many times the output's size a pool needs to be, judging by the errors of a first one."""
    errors = _Pool(variables, moments).measure_errors(np.ones(variables.shape[1]))[~moments.is_reserve].clip(0)
    return math.exp(min(errors @ errors / 2 / _ENTROPY_FRACTION, 10))


def select_calibrated(
    variables: Array, count: int, moments: Moments, train_count: int, rng: np.random.Generator
) -> Array:
    """Return the indices of `count` patients of the pool, in random order.

    Args:
        variables: The pool's `Moments.compute_variables`, shape (variables, patients).
        train_count: The number of patients whom `moments` describe.
    """
    pool, pool_size = _Pool(variables, moments), variables.shape[1]
    variance = 1 / train_count + 1 / pool_size  # of a standardized moment's error, for a perfect model
    max_count = int(2 * _ENTROPY_FRACTION * math.log(pool_size / count) / variance)
    errors = pool.measure_errors(np.ones(pool_size))
    is_used = ~moments.is_reserve & (errors > 0)
    is_used &= np.cumsum(is_used) <= max_count
    parameters = np.zeros(1 + len(is_used))
    product_limit = max(_MAX_COEFFICIENT, 6 * variance**0.5)
    limits = np.append(np.inf, np.where(moments.pairs[:, 0] == 0, _MAX_MEAN_COEFFICIENT, product_limit))
    for is_last_round in (False, True):  # a first solution may create errors of its own
        is_missed = (errors > _MIN_Z_SCORE * variance**0.5) & ~is_used
        is_used[np.argsort(-errors * is_missed)[: min(is_missed.sum(), max_count // 2, _MAX_ADDED_COUNT)]] = True
        if not is_last_round or is_missed.any():
            terms, is_free = pool.build_terms(np.flatnonzero(is_used)), np.append(True, is_used)
            parameters[is_free], probabilities = _fit_inclusion_probabilities(
                terms, count, parameters[is_free], limits[is_free]
            )
        errors = errors if is_last_round else pool.measure_errors(probabilities)

    order, margins = rng.permutation(pool_size), np.empty(pool_size)
    products, probabilities = terms.products[order], probabilities[order]
    values = products.data / np.sqrt(products.power(2).mean(0)).clip(1e-9)[products.indices]
    totals = np.zeros(products.shape[1])
    uniform_samples = rng.random((pool_size,))
    _balance_sample(products.indptr, products.indices, values, probabilities, uniform_samples, totals, margins)
    # About `count` margins are positive, and the others are the nearest to it.
    selected: Array = order[np.sort(np.argsort(-margins)[:count])]
    return selected


class _Terms(NamedTuple):
    """`(products - targets) @ transform` is each patient's deviation from each central moment, at unit variance.

    The factors are kept apart because `products` is sparse.
    """

    products: sparse.csr_array  # (patients, products)
    targets: Array  # (products,)
    transform: sparse.csr_array  # (products, moments)


class _Pool:
    def __init__(self, variables: Array, moments: Moments) -> None:
        self._variables, self._moments, (first, second) = variables, moments, moments.pairs.T
        self._means = np.zeros(len(variables))  # of the training patients, but 0 for the constant
        self._means[second[first == 0]] = moments.means[first == 0]
        self._central_moments = np.where(first == 0, 0, moments.means - self._means[first] * self._means[second])
        self._centered = variables - self._means[:, None].astype(np.float32)
        squares = self._centered**2
        # The target is added for a moment that the pool has hardly sampled.
        variances = (squares @ squares.T)[first, second] / variables.shape[1] + abs(self._central_moments) / 10
        self._deviations = np.sqrt(variances.clip(1e-9))

    def measure_errors(self, weights: Array) -> Array:
        """Return by how much the weighted pool misses each central moment, beyond its tolerance, in deviations."""
        weighted = self._centered * np.sqrt(weights / weights.sum()).astype(np.float32)
        differences = (weighted @ weighted.T)[*self._moments.pairs.T] - self._central_moments
        errors: Array = (abs(differences) - self._moments.tolerances) / self._deviations
        return errors

    def build_terms(self, indices: Array) -> _Terms:
        """Return the terms of the moments at `indices`."""
        variables, pairs = self._variables, self._moments.pairs[indices]
        is_swapped = np.diff(np.count_nonzero(variables, axis=1)[pairs]) < 0
        sparser, denser = np.where(is_swapped, pairs[:, ::-1], pairs).T
        members = np.setdiff1d(pairs, [0])
        blocks, positions = [sparse.csr_array(variables[members])], [np.zeros(0, int)]
        for variable, group in iterate_groups(np.where(pairs[:, 0] > 0, sparser, -1)):
            patients = np.flatnonzero(variables[variable]).astype(np.int32)
            block = sparse.csr_array(variables[denser[group, None], patients] * variables[variable, patients])
            shape = len(group), variables.shape[1]
            blocks.append(sparse.csr_array((block.data, patients[block.indices], block.indptr), shape))
            positions.append(group)
        columns, mean_columns = np.concatenate(positions), np.flatnonzero(pairs[:, 0] == 0)
        (first, second), ones = pairs[columns].T, np.ones(len(indices))
        rows = [
            len(members) + np.arange(len(columns)),
            members.searchsorted(np.concatenate([pairs[mean_columns, 1], first, second])),
        ]
        weights = np.concatenate([ones, -self._means[second], -self._means[first]])
        all_columns = np.concatenate([columns, mean_columns, columns, columns])
        transform = sparse.csr_array(
            (weights / self._deviations[indices[all_columns]], (np.concatenate(rows), all_columns)),
            (len(members) + len(columns), len(indices)),
        )
        targets = np.append(self._means[members], self._moments.means[indices[columns]])
        return _Terms(sparse.vstack(blocks, "csr").T.tocsr(), targets, transform)


def _fit_inclusion_probabilities(terms: _Terms, count: int, start: Array, limits: Array) -> tuple[Array, Array]:
    """Find probabilities that sum to `count`, under which the mean of `terms` is 0, by the convex dual.

    Return the intercept and coefficients, which begin at `start` and stay within `limits` of 0, and the probabilities.
    """
    base_logit = logit(count / terms.products.shape[0])

    def compute_logits(parameters: Array) -> Array:
        weights = terms.transform @ parameters[1:]
        logits: Array = terms.products @ weights.astype(np.float32) + (
            base_logit + parameters[0] - terms.targets @ weights
        )
        return logits

    def compute_loss(parameters: Array) -> tuple[float, Array]:
        logits, coefficients = compute_logits(parameters), parameters[1:]
        weights = expit(logits) / count
        loss = np.logaddexp(0, logits).sum() / count - parameters[0] + _RIDGE_PENALTY / 2 * coefficients @ coefficients
        residuals = (weights.astype(np.float32) @ terms.products - weights.sum() * terms.targets) @ terms.transform
        return loss, np.append(weights.sum() - 1, residuals + _RIDGE_PENALTY * coefficients)

    options = {"maxiter": _MAX_ITERATIONS, "gtol": 0.05 / count**0.5}
    bounds = optimize.Bounds(-limits, limits)
    result = optimize.minimize(compute_loss, start, method="L-BFGS-B", jac=True, bounds=bounds, options=options)
    return result.x, expit(compute_logits(result.x))


@compiled_kernel
def _balance_sample(
    offsets: Array,
    columns: Array,
    terms: Array,
    probabilities: Array,
    uniform_samples: Array,
    errors: Array,
    margins: Array,
) -> None:
    """Decide each patient in turn, leaning against the error of the totals so far (Alweiss, Liu and Sawhney 2021).

    The first three arguments are a CSR matrix. `errors` starts as zeros, shape (moments,). A patient whose element of
    `margins` is positive is included.
    """
    gain, count_error = 4 / (len(errors) + 20), 0.0
    for patient in range(len(probabilities)):
        probability, alignment = probabilities[patient], 10 * count_error
        for index in range(offsets[patient], offsets[patient + 1]):
            alignment += errors[columns[index]] * terms[index]
        correction = min(max(gain * alignment, -1.0), 1.0) * min(probability, 1 - probability)
        margins[patient] = probability - correction - uniform_samples[patient]
        error = (margins[patient] > 0) - probability
        count_error += error
        for index in range(offsets[patient], offsets[patient + 1]):
            errors[columns[index]] += error * terms[index]
