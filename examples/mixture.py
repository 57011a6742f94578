"""Example of a custom model: a mixture in which codes and categories are independent within each cluster of patients.

Run this file with an extract to compare it with two built-in models: python mixture.py extract/
"""

import sys
from itertools import pairwise

import numpy as np
from scipy import sparse
from sklearn.cluster import KMeans

import ehrsatz
from ehrsatz.arrays.matrix import CodeMatrix
from ehrsatz.models import MODELS
from ehrsatz.models.base import Generator

CLUSTER_COUNT = 4


class Mixture(Generator):
    @classmethod
    def fit(cls, layout, census, shards, run):
        """Cluster the patients. Rare values in `shards` are already suppressed, so no protection is needed here."""
        patient_matrix = sparse.vstack([CodeMatrix(layout).of(shard) for shard in shards]).toarray()
        kmeans = KMeans(CLUSTER_COUNT, random_state=run.seed % 2**32).fit(patient_matrix)
        weights = {
            "means": kmeans.cluster_centers_.clip(0),
            "shares": np.bincount(kmeans.labels_) / len(patient_matrix),
        }
        return cls(layout, census, settings={}, weights=weights)

    def sample(self, count, rng, repairs):
        code_matrix, means = CodeMatrix(self.layout), rng.choice(self.weights["means"], count, p=self.weights["shares"])
        # Exponential race: the argmax within a column selects each value with probability proportional to its mean.
        race_scores = means / rng.exponential(size=means.shape)
        value_ids = np.array(
            [race_scores[:, start:stop].argmax(1) for start, stop in pairwise(code_matrix.first_value)], int
        )
        return code_matrix.records(
            sparse.csr_array(rng.poisson(means[:, : code_matrix.codes])), value_ids.reshape(-1, count).T
        )


MODELS["mixture"] = f"{__name__}:Mixture"

if __name__ == "__main__":
    print(ehrsatz.compare(ehrsatz.read(sys.argv[1]), ["autoregressive", "independent", "mixture"]))
